"""Brings the nodes of an attempt together: each proves that it reaches the others, and all start at once."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1.worker_service_pb2 import Fence
from gpuq_worker.checkpoint.rounds import Rounds

REACH_SECONDS = 10
RETRY_SECONDS = 0.5
# These lie below the ports that the kernel gives to outgoing connections, and below torchrun's own 29500.
FIRST_PORT, PORT_COUNT, PORT_STEP, PORT_TRIES = 21000, 8000, 997, 100


class UnreachableError(GpuqError):
    """One node of the attempt cannot reach another. The job itself would hang on that."""


class Meeting:
    """One member's side. Its port stays taken until the job starts, and rank 0's is then MASTER_PORT."""

    def __init__(self, fence: Fence, rounds: Rounds, check: Callable[[], None]) -> None:
        """`check` raises once the attempt has been stopped."""
        self._fence, self._rounds, self._check = fence, rounds, check
        self._server: asyncio.Server | None = None

    async def meet(self) -> None:
        listener = _listen(self._fence.job_id)
        self._server = await asyncio.start_server(self._greet, sock=listener)
        self._rounds.say(port=listener.getsockname()[1])
        await self._until(lambda: bool(self._rounds.group.ports))
        peers = [rank for rank in range(len(self._rounds.group.ports)) if rank != self._fence.rank]
        faults = await asyncio.gather(*map(self._reach, peers))
        self._check()
        if fault := next(filter(None, faults), ""):
            raise UnreachableError(fault)

    async def wait_for_start(self) -> None:
        self._rounds.say(is_ready=True)
        await self._until(lambda: self._rounds.group.may_start)
        self.close()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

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
            await asyncio.wait_for(reader.read(1), REACH_SECONDS)
        writer.close()

    async def _reach(self, rank: int) -> str:
        """Returns why this rank cannot be reached, or ""."""
        group, why = self._rounds.group, "no answer"
        address, port = group.addresses[rank], group.ports[rank]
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
