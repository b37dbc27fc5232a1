"""Brings the two calls of a tunnel together: the user's, and the one that the worker makes in answer."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuq_coordinator.rules.events.entries import Entry
from gpuq_sdk.errors import LimitError, NotFoundError
from gpuq_sdk.v1 import worker_service_pb2 as wire

MAX_PER_JOB = 32


@dataclass
class WorkerEnd:
    """The worker's call."""

    refusal: str
    requests: AsyncIterator[wire.AnswerTunnelRequest]
    send: Callable[[wire.AnswerTunnelResponse], Awaitable[None]]


@dataclass
class Tunnel:
    """It lasts as long as the user's call."""

    entry: Entry
    answer: asyncio.Future[WorkerEnd] = field(default_factory=asyncio.Future)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnels:
    """The open tunnels. None is stored, so a fail-over closes them all."""

    def __init__(self) -> None:
        self._by_id: dict[str, Tunnel] = {}
        self._per_job: Counter[int] = Counter()

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Tunnel]:
        if self._per_job[entry.job_id] >= MAX_PER_JOB:
            raise LimitError(f"job {entry.job_id} has {MAX_PER_JOB} connections; close one first")
        tunnel_id = secrets.token_hex(16)
        self._by_id[tunnel_id] = tunnel = Tunnel(entry)
        self._per_job[entry.job_id] += 1
        try:
            yield tunnel
        finally:
            self._per_job -= Counter([entry.job_id])
            self._by_id.pop(tunnel_id).closed.set()

    def waiting_for(self, worker: str) -> list[wire.Tunnel]:
        return [
            wire.Tunnel(
                id=name,
                fence=wire.Fence(job_id=entry.job_id, generation=entry.generation),
                files=entry.is_for_files,
            )
            for name, tunnel in self._by_id.items()
            if (entry := tunnel.entry).worker == worker and not tunnel.answer.done()
        ]

    async def answer(self, token: str, tunnel_id: str, end: WorkerEnd) -> None:
        """Lends the worker's call to the tunnel, and returns when that has closed."""
        tunnel = self._by_id.get(tunnel_id)
        if tunnel is None or tunnel.entry.token != token or tunnel.answer.done():
            raise NotFoundError("no such tunnel waits for a worker of this token")
        tunnel.answer.set_result(end)
        try:
            await tunnel.closed.wait()
        finally:
            tunnel.closed.set()
