"""Brings the nodes of an attempt together: each proves that it reaches the others, and all start at once."""

import asyncio
import errno
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1.worker_service_pb2 import Assignment, AttemptReport
from gpuq_worker.attempt import journal
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.keeper.run import Exit

REACH_SECONDS = 10
RETRY_SECONDS = 0.5
# These lie below the ports that the kernel gives to outgoing connections, and below torchrun's own 29500.
FIRST_PORT = 21000
PORT_COUNT = 8000
PORT_STEP = 997
PORT_TRIES = 100


class UnreachableError(GpuqError):
    """One node of the attempt cannot reach another. The job itself would hang on that."""


class GroupHook(Hook):
    """One member's side. Its port stays taken until the job starts, and rank 0's is then MASTER_PORT.

    A job without --nodes is promised no port, and has nobody to meet.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        workspace = context.workspace
        self._fence = workspace.fence
        self._rounds = context.rounds
        self._check = workspace.remote.check
        self._meets = workspace.spec.nodes > 0
        self._server: asyncio.Server | None = None
        self._exited_at: float | None = None

    async def begin(self) -> None:
        if not self._meets:
            return
        if self._fence.rank:
            (self._context.workspace.folder / journal.RANK).write_text(str(self._fence.rank))
        listener = _listen(self._fence.job_id)
        self._server = await asyncio.start_server(self._greet, sock=listener)
        self._rounds.say(port=listener.getsockname()[1])
        await self._until(lambda: bool(self._rounds.group.ports))
        peers = [rank for rank in range(len(self._rounds.group.ports)) if rank != self._fence.rank]
        faults = await asyncio.gather(*map(self._reach, peers))
        self._check()
        if fault := next(filter(None, faults), ""):
            raise UnreachableError(fault)
        self._context.setting = replace(self._context.setting, group=self._rounds.group)

    async def starting(self) -> None:
        if self._meets:
            self._rounds.say(is_ready=True)
            await self._until(lambda: self._rounds.group.may_start)
            await self.close()

    def exited(self, exit: Exit) -> bool:
        self._exited_at = exit.at or None
        self._context.record.last_round = self._rounds.said.staged
        if self._meets:  # The other nodes must not wait for this one's upload.
            self._rounds.say(exit=self._context.record.ending)
        return False

    async def store(self) -> None:
        await self.close()

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()

    def update(self, assignment: Assignment) -> None:
        self._rounds.hear(assignment.group)

    def describe(self, report: AttemptReport) -> None:
        if self._exited_at is not None:
            report.ended_seconds = max(time.time() - self._exited_at, 0)
        if self._meets:
            report.member.CopyFrom(self._rounds.said)
            report.member.exit_age_seconds = report.ended_seconds

    def pause(self) -> str:
        return f"job {self._fence.job_id} to end, since it has --nodes" if self._meets else ""

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._check()
            await self._rounds.wait_for_news(RETRY_SECONDS)

    def _greeting(self, rank: int) -> bytes:
        return f"gpuq {self._fence.job_id} {self._fence.generation} {rank}\n".encode()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(self._greeting(self._fence.rank))
        # The caller closes first. Otherwise the port would stay in use after the listener has gone.
        with suppress(OSError, asyncio.CancelledError):
            async with asyncio.timeout(REACH_SECONDS):
                await reader.read(1)
        writer.close()

    async def _reach(self, rank: int) -> str:
        """Returns why this rank cannot be reached, or ""."""
        group = self._rounds.group
        why = "no answer"
        address = group.addresses[rank]
        port = group.ports[rank]
        with suppress(TimeoutError, GpuqError):
            async with asyncio.timeout(REACH_SECONDS):
                while why := await _try(address, port, self._greeting(rank)):
                    self._check()
                    await asyncio.sleep(RETRY_SECONDS)
        return why and (
            f"rank {self._fence.rank} at {group.addresses[self._fence.rank]} cannot reach rank {rank} at "
            f"{address}, port {port} ({why}); open all ports between them, or correct --peer-address"
        )


async def _try(address: str, port: int, expected: bytes) -> str:
    try:
        reader, writer = await asyncio.open_connection(address, port)
        try:
            return "" if await reader.read(100) == expected else "something else answers there"
        finally:
            writer.close()
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        return os.strerror(number) if number > 0 else str(error)


def _listen(job_id: int) -> socket.socket:
    """Each job begins its search at another port, so two jobs on one node do not choose the same."""
    both = socket.has_dualstack_ipv6()
    for step in range(PORT_TRIES):
        port = FIRST_PORT + (job_id + step * PORT_STEP) % PORT_COUNT
        with suppress(OSError):
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", port), family=family, dualstack_ipv6=both)
    raise OSError(errno.EADDRINUSE, "no port is free for the job's other nodes to connect to")
