"""Workers' streams, and the etcd leases that their heartbeats renew."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuq_coordinator import clock
from gpuq_coordinator.rules import attempts, timers, views, workers
from gpuq_coordinator.rules.state import Changes, State
from gpuq_coordinator.state import etcd as ops
from gpuq_coordinator.state.database import Database
from gpuq_coordinator.state.engine import Engine
from gpuq_coordinator.state.etcd import EtcdError
from gpuq_sdk import features
from gpuq_sdk.contract import BEATS_PER_TTL, check_name
from gpuq_sdk.errors import AlreadyExistsError, GpuqError, InvalidArgumentError, UnavailableError
from gpuq_sdk.v1 import worker_service_pb2 as wire

log = logging.getLogger(__name__)

HELLO_SECONDS = 10
SWEEP_SECONDS = 0.5
# Every second beat renews the lease, which spares a quarter of a large fleet's messages. A lease
# that so lapses early loses nobody: that also takes a whole TTL of silence.
RENEW_SHARE = 1.5 / BEATS_PER_TTL
Send = Callable[[wire.ConnectResponse], Awaitable[None]]


@dataclass(eq=False)
class _Session:
    """It holds only the latest of each thing to say, so a slow worker costs no memory."""

    name: str
    process_id: str
    lease: int
    assignments: wire.Assignments | None = None
    beat: float | None = None
    report: wire.Report | None = None
    renewing: bool = False
    renewed_at: float = field(default_factory=clock.now)
    closed: str | None = None
    """Why, or "" when the worker may leave."""
    stirred: asyncio.Event = field(default_factory=asyncio.Event)

    def close(self, why: str) -> None:
        if self.closed is None:
            self.closed = why
        self.stirred.set()


class Sessions:
    def __init__(self, engine: Engine, database: Database) -> None:
        self._engine, self._etcd = engine, database.etcd
        self._leadership, self._alive = database.leadership, database.layout.alive
        self._ttl = engine.state.settings.worker_ttl
        self._sessions: dict[str, _Session] = {}
        self._leases: dict[str, int] = {}
        self._followed: Counter[int] = Counter()
        engine.listeners.append(self._dispatch)

    async def serve(
        self, token: str, requests: AsyncIterator[wire.ConnectRequest], send: Send
    ) -> None:
        try:
            first = await asyncio.wait_for(anext(requests), HELLO_SECONDS)
        except (TimeoutError, StopAsyncIteration):
            first = wire.ConnectRequest()
        if not first.HasField("hello"):
            raise InvalidArgumentError("a worker's stream must start with a hello")
        hello = first.hello
        session = _Session(hello.info.name, hello.process_id, await self._grant(hello.info.name))
        try:
            await self._admit(token, hello, session)
            log.info("%s connected", session.name)
            welcome = wire.Welcome(
                cluster_id=self._engine.state.cluster.id,
                ttl_seconds=self._ttl,
                protocol=workers.agreed_protocol(hello),
                features=sorted(features.ALL),
            )
            await send(wire.ConnectResponse(welcome=welcome))
            async with asyncio.TaskGroup() as group:
                reader = group.create_task(self._read(session, requests))
                await self._write(session, send)
                reader.cancel()
        finally:
            self._engine.post(self._detach, session)
        if session.closed:
            raise UnavailableError(session.closed)

    @contextmanager
    def following(self, job_id: int) -> Iterator[None]:
        """Meanwhile the job's worker sends its log as it comes."""
        self._followed[job_id] += 1
        self._engine.post(_redispatch, job_id)
        try:
            yield
        finally:
            self._followed -= Counter([job_id])
            self._engine.post(_redispatch, job_id)

    async def watch_leases(self) -> None:
        while True:
            try:
                async for key in self._etcd.deletions(self._alive):
                    name, _, lease = key[len(self._alive) :].decode().partition("/")
                    self._engine.post(self._expire, name, int(lease, 16))
            except EtcdError as error:
                log.debug("watching leases again: %s", error.details)
            await asyncio.sleep(SWEEP_SECONDS)

    async def sweep_leases(self) -> None:
        """Finds the expiries that the watch missed: correctness never rests on a watch."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            cutoff = clock.now() - self._ttl
            silent = {
                worker.name: self._leases.get(worker.name, 0)
                for worker in self._engine.state.present
                if worker.lease_alive and worker.heard_at < cutoff
            }
            try:
                if silent:
                    found = await self._etcd.range(
                        self._alive, ops.end_of(self._alive), keys_only=True
                    )
                    keys = {pair.key for pair in found.kvs}
                    for name, lease in silent.items():
                        if self._key(name, lease) not in keys:
                            self._engine.post(self._expire, name, lease)
            except EtcdError as error:
                log.debug("the lease sweep has to wait: %s", error.details)

    def _key(self, name: str, lease: int) -> bytes:
        return self._alive + f"{name}/{lease:x}".encode()

    async def _grant(self, name: str) -> int:
        lease = await self._etcd.grant(math.ceil(self._ttl))
        # Apart from the fenced commits, which a put on a lapsed lease would fail as a whole.
        await self._etcd.txn(
            [], [ops.put(self._key(check_name("worker", name), lease), b"", lease)], []
        )
        return lease

    async def _admit(self, token: str, hello: wire.Hello, session: _Session) -> None:
        """If the name is in use, waits to see whether its holder still beats."""
        give_up_at, first = clock.now() + 4 * self._ttl / BEATS_PER_TTL, None
        while rival := await self._engine.apply(self._attach, token, hello, session):
            first = first if first is not None and first.name == rival.name else rival
            if rival.heard_at > first.heard_at:
                raise AlreadyExistsError(
                    f"another machine or process is connected as {rival.name}; if this one is a "
                    "clone or shares its host name, start it with --node NAME"
                )
            if clock.now() > give_up_at:
                raise UnavailableError(f"waiting until the earlier {rival.name} counts as lost")
            await asyncio.sleep(0.1)

    def _attach(
        self, state: State, now: float, token: str, hello: wire.Hello, session: _Session
    ) -> workers.NameInUse | None:
        # Inside the engine, so that the session and the state change in the same order.
        try:
            workers.hello(state, now, token, hello)
        except workers.NameInUse as rival:
            return rival
        if older := self._sessions.get(session.name):
            older.close("a newer stream has taken over")
        self._sessions[session.name], self._leases[session.name] = session, session.lease
        return None

    def _detach(self, state: State, now: float, session: _Session) -> None:
        if self._sessions.get(session.name) is session:
            del self._sessions[session.name]
            workers.disconnected(state, now, session.name)

    def _expire(self, state: State, now: float, name: str, lease: int) -> None:
        if self._leases.get(name, 0) == lease:
            self._leases.pop(name, None)
            timers.lease_expired(state, now, name)

    def _take_report(self, state: State, now: float, session: _Session) -> None:
        report, session.report = session.report, None
        if report is not None and self._sessions.get(session.name) is session:
            workers.report(state, now, session.name, session.process_id, report)

    def _dispatch(self, changes: Changes) -> None:
        state = self._engine.state
        for name in changes.dispatch | changes.hang_up:
            session, worker = self._sessions.get(name), state.workers.get(name)
            if session is None:
                continue
            if worker is not None and (worker.record.left or not worker.lost):
                session.assignments = views.assignments(state, worker, self._followed)
                session.assignments.revision = self._leadership.revision
                session.stirred.set()
            if name in changes.hang_up:
                left = worker is not None and worker.record.left
                log.info("%s %s", name, "has left" if left else "is lost")
                session.close("" if left else "this worker counts as lost; connect again")

    async def _read(self, session: _Session, requests: AsyncIterator[wire.ConnectRequest]) -> None:
        async with asyncio.TaskGroup() as renewals:
            async for request in requests:
                if request.HasField("report"):
                    queued, session.report = session.report, request.report
                    if queued is None:
                        self._engine.post(self._take_report, session)
                elif self._hears(session, request.beat) and not session.renewing:
                    if clock.now() - session.renewed_at < RENEW_SHARE * self._ttl:
                        self._acknowledge(session, request.beat.sent_at)
                    else:
                        session.renewing = True
                        renewals.create_task(self._renew(session, request.beat.sent_at))
            session.close("the worker closed its stream")

    def _hears(self, session: _Session, beat: wire.Beat) -> bool:
        worker = self._engine.state.workers.get(session.name)
        if worker is None or worker.lost or self._sessions.get(session.name) is not session:
            return False
        workers.beat(self._engine.state, clock.now(), session.name, beat.readings)
        return True

    async def _renew(self, session: _Session, sent_at: float) -> None:
        asked_at = clock.now()
        try:
            if await self._etcd.renew(session.lease):
                session.renewed_at = asked_at
                self._acknowledge(session, sent_at)
            else:
                session.close("this worker's lease has lapsed; connect again")
        except GpuqError as error:
            log.debug("a beat of %s goes unanswered: %s", session.name, error)
        finally:
            session.renewing = False

    def _acknowledge(self, session: _Session, sent_at: float) -> None:
        """A promise that no leader will count the worker's silence from before this beat."""
        if self._leadership.fresh:
            session.beat = sent_at
            session.stirred.set()

    @staticmethod
    async def _write(session: _Session, send: Send) -> None:
        while not session.closed:
            session.stirred.clear()
            if (assignments := session.assignments) is not None:
                session.assignments = None
                await send(wire.ConnectResponse(assignments=assignments))
            elif (beat := session.beat) is not None:
                session.beat = None
                await send(wire.ConnectResponse(beat_acknowledged=beat))
            elif session.closed is not None:
                return
            else:
                await session.stirred.wait()


def _redispatch(state: State, now: float, job_id: int) -> None:
    if job_id in state.runs:
        attempts.redispatch(state, state.jobs[job_id])
