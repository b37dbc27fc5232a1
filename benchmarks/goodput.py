"""Where the time of eight workers goes while they train real models and keep freezing.

Each worker is a node of its own, behind a slow link. A frozen worker stops with its job, as a whole
machine would, and thaws when the next one freezes. The parts that are measured here then go into a
model of one loss per GPU-day.
"""

import os
import random
import signal
import statistics
import time
from collections import Counter
from itertools import pairwise

from benchmarks import links, loss_model
from benchmarks.bench import cluster, show
from benchmarks.recovery import RATE, ROUND_TRIP
from benchmarks.training import Training
from tests.rig import Rig, until

WORKERS, FREEZE_EVERY = 8, 60
SECONDS = float(os.environ.get("SECONDS_OF_FAULTS", 360))
STEP, JOB_SECONDS, SAVE_SECONDS = 0.25, 180, 20
FROZEN_MB, TRAINED_MB = 100, 3

Span = tuple[float, float]


def freeze_in_turn(rig: Rig, names: list[str], began: float) -> dict[str, list[Span]]:
    frozen: dict[str, list[Span]] = {name: [] for name in names}
    for turn in range(int(SECONDS // FREEZE_EVERY)):
        name, since = names[turn % len(names)], time.time()
        rig.signal_node(name, signal.SIGSTOP)
        # With jitter, or each freeze would fall at the same point between two saves.
        until_next = began + (turn + 1) * FREEZE_EVERY - random.uniform(0, SAVE_SECONDS)
        time.sleep(max(until_next - time.time(), 0))
        rig.signal_node(name, signal.SIGCONT)
        frozen[name].append((since, time.time()))
    return frozen


def overlap(span: Span, others: list[Span]) -> float:
    return sum(max(min(span[1], end) - max(span[0], start), 0) for start, end in others)


def account(training: Training, window: Span, frozen: dict[str, list[Span]]) -> Counter[str]:
    """A step was useful if no later attempt of its job ran it again."""
    steps = training.events("step")
    last = {(e.job_id, e.step): e.attempt for e in sorted(steps, key=lambda e: int(e.attempt))}
    starts = [
        (ready.worker, (program.at, ready.at))
        for ready in training.events("ready")
        for program in training.events("program", int(ready.job_id), int(ready.attempt))
    ]
    seconds: Counter[str] = Counter()
    for name, freezes in frozen.items():
        stops = [(max(start, window[0]), min(end, window[1])) for start, end in freezes]
        own = [each for each in steps if each.worker == name]
        spans = [("the program's start", span) for worker, span in starts if worker == name]
        for each in own:
            kind = "useful" if last[each.job_id, each.step] == each.attempt else "done again"
            spans.append((kind, (each.began, each.at)))
        for before, after in pairwise(own):
            if (before.job_id, before.attempt) == (after.job_id, after.attempt):
                spans.append(("the job's own saving", (before.at, after.began)))
        seconds["frozen"] += overlap(window, stops)
        for kind, span in spans:
            seconds[kind] += overlap(span, [window]) - overlap(span, stops)
    seconds["between attempts"] = WORKERS * (window[1] - window[0]) - seconds.total()
    return seconds


def measure() -> float:
    """Prints the account, and returns how long a resumed program takes to reach its first step."""
    with cluster() as rig:
        names = [f"w{index}" for index in range(WORKERS)]
        for name in names:
            rig.add_worker(name, link=rig.link(RATE, ROUND_TRIP))
        training = Training(
            rig,
            frozen_mb=FROZEN_MB,
            trained_mb=TRAINED_MB,
            save_every=int(SAVE_SECONDS / STEP),
            step_seconds=STEP,
        )
        # The jobs differ in length, or they would all end, and all start, at the same moment.
        count, steps = int(SECONDS / JOB_SECONDS + 3) * WORKERS, JOB_SECONDS / STEP
        jobs = [
            training.submit(
                f"--steps={int(steps * random.uniform(0.5, 1.5))}",
                f"--seed={seed}",
                checkpoint_every=SAVE_SECONDS / 2,
            )
            for seed in range(count)
        ]
        until(lambda: time.sleep(1) or all(rig.job(job).checkpoint for job in jobs[:WORKERS]), 300)
        began = time.time()
        frozen = freeze_in_turn(rig, names, began)
        window = (began, time.time())

        # Only the jobs that have moved go on, for the steps that are yet to be done again.
        def has_moved(job: int) -> bool:
            return any(each.outcome == "LOST" for each in rig.job(job).attempts)

        moved = [job for job in jobs if has_moved(job)]
        rig.client.cancel([j for j in jobs if j not in moved and not rig.job(j).state.final])
        for job in moved:
            assert rig.client.wait(job, timeout=600).state == "COMPLETED"
            training.check_result(job, f"--seed={jobs.index(job)}")
        seconds = account(training, window, frozen)
        start = statistics.median(training.split(job, 2, began).start for job in moved)
    for kind, spent in seconds.most_common():
        show(kind, f"{spent / seconds.total():.1%} of {seconds.total():.0f} worker-seconds")
    alive = seconds.total() - seconds["frozen"]
    show("useful, of the time not frozen", f"{seconds['useful'] / alive:.1%}")
    freezes = sum(map(len, frozen.values()))
    show("jobs moved", f"{len(moved)} in {freezes} freezes, each with the undisturbed result")
    return start


if __name__ == "__main__":
    start_seconds, size = measure(), 500_000_000
    seconds = links.transfer_seconds(size, 1, RATE, ROUND_TRIP)
    up, down = (size / RATE / seconds[way] for way in ("up", "down"))
    loss_model.show_table(loss_model.Parts(start_seconds, up, down))
