"""One coordinator under a large fleet and queue, and under a tenth of that.

The workers are simulated: they run no process, but each has its own connection, and speaks the real
protocol to the real coordinator, etcd and MinIO. Their jobs log, checkpoint and finish.
"""

import os
import resource
import statistics
import sys
import time

import psutil

from benchmarks.bench import cluster, show, timed
from gpuq_host.supervision import Part
from gpuq_sdk import Jobs
from tests.rig import until

SECONDS = float(os.environ.get("SECONDS_AT_SCALE", 300))


def measure(workers: int, jobs: int, seconds: float) -> dict[str, float]:
    with cluster() as rig:
        client, sweep = rig.client, {"params": {"seed": "1..10000"}}
        for _ in range(jobs // 10_000):
            client.cancel([job.id for job in client.submit_many(["train", "{seed}"], **sweep)])
        for _ in range(jobs // 10_000):
            client.submit_many(["train", "{seed}"], **sweep)
        client.submit_many(["train"], params={"seed": f"1..{workers}"})
        command = [sys.executable, "-m", "benchmarks.busy_workers", str(workers)]
        variables = {"GPUQ_JOIN": rig.worker_join, "STORE_CA": str(rig.servers.cluster.ca)}
        rig.start(Part("simulated", command, variables | {"PYTHONPATH": os.getcwd()}))
        until(lambda: time.sleep(1) or client.cluster().running_jobs == workers, 300)
        time.sleep(10)  # Until every job has begun its log.

        coordinator, submits = psutil.Process(rig.pid("coordinator")), []
        coordinator.cpu_percent()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            submits.append(timed(lambda: client.submit(["train"])))
            time.sleep(0.1)
        figures = {
            "share of a core": coordinator.cpu_percent() / 100,
            "submit p99, ms": statistics.quantiles(submits, n=100)[98] * 1000,
            "status, s": statistics.median(timed(lambda: rig.ctl("status")) for _ in range(3)),
            "memory, MB": coordinator.memory_info().rss / 1e6,
            "false losses": rig.log("coordinator").count("is lost"),
        }
        figures["jobs completed"] = len(client.jobs(Jobs(states=["COMPLETED"])))
        rig.kill("coordinator")
        figures["restart, s"] = timed(
            lambda: rig.start("coordinator") or until(client.cluster, 120)
        )
        time.sleep(2.5 * client.cluster().worker_ttl)
        running = client.jobs(Jobs(states=["RUNNING"]))
        figures["jobs restarted"] = sum(job.attempt > 1 for job in running)
        figures["jobs running"] = len(running)
        figures["jobs with a checkpoint"] = sum(bool(job.checkpoint) for job in running)
        return figures


def compare() -> None:
    small, large = measure(200, 10_000, SECONDS / 10), measure(2000, 100_000, SECONDS)
    print(f"2,000 simulated workers, 100,000 jobs waiting and 100,000 finished, for {SECONDS:g} s")
    targets = {"submit p99, ms": 100, "status, s": 1, "memory, MB": 1000, "restart, s": 10}
    targets |= {"false losses": 0, "jobs restarted": 0}
    for name, value in large.items():
        figures = f"{value:.4g}; at a tenth of the size {small[name]:.4g}"
        show(name, figures, value if name in targets else None, targets.get(name))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    compare()
