"""One coordinator under a large fleet and queue, and under a tenth of that.

The workers are simulated: they run no process, but each has its own connection, and speaks the real
protocol through the worker's own stream code to the real coordinator and etcd.
"""

import asyncio
import os
import resource
import statistics
import sys
import time

import psutil

from benchmarks.bench import cluster, show, timed
from gpuq_sdk import Jobs
from gpuq_sdk import join as joins
from gpuq_sdk.connection import Route
from gpuq_sdk.contract import WORKER_PROTOCOL
from gpuq_sdk.supervision import Part
from gpuq_sdk.units import GIB
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Join, Readings
from gpuq_worker.stream import Stream
from tests.rig import until

SECONDS = float(os.environ.get("SECONDS_AT_SCALE", 300))


class SimulatedWorker:
    """It says that it runs whatever it is given."""

    def __init__(self, join: Join, index: int) -> None:
        self._index, self._cluster, self._sequence, self._held = index, "", 0, []
        self.stream = Stream(join, Route(list(join.addresses)), self)

    def hello(self) -> wire.Hello:
        node, gpu = f"node{self._index // 8}", self._index % 8
        card = {"index": gpu, "model": "simulated", "memory_bytes": 80 * GIB}
        return wire.Hello(
            protocol=WORKER_PROTOCOL,
            cluster_id=self._cluster,
            process_id=str(self._index),
            node_id=node,
            info={"name": f"{node}-gpu{gpu}", "node": node, "gpu": card},
            report=self.report(),
        )

    def report(self) -> wire.Report:
        self._sequence += 1
        attempts = [{"fence": fence, "phase": wire.PHASE_RUNNING} for fence in self._held]
        return wire.Report(sequence=self._sequence, attempts=attempts)

    def readings(self) -> Readings:
        return Readings(utilization=97, memory_used_bytes=60 * GIB, disk_free_bytes=500 * GIB)

    def on_welcome(self, welcome: wire.Welcome) -> None:
        self._cluster = welcome.cluster_id

    def on_assignments(self, message: wire.Assignments) -> None:
        self._held = [assignment.fence for assignment in message.assignments]
        self.stream.report(at_once=True)

    def on_acknowledged(self, sent_at: float) -> None:
        pass


async def simulate(count: int) -> None:
    join = joins.find()
    async with asyncio.TaskGroup() as group:
        for index in range(count):
            group.create_task(SimulatedWorker(join, index).stream.run())
            await asyncio.sleep(0.01)


def measure(workers: int, jobs: int, seconds: float) -> dict[str, float]:
    with cluster() as rig:
        client, sweep = rig.client, {"params": {"seed": "1..10000"}}
        for _ in range(jobs // 10_000):
            client.cancel([job.id for job in client.submit_many(["train", "{seed}"], **sweep)])
        for _ in range(jobs // 10_000):
            client.submit_many(["train", "{seed}"], **sweep)
        client.submit_many(["train"], params={"seed": f"1..{workers}"})
        command = [sys.executable, "-m", "benchmarks.scale", str(workers)]
        rig.start(Part("fleet", command, {"GPUQ_JOIN": rig.worker_join, "GRPC_VERBOSITY": "NONE"}))
        until(lambda: time.sleep(1) or client.cluster().running_jobs == workers, 180)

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
        rig.kill("coordinator")
        figures["restart, s"] = timed(
            lambda: rig.start("coordinator") or until(client.cluster, 120)
        )
        time.sleep(2.5 * client.cluster().worker_ttl)
        running = client.jobs(Jobs(states=["RUNNING"]))
        figures["jobs restarted"] = workers - sum(
            job.id <= jobs + workers and job.attempt == 1 for job in running
        )
        return figures


def compare() -> None:
    small, large = measure(200, 10_000, SECONDS / 10), measure(2000, 100_000, SECONDS)
    print(f"2,000 simulated workers, 100,000 jobs waiting and 100,000 finished, for {SECONDS:g} s")
    targets = {"submit p99, ms": 100, "status, s": 1, "memory, MB": 600, "restart, s": 10}
    targets |= {"false losses": 0, "jobs restarted": 0}
    for name, value in large.items():
        figures = f"{value:.4g}; at a tenth of the size {small[name]:.4g}"
        show(name, figures, value if name in targets else None, targets.get(name))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(simulate(int(sys.argv[1]))) if sys.argv[1:] else compare()
