"""Inputs and outputs as plain byte streams, for clients that lack the snapshot code.

That code blocks, so each transfer runs it in a thread, which trades bytes with the call.
"""

import asyncio
import io
import secrets
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from gpuq_coordinator.api import snapshots
from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.rules import uploads, views
from gpuq_coordinator.rules.state import State
from gpuq_coordinator.storage.collector import Download
from gpuq_coordinator.storage.store import Store
from gpuq_sdk.contract import WORKDIR
from gpuq_sdk.errors import InvalidArgumentError, UnavailableError
from gpuq_sdk.snapshot import archive, code
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.writer import Writer
from gpuq_sdk.units import MIB
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Job, Snapshot
from gpuq_sdk.v1.snapshot_service_pb2 import BeginUploadRequest, CommitUploadRequest, Scope

T = TypeVar("T")
# Each holds some tens of megabytes; further transfers wait their turn.
_transfers = ThreadPoolExecutor(4, thread_name_prefix="transfer")


async def send_input(
    call: Call, requests: AsyncIterator[api.SendInputRequest]
) -> api.SendInputResponse:
    first = await anext(requests, api.SendInputRequest())

    async def parts() -> AsyncIterator[bytes]:
        yield first.data
        async for request in requests:
            yield request.data

    scope = Scope(job_id=first.job_id, input=first.name)
    return api.SendInputResponse(snapshot=await store_input(call, scope, first.archive, parts()))


async def store_input(
    call: Call, scope: Scope, is_archive: bool, parts: AsyncIterator[bytes]
) -> Snapshot:
    if scope.input == WORKDIR and not is_archive:
        raise InvalidArgumentError("a workdir is a folder; send it as a tar archive")
    engine = call.term.engine
    begin = BeginUploadRequest(scope=scope)
    opened = await engine.apply(uploads.begin, call.caller, begin, secrets.token_hex(24))
    upload_id = opened.upload.id

    async def next_part() -> bytes:
        async for part in parts:
            if part:
                await engine.apply(uploads.area_for_upload, call.caller, scope, upload_id)
                return part
        return b""

    def write(bridge: _Bridge) -> Snapshot:
        stream = io.BufferedReader(_Incoming(lambda: bridge.wait(next_part())), MIB)
        with Writer(upload_id, _Objects(call.term.store, f"{opened.area}/{upload_id}")) as writer:
            if is_archive:
                archive.read_tar(stream, writer)
            else:
                archive.read_file(stream, scope.input, writer)
            return writer.finish(single_file=not is_archive).snapshot

    snapshot = await _Bridge().run(write)
    commit = CommitUploadRequest(scope=scope, upload_id=upload_id, snapshot=snapshot)
    await snapshots.commit_upload(call, commit)
    return snapshot


async def receive_output(
    call: Call,
    request: api.ReceiveOutputRequest,
    send: Callable[[api.ReceiveOutputResponse], Awaitable[None]],
) -> None:
    async def send_part(part: bytes) -> None:
        await send(api.ReceiveOutputResponse(data=part))

    await stream_output(call, request, send_part)


async def stream_output(
    call: Call,
    request: api.ReceiveOutputRequest,
    send: Callable[[bytes], Awaitable[None]],
    gzip: bool = False,
) -> None:
    collector, download_id = call.term.collector, secrets.token_hex(8)
    if request.code and request.checkpoint:
        raise InvalidArgumentError("ask for the code or for a checkpoint, not both")

    def locate(state: State, now: float) -> tuple[Download, Job]:
        job = views.describe(state, now, request.job_id, with_spec=request.code)
        if request.code:
            download = Download(*uploads.locate_workdir(state, call.caller, state.job(job.id)))
        else:
            download = Download(*uploads.locate_output(state, now, job.id, request.checkpoint))
        collector.spare(download_id, download)
        return download, job

    async def send_part(part: bytes) -> None:
        collector.spare(download_id, download)
        await send(part)

    def read(bridge: _Bridge) -> None:
        objects = _Objects(call.term.store, download.area)
        reader = (
            code.reader_of(job, objects) if request.code else Reader(download.snapshot, objects)
        )
        stream = io.BufferedWriter(_Outgoing(lambda part: bridge.wait(send_part(part))), MIB)
        if request.path:
            archive.write_file(reader, request.path, stream)
        else:
            archive.write_tar([(b"", reader)], stream, gzip)
        stream.flush()

    try:
        download, job = await call.term.engine.apply(locate)
        await _Bridge().run(read)
    finally:
        collector.downloads.pop(download_id, None)


class _Bridge:
    """Lets a thread await things on the event loop, until the call that owns it ends."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._pending: Future[Any] | None = None
        self._ended = False

    async def run(self, work: Callable[["_Bridge"], T]) -> T:
        try:
            return await self._loop.run_in_executor(_transfers, work, self)
        finally:
            with self._lock:
                self._ended = True
                if self._pending is not None:
                    self._pending.cancel()

    def wait(self, step: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._ended:
                step.close()
                raise UnavailableError("the call has ended")
            pending = asyncio.run_coroutine_threadsafe(step, self._loop)
            self._pending = pending
        return pending.result()


class _Objects:
    """The Source and Sink of the snapshot code, straight on the store."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def put(self, name: str, data: bytes) -> None:
        self._store.put(f"{self._prefix}/{name}", data)

    def get(self, key: str, most: int, upcoming: Sequence[str] = ()) -> bytes | None:
        return self._store.get(f"{self._prefix}/{key}", most)


class _Incoming(io.RawIOBase):
    def __init__(self, next_part: Callable[[], bytes]) -> None:
        self._next_part, self._rest = next_part, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self._next_part())
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class _Outgoing(io.RawIOBase):
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        part = bytes(data[:MIB])
        self._send(part)
        return len(part)
