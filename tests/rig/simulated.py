"""Workers that run no process. Each has its own connection, through the worker's own stream code."""

import asyncio
import sys

from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import WORKER_PROTOCOLS, version
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.transport.connection import Route
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Join, Readings
from gpuq_worker.agent.stream import Stream


class SimulatedWorker:
    """It says that it runs whatever it is given."""

    def __init__(self, join: Join, index: int, per_node: int = 8, prefix: str = "node") -> None:
        self._node, self._gpu = f"{prefix}{index // per_node}", index % per_node
        self._cluster, self._sequence, self._held = "", 0, []
        self.stream = Stream(join, Route(list(join.addresses)), self)

    def hello(self) -> wire.Hello:
        node, gpu = self._node, self._gpu
        card = {"index": gpu, "model": "simulated", "memory_bytes": 80 * GIB}
        info = {"name": f"{node}-gpu{gpu}", "node": node, "gpu": card}
        return wire.Hello(
            protocol=WORKER_PROTOCOLS[0],
            cluster_id=self._cluster,
            process_id=f"{node}-{gpu}",
            node_id=node,
            info={**info, "version": version()},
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
        self.stream.report(urgent=True)

    def on_acknowledged(self, sent_at: float) -> None:
        pass


async def simulate(count: int, per_node: int, prefix: str) -> None:
    join = joins.find()
    async with asyncio.TaskGroup() as group:
        for index in range(count):
            group.create_task(SimulatedWorker(join, index, per_node, prefix).stream.run())
            await asyncio.sleep(0.01)


if __name__ == "__main__":
    asyncio.run(simulate(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
