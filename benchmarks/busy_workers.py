"""Simulated workers whose jobs print, save and finish. They make the calls that real workers make.

Each has a second connection for those calls, and its checkpoints are small but really stored.
"""

import asyncio
import gc
import itertools
import os
import random
import ssl
import sys
from collections.abc import Callable
from typing import Any

import aiohttp
import grpc
from yarl import URL

from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import LOG_BLOCK
from gpuq_sdk.snapshot.writer import Stored, Writer
from gpuq_sdk.transport.connection import authorization, channel_arguments
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Join
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, Entry
from gpuq_sdk.v1.snapshot_service_pb2_grpc import SnapshotServiceStub
from gpuq_sdk.v1.worker_service_pb2_grpc import WorkerServiceStub
from gpuq_worker.attempt.hooks.log import SEND_SECONDS, STORE_SECONDS
from tests.rig.simulated import SimulatedWorker

CHECKPOINT_SECONDS, JOB_SECONDS = 600, 1800
LOG = "".join(
    f"step {step}: loss {random.uniform(1, 3):.4f}, lr {random.random() / 1000:.3e}, "
    f"{random.uniform(35, 50):.1f} ms a step\n"
    for step in range(10_000)
).encode()
LOG_BYTES_A_SECOND = 50


class Objects(dict):
    def put(self, name: str, data: bytes) -> None:
        self[name] = data


class BusyWorker(SimulatedWorker):
    """Its first job is already under way, so that the fleet does not save or finish in step."""

    def __init__(self, join: Join, index: int, http: aiohttp.ClientSession, group: Any) -> None:
        super().__init__(join, index)
        self._http, self._spawn, self._metadata = http, group.create_task, authorization(join)
        credentials, options = channel_arguments(join, 15, "")
        channel = grpc.aio.secure_channel(join.addresses[0], credentials, options)
        self._logs, self._snapshots = WorkerServiceStub(channel), SnapshotServiceStub(channel)
        self._job, self._done, self._task = 0, 0, None

    def report(self) -> wire.Report:
        report = super().report()
        for attempt in report.attempts:
            if attempt.fence.job_id == self._done:
                attempt.phase = wire.PHASE_DONE
                attempt.ending.MergeFrom(
                    wire.Ending(outcome=OUTCOME_COMPLETED, exit_code=0, started=True)
                )
        return report

    def on_assignments(self, message: wire.Assignments) -> None:
        super().on_assignments(message)
        for fence in self._held:
            if fence.job_id not in (self._job, self._done):
                age = 0 if self._job else random.randrange(JOB_SECONDS)
                self._job = fence.job_id
                self._spawn(self._run(fence, age))

    async def _run(self, fence: wire.Fence, age: float) -> None:
        # The log of a job that is under way ends anywhere in a block.
        offset, printed = 0, random.randrange(LOG_BLOCK - 1000) if age else 0
        parent, pause = None, SEND_SECONDS
        for turn in itertools.count():
            await asyncio.sleep(pause if turn else random.uniform(0, pause))
            age, printed = age + pause, printed + int(pause * LOG_BYTES_A_SECOND)
            ends, saves = age >= JOB_SECONDS, age % CHECKPOINT_SECONDS < pause
            store = ends or saves or not turn or age % STORE_SECONDS < pause
            data = LOG[offset : min(printed, offset + LOG_BLOCK)]
            request = wire.AppendLogRequest(fence=fence, offset=offset, data=data, store=store)
            answer = await self._call(self._logs.AppendLog, request)
            offset, pause = answer.next_offset, max(SEND_SECONDS, answer.pause_seconds)
            if ends or saves:
                parent = await self._save(api.Scope(fence=fence), parent, ends)
            if ends:
                self._done = fence.job_id
                self.stream.report(urgent=True)
                return

    async def _save(self, scope: api.Scope, parent: Stored | None, is_result: bool) -> Stored:
        begin = api.BeginUploadRequest(scope=scope, parent_id=parent.snapshot.id if parent else "")
        upload_id = (await self._call(self._snapshots.BeginUpload, begin)).upload_id
        with Writer(upload_id, objects := Objects()) as writer, open("/dev/urandom", "rb") as data:
            writer.add_file(Entry(path=b"model.pt", kind=ENTRY_KIND_FILE), data, [10_000])
            stored = writer.finish()
        for name, body in objects.items():
            sign = api.SignUploadRequest(scope=scope, upload_id=upload_id, names=[name])
            (url,) = (await self._call(self._snapshots.SignUpload, sign)).urls
            async with self._http.put(URL(url, encoded=True), data=body, raise_for_status=True):
                pass
        commit = api.CommitUploadRequest(
            scope=scope,
            upload_id=upload_id,
            snapshot=stored.snapshot,
            checkpoint=True,
            result=is_result,
        )
        await self._call(self._snapshots.CommitUpload, commit)
        return stored

    async def _call(self, method: Callable[..., Any], request: Any) -> Any:
        while True:
            try:
                return await method(request, metadata=self._metadata)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.ABORTED:
                    raise asyncio.CancelledError from None  # The attempt was fenced off.
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise
            await asyncio.sleep(random.uniform(1, 5))


async def simulate(count: int) -> None:
    join = joins.find()
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=os.environ["STORE_CA"]))
    async with aiohttp.ClientSession(connector=connector) as http, asyncio.TaskGroup() as group:
        for index in range(count):
            group.create_task(BusyWorker(join, index, http, group).stream.run())
            await asyncio.sleep(0.03)


if __name__ == "__main__":
    # A long collection would hold up all workers together, which happens to no real fleet.
    gc.set_threshold(2000, 10, 10**6)
    asyncio.run(simulate(int(sys.argv[1])))
