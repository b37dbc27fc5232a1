"""Runs an archive's upload or download in a thread, which sends and receives through the loop.

Each transfer holds some tens of megabytes, so further ones wait their turn. A caller that has stopped
reading or sending must not keep them waiting, so its transfer is then ended.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from gpuq_host import clock
from gpuq_sdk.errors import UnavailableError

T = TypeVar("T")
THREADS = 8
STALLED_SECONDS = 5
_threads = ThreadPoolExecutor(THREADS, thread_name_prefix="transfer")


class Bridge:
    """Connects one transfer's thread with the event loop, where its call is served."""

    _all: ClassVar[set["Bridge"]] = set()

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._pending: Future[Any] | None = None
        self._pending_since = 0.0
        self._started = self._ended = False

    async def run(self, work: Callable[["Bridge"], T]) -> T:
        def start() -> T:
            self._started = True
            return work(self)

        self._all.add(self)
        transfer = self._loop.run_in_executor(_threads, start)
        try:
            while not (await asyncio.wait([transfer], timeout=1))[0]:
                if not self._started:
                    self._end_longest_stalled()
            return transfer.result()
        finally:
            transfer.cancel()
            self._all.remove(self)
            self._end()

    def wait(self, step: Coroutine[Any, Any, T]) -> T:
        """Runs `step` on the event loop, and blocks the transfer's thread until it has the result."""
        with self._lock:
            if self._ended:
                step.close()
                raise UnavailableError("the call has ended")
            pending = asyncio.run_coroutine_threadsafe(step, self._loop)
            self._pending = pending
            self._pending_since = clock.now()
        try:
            return pending.result()
        except CancelledError:
            raise UnavailableError(
                "the transfer stood still while others waited; start it again"
            ) from None

    def _end_longest_stalled(self) -> None:
        waiting = [each for each in self._all if each._pending and not each._pending.done()]
        longest = min(waiting, key=lambda each: each._pending_since, default=None)
        if longest is not None and clock.now() - longest._pending_since > STALLED_SECONDS:
            longest._end()

    def _end(self) -> None:
        with self._lock:
            self._ended = True
            if self._pending is not None:
                self._pending.cancel()
