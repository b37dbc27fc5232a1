"""Tells the web page whether the store answers, without making it wait for the answer."""

import asyncio

from gpuq_coordinator.store.bucket import PROBE, Store
from gpuq_host import clock
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import UnavailableError

PAUSE_SECONDS = 0.5
LATE_SECONDS = 2
# It goes on for this long after the last question.
WANTED_SECONDS = 5


class Probe:
    """Reads a small object again and again, but only while some page is open."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._asked = asyncio.Event()
        self._asked_at = 0.0
        self._waiting_since = 0.0
        self._error = ""

    def trouble(self) -> str:
        self._asked_at = clock.now()
        self._asked.set()
        if self._waiting_since and (waited := clock.now() - self._waiting_since) > LATE_SECONDS:
            return self._error or f"the store has not answered for {format_duration(waited // 1)}"
        return self._error

    async def run(self) -> None:
        while True:
            await self._asked.wait()
            self._waiting_since = clock.now()
            try:
                await self._store.run(self._store.get, PROBE)
                self._error = ""
            except UnavailableError as error:
                self._error = str(error)
            self._waiting_since = 0
            await asyncio.sleep(PAUSE_SECONDS)
            if clock.now() - self._asked_at > WANTED_SECONDS:
                self._asked.clear()
                self._error = ""
