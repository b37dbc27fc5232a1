"""What watching costs and saves: the readings, a message's delay, --stop-worst, and a long history.

Name some of `readings`, `message`, `sweep` and `history` to run only those.
"""

import math
import sys
import time
from contextlib import closing
from itertools import product
from pathlib import Path

import psutil

from benchmarks import sweep_trainer
from benchmarks.bench import Stamps, cluster, medians, show, timed
from tests.rig import until
from tests.rig.gpus import A10, Gpus
from tests.rig.receiver import Receiver

RATES = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
WIDTHS = [8, 32, 128]
SEEDS, AT_ONCE = 5, 2
# The pause stands for a real model's epoch, so that a run lasts much longer than its start.
PAUSE = 1.0
NO_READINGS = """
import sys
from gpuq_worker import main
from gpuq_worker.attempt.hooks import usage
usage.FIRST_SECONDS = 10**6
del sys.argv[1 : sys.argv.index("gpuq_worker") + 1]
main.main()
"""


def readings() -> None:
    """Two workers run a quiet job of nine processes, and one of them never takes a reading."""
    with cluster() as rig:
        workers, gpus = [], Gpus(rig.folder / "gpus", A10, A10)
        for name, prefix in (("with", []), ("without", [sys.executable, "-c", NO_READINGS])):
            rig.add_worker(
                name, "--gpu", str(len(workers)), node="box", env=gpus.env, prefix=prefix
            )
            rig.sh("for _ in $(seq 8); do sleep 600 & done; wait", worker=name)
            workers.append(psutil.Process(rig.pid(name)))
        for seconds in (5, 90):
            time.sleep(seconds)
            ours, without = (each.cpu_percent() for each in workers)
        assert rig.job(1).readings and not rig.job(2).readings
        figures = f"{ours:.2f}% of a core, and {without:.2f}% without them"
        show("a worker that takes readings", figures, ours - without, most=0.5)


def message() -> None:
    with cluster() as rig, closing(Receiver()) as receiver:
        rig.add_worker("w")
        rig.client.add_receiver(receiver.url)
        stamps, delays = Stamps(rig.folder), []
        for _ in range(5):
            stamps.reset()
            job = rig.sh(f"{stamps.line}; exit 1")
            until(lambda job=job: receiver.about(f"Job {job} "))
            delays.append(time.time() - stamps.wait(1)[0])
        show("from a job's exit to its message, at the slowest", "seconds", max(delays), most=5)


def sweep() -> None:
    """The values rise, as people type them. The true order comes from whole runs outside gpuq."""
    with cluster() as rig:
        rig.add_workers(*(f"w{n}" for n in range(SEEDS * AT_ONCE)), node="box")
        sweeps = []
        for seed in range(SEEDS):
            sweeps.append(
                rig.client.submit_many(
                    [sys.executable, "sweep_trainer.py", "{lr}", "{width}", str(seed), str(PAUSE)],
                    workdir=Path(__file__).parent,
                    params={"lr": RATES, "width": WIDTHS},
                    metrics={"val_loss": r"val_loss (\S+)"},
                    stop_worst="val_loss",
                    max_parallel=AT_ONCE,
                )
            )
        sweeps = [list(rig.client.wait_all(jobs, timeout=3600)) for jobs in sweeps]
    for seed, jobs in enumerate(sweeps):
        completed = [job for job in jobs if job.state == "COMPLETED"]
        best = min(completed, key=lambda job: job.metrics["val_loss"])
        last = {each: [*sweep_trainer.losses(*each, seed)][-1] for each in product(RATES, WIDTHS)}
        order = sorted(last, key=lambda each: math.inf if math.isnan(last[each]) else last[each])
        place = order.index((float(best.params["lr"]), int(best.params["width"]))) + 1
        whole = len(jobs) * min(job.attempts[0].gpu_seconds for job in completed)
        used = sum(job.attempts[0].gpu_seconds for job in jobs)
        show(f"seed {seed}", "the place of the run that it has found", place, most=3)
        figures = f"{len(completed)} of {len(jobs)} runs completed; the share of GPU time"
        show(f"seed {seed}", figures, used / whole, most=0.4)


def with_history(finished: int) -> dict[str, float]:
    with cluster() as rig:
        for _ in range(finished // 10_000):
            jobs = rig.client.submit_many(["train", "{seed}"], params={"seed": "1..10000"})
            rig.client.cancel([job.id for job in jobs])
        first = timed(lambda: rig.ctl("usage"))

        def restart() -> float:
            rig.kill("coordinator")
            return timed(lambda: rig.start("coordinator") or until(rig.client.cluster, 120))

        found = medians(5, usage=lambda: timed(lambda: rig.ctl("usage")), start=restart)
        return found | {"first": first}


def history() -> None:
    small, large = with_history(10_000), with_history(100_000)
    titles = {"usage": "usage", "start": "a leader's start", "first": "usage after so many endings"}
    for name, title in titles.items():
        figures = f"{large[name]:.2f} s with 100,000 finished jobs, {small[name]:.2f} s with 10,000"
        show(title, figures, None if name == "first" else large[name] / small[name], most=2)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (readings, message, sweep, history)}
    for name in sys.argv[1:] or parts:
        parts[name]()
