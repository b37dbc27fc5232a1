"""Where eight workers' time goes, when jobs of 20 s save every 2 s and one worker freezes every 30 s.

A frozen worker stops with its job, as a whole machine would, and thaws when the next one freezes.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import psutil

from benchmarks.bench import cluster, show
from tests.rig import Rig

WORKERS, FREEZE_EVERY = 8, 30
SECONDS = float(os.environ.get("SECONDS_OF_FAULTS", 300))
STEP, STEPS, STEPS_PER_SAVE = 0.1, 200, 20

JOB = f"""
import os, pathlib, sys, time
saved = pathlib.Path("output/state.pt")
first = int(saved.read_bytes()[:8]) if saved.exists() else 0
with open(sys.argv[1], "a", buffering=1) as trace:
    for step in range(first, {STEPS}):
        began = time.time()
        time.sleep({STEP})
        if (step + 1) % {STEPS_PER_SAVE} == 0:
            saved.write_bytes(b"%8d" % (step + 1) + os.urandom(1 << 20))
        who = [os.environ["GPUQ_" + name] for name in ("WORKER", "JOB_ID", "ATTEMPT")]
        print(*who, step, began, time.time(), file=trace)
"""

Span = tuple[float, float]


def freeze_in_turn(rig: Rig, names: list[str], began: float) -> dict[str, list[Span]]:
    frozen: dict[str, list[Span]] = {name: [] for name in names}
    for turn in range(int(SECONDS // FREEZE_EVERY)):
        name = names[turn % len(names)]
        worker = psutil.Process(rig.pid(name))
        tree = [worker, *worker.children(recursive=True)]
        since = time.time()
        signal_all(tree, signal.SIGSTOP)
        # With jitter, or each freeze would fall at the same point between two saves.
        time.sleep(max(began + (turn + 1) * FREEZE_EVERY - random.uniform(0, 2) - time.time(), 0))
        signal_all(tree, signal.SIGCONT)
        frozen[name].append((since, time.time()))
    return frozen


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def overlap(span: Span, others: list[Span]) -> float:
    return sum(max(min(span[1], end) - max(span[0], start), 0) for start, end in others)


def account(trace: str, window: Span, frozen: dict[str, list[Span]]) -> Counter[str]:
    """A step was useful if no later attempt of its job ran it again."""
    steps = [line.split() for line in trace.splitlines()]
    last = {
        (job, step): attempt
        for _, job, attempt, step, _, _ in sorted(steps, key=lambda s: int(s[2]))
    }
    seconds: Counter[str] = Counter()
    for name, freezes in frozen.items():
        stops = [(max(start, window[0]), min(end, window[1])) for start, end in freezes]
        seconds["frozen"] += overlap(window, stops)
        own = [each for each in steps if each[0] == name]
        spans = []
        for _, job, attempt, step, start, end in own:
            kind = "useful" if last[job, step] == attempt else "done again after a freeze"
            spans.append((kind, (float(start), float(end))))
        for before, after in pairwise(own):
            kind = (
                "useful" if before[1:3] == after[1:3] else "between jobs, Python's start included"
            )
            spans.append((kind, (float(before[5]), float(after[4]))))
        for kind, span in spans:
            seconds[kind] += overlap(span, [window]) - overlap(span, stops)
    return seconds


if __name__ == "__main__":
    with cluster() as rig:
        names, trace = [f"w{index}" for index in range(WORKERS)], rig.flag("trace")
        rig.add_workers(*names)
        count = int(SECONDS / (STEP * STEPS) + 4) * WORKERS
        command = ["python", "-c", JOB, str(trace)]
        rig.client.submit_many(command, params={"i": range(count)}, checkpoint_every=2)
        time.sleep(5)
        began = time.time()
        frozen = freeze_in_turn(rig, names, began)
        window = (began, time.time())
        time.sleep(45)  # For the steps that are yet to be done again.
        seconds = account(trace.read_text(), window, frozen)
        moves = sum(len(job.attempts[1:]) for job in rig.client.jobs())
    total = WORKERS * (window[1] - window[0])
    for kind, spent in seconds.most_common():
        show(kind, f"{spent / total:.1%} of {total:.0f} worker-seconds")
    show("useful, of the time not frozen", f"{seconds['useful'] / (total - seconds['frozen']):.1%}")
    show("jobs moved", f"{moves}, in {sum(map(len, frozen.values()))} freezes")
