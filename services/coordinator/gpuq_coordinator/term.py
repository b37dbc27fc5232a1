"""Everything that exists only while this coordinator leads."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuq_coordinator import clock
from gpuq_coordinator.api.sessions import Sessions
from gpuq_coordinator.api.sign_ins import SignIns
from gpuq_coordinator.rules import admin, timers
from gpuq_coordinator.rules.state import Changes, State, Table
from gpuq_coordinator.settings import Config
from gpuq_coordinator.state.database import Database
from gpuq_coordinator.state.engine import Engine
from gpuq_coordinator.state.timeline import Timeline
from gpuq_coordinator.state.upkeep import Upkeep
from gpuq_coordinator.storage.collector import Collector
from gpuq_coordinator.storage.logs import Logs
from gpuq_coordinator.storage.store import Store
from gpuq_sdk.errors import AuthenticationError, UnavailableError


def hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Term:
    def __init__(
        self, config: Config, state: State, database: Database, store: Store, upkeep: Upkeep
    ) -> None:
        self.config, self.database, self.store, self.upkeep = config, database, store, upkeep
        self.engine = Engine(state, database)
        self.sessions = Sessions(self.engine, database)
        self.sign_ins = SignIns(state, config.tokens[0].secret)
        self.timeline = Timeline(self.engine, database)
        self.logs = Logs(store)
        self.collector = Collector(self.engine, database, store, self.logs, config.second_look)
        self.calls: dict[asyncio.Timeout, bytes] = {}
        """Open calls, each with its token's hash. Expiring the time-out ends one."""
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self.engine.listeners.append(self._announce)

    def start(self, group: asyncio.TaskGroup) -> None:
        for name, role, secret in self.config.tokens:
            self.engine.post(admin.configure_token, name, role, hash_secret(secret))
        group.create_task(self.engine.run())
        group.create_task(self.database.requests.fill())
        group.create_task(self._tick())
        group.create_task(self._expire_calls())
        group.create_task(self.sessions.watch_leases())
        group.create_task(self.sessions.sweep_leases())
        group.create_task(self.logs.run())
        group.create_task(self.collector.run())
        group.create_task(self.collector.sweep_after_last_leader())
        if self.config.keep:
            group.create_task(self.collector.expire(self.config.keep))

    def end_calls(self, only_unauthenticated: bool = False) -> None:
        ended = set(self.calls.values())
        for secret_hash in list(ended) if only_unauthenticated else ():
            try:
                admin.authenticate(self.engine.state, clock.now(), secret_hash)
                ended.remove(secret_hash)
            except AuthenticationError:
                continue
        for scope, secret_hash in self.calls.items():
            if secret_hash in ended and not scope.expired():
                scope.reschedule(0)

    @contextmanager
    def watching(self, job_id: int) -> Iterator[asyncio.Event]:
        """The event is set whenever the job or its log has changed."""
        changed = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(changed)
        try:
            yield changed
        finally:
            watchers.remove(changed)
            if not watchers:
                del self._watchers[job_id]

    def notify(self, job_id: int) -> None:
        for changed in self._watchers.get(job_id, ()):
            changed.set()

    def _announce(self, changes: Changes) -> None:
        for job_id in changes.observed:
            self.notify(job_id)
        for table, name in changes.records:
            if table is Table.JOBS:
                self.notify(int(name))
            elif table is Table.TOKENS:
                self.end_calls(only_unauthenticated=True)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(timers.TICK_SECONDS)
            if self.database.leadership.fresh:
                with suppress(
                    UnavailableError
                ):  # Overloaded, which the next tick takes for an outage.
                    await self.engine.apply(timers.tick)

    async def _expire_calls(self) -> None:
        lapsed = 0
        while True:
            await asyncio.sleep(0.5)
            # Twice in a row, since after a stall of its own this loop may run before the renewal.
            lapsed = lapsed + 1 if self.database.leadership.lapsed else 0
            self.end_calls(only_unauthenticated=lapsed < 2)
