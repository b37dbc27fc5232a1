"""Inputs and outputs as plain byte streams, for clients that lack the snapshot code.

The snapshot code blocks, so each transfer runs in a thread that exchanges bytes with the call.
"""

import io
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from gpuq_coordinator.api import snapshots
from gpuq_coordinator.api.bridge import Bridge
from gpuq_coordinator.api.gate import Call, Send
from gpuq_coordinator.rules.events.data import downloads, uploads
from gpuq_coordinator.store.bucket import Objects
from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.snapshot import archive, code
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.writer import Writer
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.snapshot_service_pb2 import BeginUploadRequest, CommitUploadRequest, Scope


async def send_input(
    call: Call, requests: AsyncIterator[api.SendInputRequest]
) -> api.SendInputResponse:
    first = await anext(requests, api.SendInputRequest())

    async def parts() -> AsyncIterator[bytes]:
        yield first.data
        async for request in requests:
            yield request.data

    scope = Scope(job_id=first.job_id, input=first.name)
    return api.SendInputResponse(
        snapshot=await store_input(call, scope, parts(), is_archive=first.archive)
    )


async def store_input(
    call: Call, scope: Scope, parts: AsyncIterator[bytes], *, is_archive: bool
) -> Snapshot:
    if scope.input == WORKDIR and not is_archive:
        raise InvalidArgumentError("a workdir is a folder; send it as a tar archive")
    opened = await snapshots.open_upload(call, BeginUploadRequest(scope=scope))
    upload_id = opened.upload.id

    async def next_part() -> bytes:
        async for part in parts:
            if part:
                await call.engine.apply(uploads.on_upload_progress, call.caller, scope, upload_id)
                return part
        return b""

    def write(bridge: Bridge) -> Snapshot:
        stream = io.BufferedReader(archive.Incoming(lambda: bridge.wait(next_part())), MIB)
        with Writer(upload_id, Objects(call.term.store, f"{opened.area}/{upload_id}")) as writer:
            if is_archive:
                archive.read_tar(stream, writer)
            else:
                archive.read_file(stream, scope.input, writer)
            return writer.finish(single_file=not is_archive).snapshot

    snapshot = await Bridge().run(write)
    commit = CommitUploadRequest(scope=scope, upload_id=upload_id, snapshot=snapshot)
    await snapshots.commit_upload(call, commit)
    return snapshot


async def receive_output(
    call: Call, request: api.ReceiveOutputRequest, send: Send[api.ReceiveOutputResponse]
) -> None:
    await stream_output(call, request, lambda part: send(api.ReceiveOutputResponse(data=part)))


async def stream_output(
    call: Call,
    request: api.ReceiveOutputRequest,
    send: Send[bytes],
    *,
    gzip: bool = False,
) -> None:
    download_id = secrets.token_hex(8)
    if request.code and request.checkpoint:
        raise InvalidArgumentError("ask for the code or for a checkpoint, not both")

    async def send_part(part: bytes) -> None:
        call.engine.post(downloads.on_download_progress, download_id, download)
        await send(part)

    def read(bridge: Bridge) -> None:
        objects = Objects(call.term.store, download.area)
        reader = (
            code.reader_of(job, objects) if request.code else Reader(download.snapshots[0], objects)
        )
        # Close the raw stream here, or after an error the buffer would flush when it is freed.
        with _Outgoing(lambda part: bridge.wait(send_part(part))) as outgoing:
            stream = io.BufferedWriter(outgoing, MIB)
            if request.path:
                archive.write_file(reader, request.path, stream)
            else:
                archive.write_tar([(b"", reader)], stream, gzip)
            stream.flush()

    try:
        download, job = await call.engine.apply(
            downloads.on_receive_output, call.caller, request, download_id
        )
        await Bridge().run(read)
    finally:
        call.engine.post(downloads.on_download_end, download_id)


class _Outgoing(io.RawIOBase):
    """A response's stream as a file that a thread can write."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        part = bytes(data[:MIB])
        self._send(part)
        return len(part)
