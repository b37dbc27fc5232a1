"""Forwards ports of this machine's loopback into a job, wherever that job runs."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import asyncssh

from gpuq_cli.inside.connecting import start_ssh
from gpuq_cli.views.output import note
from gpuq_sdk.errors import AuthenticationError, GpuqError, PermissionDeniedError
from gpuq_sdk.transport.tunnels import BLOCK, Tunnel

RETRY_SECONDS = 1
CONNECT_SECONDS = 30


class Forwarder:
    """Keeps one SSH connection to the job, and makes another whenever the job has moved."""

    def __init__(self, job_id: int, open_tunnel: Callable[[], Tunnel | None]) -> None:
        """`open_tunnel` returns None once the job has ended for good."""
        self._job_id, self._open_tunnel = job_id, open_tunnel
        self._connection: asyncssh.SSHClientConnection | None = None
        self._is_connected = asyncio.Event()
        self._last_note = ""

    async def run(self, listeners: dict[socket.socket, int], tunnel: Tunnel | None) -> None:
        """`listeners` maps each local socket to the job's port. Returns when the job has ended."""
        for listener, port in listeners.items():
            await asyncio.start_server(partial(self._serve, port), sock=listener)
        while tunnel is not None:
            with suppress(GpuqError):
                self._connection = await start_ssh(tunnel)
                self._is_connected.set()
                await self._connection.wait_closed()
                self._is_connected.clear()
            tunnel = await self._reopen()

    async def _reopen(self) -> Tunnel | None:
        while True:
            try:
                if (tunnel := await asyncio.to_thread(self._open_tunnel)) is not None:
                    self._tell(f"connected to job {self._job_id} again")
                return tunnel
            except (AuthenticationError, PermissionDeniedError):
                raise
            except GpuqError:
                self._tell(f"waiting for job {self._job_id} to run again")
            await asyncio.sleep(RETRY_SECONDS)

    async def _serve(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(OSError, asyncssh.Error, asyncio.CancelledError):
            async with asyncio.timeout(CONNECT_SECONDS):
                await self._is_connected.wait()
            assert self._connection is not None
            try:
                theirs, to_job = await self._connection.open_connection("localhost", port)
            except asyncssh.ChannelOpenError as error:
                if "Connect call failed" not in error.reason:  # Only a refusal is worded so.
                    self._tell(
                        f"the worker of job {self._job_id} takes no more connections; close some"
                    )
                else:
                    self._tell(
                        f"nothing listens on port {port} in job {self._job_id}; start it there"
                    )
                return
            with closing(to_job):
                sending = asyncio.create_task(_copy(reader, to_job))
                await _copy(theirs, writer)
                await asyncio.wait(
                    [sending, asyncio.create_task(to_job.wait_closed())],
                    return_when=asyncio.FIRST_COMPLETED,
                )
                sending.cancel()

    def _tell(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            note(text)


async def _copy(source: Any, to: Any) -> None:
    """It takes the streams of asyncio and of asyncssh alike."""
    try:
        while data := await source.read(BLOCK):
            to.write(data)
            await to.drain()
        to.write_eof()
    except (OSError, asyncssh.Error):
        to.close()
