"""How soon a job starts: after its submit, after the job before, and after its worker has failed."""

import itertools
import os
import signal
import statistics
import time

from benchmarks.bench import cluster, show
from tests.rig import Rig, until
from tests.rig.gpus import A10

SAMPLES = 200
STAMP = ["date", "+%s.%N"]


def started(rig: Rig, job: int, attempt: int = 1) -> float:
    """When the job's own process ran, by its own word."""
    return float(
        until(lambda: rig.job(job).attempt == attempt and rig.output(job, attempt=attempt), 60)
    )


def submit_to_start(rig: Rig) -> None:
    delays = []
    for _ in range(SAMPLES):
        began = time.time()
        job = rig.client.submit(STAMP).id
        time.sleep(0.05)  # So that no call of ours competes with the start.
        rig.wait(job)
        delays.append(started(rig, job) - began)
    median = statistics.median(delays) * 1000
    show("submit to start, idle worker", f"median {median:.1f} ms of {SAMPLES}", median, 50)


def gap(rig: Rig) -> None:
    stamps = rig.flag("stamps")
    jobs = rig.client.submit_many(
        ["sh", "-c", f"exec date +%s.%N >> {stamps}"], params={"i": f"1..{SAMPLES}"}
    )
    rig.wait(jobs[-1].id)
    gaps = [b - a for a, b in itertools.pairwise(map(float, stamps.read_text().split()))]
    show(
        "start to start of no-op jobs, one worker",
        f"median {statistics.median(gaps) * 1000:.1f} ms",
    )


def checkpointed_job(rig: Rig) -> int:
    job = rig.sh("date +%s.%N; [ $GPUQ_ATTEMPT = 2 ] || { date > output/state; sleep 600; }")
    until(lambda: rig.job(job).checkpoint)
    time.sleep(3)
    return job


def frozen_worker(rig: Rig) -> None:
    job = checkpointed_job(rig)
    rig.add_worker("spare")
    # Just after a beat, which is the worst moment.
    last = rig.worker("w").heartbeat_at
    until(lambda: rig.worker("w").heartbeat_at != last)
    began = time.time()
    rig.freeze("w")
    seconds = started(rig, job, 2) - began
    show("frozen worker to running elsewhere", f"{seconds:.1f} s", seconds, 20)
    rig.kill("w")
    rig.terminate("spare")


def killed_worker(rig: Rig) -> None:
    rig.add_node("box", A10)
    job = checkpointed_job(rig)
    began = time.time()
    os.kill(rig.worker("box-gpu0").pid, signal.SIGKILL)
    seconds = started(rig, job, 2) - began
    show(
        "killed worker, restarted by its supervisor, to running again",
        f"{seconds:.2f} s",
        seconds,
        3,
    )


def lost_leader() -> None:
    for number in (signal.SIGKILL, signal.SIGSTOP):
        with cluster(coordinators={"one": {}, "two": {}}) as rig:
            leader, began = rig.leader(), time.time()
            rig.signal(leader, number)
            rig.client.submit(["true"])
            seconds = time.time() - began
            show(
                f"{number.name} of the leader to an acknowledged submit",
                f"{seconds:.1f} s",
                seconds,
                10,
            )


if __name__ == "__main__":
    with cluster() as rig:
        rig.add_worker("w")
        for part in (submit_to_start, gap, frozen_worker, killed_worker):
            part(rig)
    lost_leader()
