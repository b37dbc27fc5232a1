"""Copies completed jobs' results into their users' buckets, and tries again until that works."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.rules.events.data import exports
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import secrets
from gpuq_coordinator.sources import export
from gpuq_coordinator.sources.access import in_thread
from gpuq_coordinator.store.bucket import Objects, Store
from gpuq_host import clock
from gpuq_sdk.contract.units import plural
from gpuq_sdk.errors import GpuqError, UnavailableError
from gpuq_sdk.snapshot.reader import Reader

log = logging.getLogger(__name__)
FIRST_PAUSE, MAX_PAUSE = 2, 600


@dataclass
class _Progress:
    """When one export is tried next."""

    due_at: float = 0
    pause: float = FIRST_PAUSE


class Exporter:
    """Only a completed job's result is copied, so a fenced-off attempt never reaches a bucket."""

    def __init__(self, engine: Engine[State], store: Store) -> None:
        self._engine = engine
        self._store = store
        self._waiting = {each.job_id: _Progress() for each in engine.state.exports.values()}
        self._busy: set[int] = set()
        self._places: dict[str, asyncio.Event] = {}
        """By user and URL. Each event is set when its try has ended."""
        self._wakeup = asyncio.Event()
        self._has_ended = threading.Event()
        engine.listeners.append(self._note)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    self._wakeup.clear()
                    pause = self._start_due(group)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(pause):
                            await self._wakeup.wait()
        finally:
            self._has_ended.set()

    def _start_due(self, group: asyncio.TaskGroup) -> float | None:
        """Returns how long it is until the next one is due."""
        due_at = {each: self._waiting[each].due_at for each in self._waiting.keys() - self._busy}
        for job_id in sorted(due_at, key=lambda each: (due_at[each], each)):
            if (pause := due_at[job_id] - clock.now()) > 0:
                return pause
            self._busy.add(job_id)
            group.create_task(self._try(job_id, self._waiting[job_id]))
        return None

    def _note(self, changes: Changes) -> None:
        for table, name in changes.records:
            if table is Table.EXPORTS and name in self._engine.state.exports:
                self._waiting[int(name)] = _Progress()
                self._wakeup.set()
            elif table is Table.EXPORTS:
                self._waiting.pop(int(name), None)
            elif table is Table.SECRETS and self._waiting:  # A key may have been mended.
                for each in self._waiting.values():
                    each.due_at = 0
                self._wakeup.set()

    async def _try(self, job_id: int, progress: _Progress) -> None:
        progress.due_at = clock.now() + progress.pause
        with suppress(UnavailableError):
            if order := await self._engine.apply(exports.on_begin, job_id):
                message, has_failed = await self._outcome(order, progress)
                progress.due_at = clock.now() + progress.pause if has_failed else 0
                progress.pause = min(2 * progress.pause, MAX_PAUSE)
                if self._waiting.get(job_id) is progress:
                    await self._engine.apply(exports.on_end, order, message, has_failed=has_failed)
        self._busy.remove(job_id)
        self._wakeup.set()

    @asynccontextmanager
    async def _turn_at(self, place: str) -> AsyncIterator[None]:
        """Two jobs of a user must not both find a place empty, also if one's lies within the other's."""
        while others := [e for e in self._places if e.startswith(place) or place.startswith(e)]:
            await self._places[others[0]].wait()
        self._places[place] = asyncio.Event()
        try:
            yield
        finally:
            self._places.pop(place).set()

    async def _outcome(self, order: exports.Order, progress: _Progress) -> tuple[str, bool]:
        def check() -> None:
            if self._has_ended.is_set() or self._waiting.get(order.job_id) is not progress:
                raise UnavailableError("the export was called off")

        def copy() -> list[str]:
            check()
            reader = Reader(order.result, Objects(self._store, order.area))
            return export.copy(account, order.url, reader, order.result.manifest_hash.hex(), check)

        if not order.result.id:
            return "the job wrote no file", False
        try:
            account = await self._engine.ask(secrets.account_of, order.user)
            async with self._turn_at(f"{order.user} {order.url}/"):
                left_out = await in_thread("export", order.user, copy)
        except GpuqError as error:
            return str(error), True
        except Exception:  # A user's server must not be able to end the term.
            log.exception("the export of job %d failed", order.job_id)
            return "the coordinator failed; its log says how", True
        if not left_out:
            return "", False
        what = plural(len(left_out), "path")
        return f"left out {what} that a bucket cannot hold, such as {left_out[0]}", False
