"""Everything that exists only while this coordinator leads."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic

from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.etcd.quota import Quota
from gpuq_coordinator.leader.collector import Collector
from gpuq_coordinator.leader.engine import Engine, S
from gpuq_coordinator.leader.exporter import Exporter
from gpuq_coordinator.leader.history import History
from gpuq_coordinator.leader.merger import Merger
from gpuq_coordinator.leader.notifier import Notifier
from gpuq_coordinator.leader.sign_ins import SignIns
from gpuq_coordinator.leader.streams import Streams
from gpuq_coordinator.leader.timeline import Timeline
from gpuq_coordinator.leader.tunnels import Tunnels
from gpuq_coordinator.releases.archives import Archives
from gpuq_coordinator.rules.events import admin, timers
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.tables.tokens import hash_secret
from gpuq_coordinator.rules.views import access
from gpuq_coordinator.settings import Config
from gpuq_coordinator.store.bucket import Store
from gpuq_coordinator.store.logs import Logs
from gpuq_coordinator.store.probe import Probe
from gpuq_host import clock
from gpuq_sdk.errors import AuthenticationError, UnavailableError


class Term(Generic[S]):
    """The state and the background tasks of one period of leading. None of it outlives the lead."""

    def __init__(
        self,
        config: Config,
        state: S,
        database: Database,
        store: Store,
        quota: Quota,
        archives: Archives,
    ) -> None:
        self.config = config
        self.database = database
        self.store = store
        self.quota = quota
        self.archives = archives
        self.engine = Engine(state, database)
        self.tunnels = Tunnels()
        self.streams = Streams(self.engine, database, self.tunnels)
        self.sign_ins = SignIns(state, config.tokens[0].secret)
        self.timeline = Timeline(self.engine, database)
        self.logs = Logs(store)
        self.store_probe = Probe(store)
        self.history = History(self.engine, database)
        self.collector = Collector(
            self.engine, database, store, self.logs, self.history, config.second_look
        )
        self.notifier = Notifier(self.engine, database, self.logs)
        self.merger = Merger(self.engine, store)
        self.exporter = Exporter(self.engine, store)
        self.calls: dict[asyncio.Timeout, tuple[bytes, str]] = {}
        """The open calls, each with its token's hash and any cookie. Expiring its time-out ends one."""
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self.engine.listeners.append(self._announce)

    def start(self, group: asyncio.TaskGroup) -> None:
        for name, role, secret in self.config.tokens:
            self.engine.post(admin.on_configured_token, name, role, hash_secret(secret))
        group.create_task(self.engine.run())
        group.create_task(self.database.requests.fill())
        group.create_task(self._tick())
        group.create_task(self._expire_calls())
        group.create_task(self.streams.watch_leases())
        group.create_task(self.streams.sweep_leases())
        group.create_task(self.logs.run())
        group.create_task(self.store_probe.run())
        group.create_task(self.merger.run())
        group.create_task(self.exporter.run())
        group.create_task(self.notifier.run())
        group.create_task(self.history.run())
        group.create_task(self.collector.run())
        group.create_task(self.collector.sweep_after_last_leader())
        if self.config.keep:
            group.create_task(self.collector.expire(self.config.keep))

    def end_calls(self, *, only_unauthenticated: bool = False) -> None:
        """Ends all open calls, or only those whose token or sign-in has ended."""
        ended = set(self.calls.values())
        if only_unauthenticated:
            ended = {each for each in ended if not self._is_valid(*each)}
        for scope, credentials in self.calls.items():
            if credentials in ended and not scope.expired():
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

    def _is_valid(self, secret_hash: bytes, cookie: str) -> bool:
        try:
            if cookie:
                self.sign_ins.check(cookie)
            access.authenticate(self.engine.state, clock.now(), secret_hash)
        except AuthenticationError:
            return False
        return True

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
                # If the engine is overloaded, the next tick sees a gap and takes it for an outage.
                with suppress(UnavailableError):
                    await self.engine.apply(timers.on_tick)

    async def _expire_calls(self) -> None:
        lapsed = 0
        while True:
            await asyncio.sleep(0.5)
            # A lapse must be seen twice to count: after a stall, this loop may run before the
            # renewal.
            lapsed = lapsed + 1 if self.database.leadership.lapsed else 0
            self.end_calls(only_unauthenticated=lapsed < 2)
