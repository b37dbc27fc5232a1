"""The streams on which leases are renewed at one member of etcd."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from pyetcd import etcdrpc

log = logging.getLogger(__name__)

STALL_SECONDS = 1.0
# grpc.aio has one write in flight on each stream, and on a busy event loop a write takes
# milliseconds. With a single stream, a large fleet's renewals would queue until workers redialled.
MAX_STREAMS = 64


class Renewals:
    """Spreads renewals over as many streams as they need, and notices a member that has stopped answering."""

    def __init__(self, open_stream: Callable[[AsyncIterator[Any]], Any]) -> None:
        self._open_stream = open_stream
        self._streams: list[_Stream] = []
        self._answered_at = 0.0

    async def renew(self, lease: int) -> int | None:
        """The lease's new TTL, or None if the member is gone or has stopped answering."""
        stream = min(self._streams, key=lambda each: len(each.answers), default=None)
        if stream is None or (stream.answers and len(self._streams) < MAX_STREAMS):
            self._streams.append(stream := _Stream(self._open_stream))
        answer = stream.ask(lease)
        asked_at = time.monotonic()
        # While other renewals are answered, the member is only slow, and leaving it would add load.
        while not (await asyncio.wait([answer], timeout=STALL_SECONDS))[0]:
            now = time.monotonic()
            if now - self._answered_at > STALL_SECONDS or now - asked_at > 5 * STALL_SECONDS:
                return None
        self._answered_at = time.monotonic()
        return answer.result()

    def close(self) -> None:
        for stream in self._streams:
            stream.close()


class _Stream:
    """One keep-alive stream. etcd answers in order, so answers match requests by position."""

    def __init__(self, open_stream: Callable[[AsyncIterator[Any]], Any]) -> None:
        self.answers: deque[asyncio.Future[int | None]] = deque()
        self._leases: asyncio.Queue[int | None] = asyncio.Queue()
        self._call = open_stream(self._requests())
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._fail_the_rest())

    def ask(self, lease: int) -> asyncio.Future[int | None]:
        answer: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        if self._reader.done():
            answer.set_result(None)
        else:
            self.answers.append(answer)
            self._leases.put_nowait(lease)
        return answer

    def close(self) -> None:
        self._leases.put_nowait(None)
        self._reader.cancel()
        self._call.cancel()

    async def _requests(self) -> AsyncIterator[Any]:
        while (lease := await self._leases.get()) is not None:
            yield etcdrpc.LeaseKeepAliveRequest(ID=lease)

    async def _read(self) -> None:
        try:
            async for response in self._call:
                self.answers.popleft().set_result(response.TTL)
        except grpc.aio.AioRpcError as error:
            log.debug("a renewal stream broke: %s", error.details())

    def _fail_the_rest(self) -> None:
        while self.answers:
            self.answers.popleft().set_result(None)
