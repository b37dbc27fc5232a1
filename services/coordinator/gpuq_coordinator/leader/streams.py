"""Workers' streams, and the etcd leases that their heartbeats renew."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuq_coordinator.etcd import client as ops
from gpuq_coordinator.etcd import migrate
from gpuq_coordinator.etcd.client import EtcdError
from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.leader.tunnels import Tunnels
from gpuq_coordinator.rules.events import timers, workers
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.views import dispatch
from gpuq_host import clock
from gpuq_host.logs import add_fields
from gpuq_sdk.contract.limits import BEATS_PER_TTL, check_name
from gpuq_sdk.errors import AlreadyExistsError, GpuqError, InvalidArgumentError, UnavailableError
from gpuq_sdk.v1 import worker_service_pb2 as wire

log = logging.getLogger(__name__)

HELLO_SECONDS = 10
SWEEP_SECONDS = 0.5
# Only every second beat renews the lease, which saves a quarter of a large fleet's messages. The lease
# may then expire a little early. That is harmless, since a loss also takes a whole TTL of silence.
RENEW_SHARE = 1.5 / BEATS_PER_TTL
Send = Callable[[wire.ConnectResponse], Awaitable[None]]


@dataclass(eq=False)
class _Stream:
    """One worker's stream. Only the latest message of each type waits here, so a slow worker costs
    no memory.
    """

    name: str
    process_id: str
    lease: int
    assignments: wire.Assignments | None = None
    beat: float | None = None
    report: wire.Report | None = None
    renewing: bool = False
    renewed_at: float = field(default_factory=clock.now)
    is_closed: bool = False
    error: GpuqError | None = None
    """Why the stream was closed, unless its worker has left."""
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)

    def close(self, why: str | None) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.error = None if why is None else UnavailableError(why)
        self.wakeup.set()


class Streams:
    """Has at most one stream for each worker. It sends assignments only after they have been committed."""

    def __init__(self, engine: Engine[State], database: Database, tunnels: Tunnels) -> None:
        self._engine = engine
        self._etcd = database.etcd
        self._tunnels = tunnels
        self._leadership = database.leadership
        self._alive = database.key_names.alive
        self._ttl = engine.state.settings.worker_ttl
        self._streams: dict[str, _Stream] = {}
        self._leases: dict[str, int] = {}
        self._followed: Counter[int] = Counter()
        engine.listeners.append(self._dispatch)

    async def serve(
        self, token: str, requests: AsyncIterator[wire.ConnectRequest], send: Send
    ) -> None:
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                first = await anext(requests)
        except (TimeoutError, StopAsyncIteration):
            first = wire.ConnectRequest()
        if not first.HasField("hello"):
            raise InvalidArgumentError("a worker's stream must start with a hello")
        hello = first.hello
        add_fields(worker=hello.info.name)
        stream = _Stream(hello.info.name, hello.process_id, await self._grant(hello.info.name))
        try:
            await self._admit(token, hello, stream)
            log.info("%s connected", stream.name)
            welcome = wire.Welcome(
                cluster_id=self._engine.state.cluster.id,
                ttl_seconds=self._ttl,
                protocol=hello.protocol,
                features=migrate.WELCOME_FEATURES,
            )
            await send(wire.ConnectResponse(welcome=welcome))
            async with asyncio.TaskGroup() as group:
                reader = group.create_task(self._read(stream, requests))
                await self._write(stream, send)
                reader.cancel()
        finally:
            self._engine.post(self._detach, stream)
        if stream.error is not None:
            raise stream.error

    @contextmanager
    def following(self, job_id: int) -> Iterator[None]:
        """Makes the job's worker send its log live for as long as this context lasts."""
        self._followed[job_id] += 1
        self._engine.post(workers.on_followers_changed, job_id)
        try:
            yield
        finally:
            self._followed -= Counter([job_id])
            self._engine.post(workers.on_followers_changed, job_id)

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
        """Finds any expiry that the watch has missed, since a watch can break or lag."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            cutoff = clock.now() - self._ttl
            silent = {
                worker.name: self._leases.get(worker.name, 0)
                for worker in self._engine.state.workers.present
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
        # This is not part of a fenced commit, because a put on an expired lease would fail all of it.
        await self._etcd.txn(
            [], [ops.put(self._key(check_name("worker", name), lease), b"", lease)], []
        )
        return lease

    async def _admit(self, token: str, hello: wire.Hello, stream: _Stream) -> None:
        """If the name is in use, waits to see whether its holder still beats.

        What a dead process had sent may arrive late, but then all at once. So it takes two beats.
        """
        interval = self._ttl / BEATS_PER_TTL
        give_up_at = clock.now() + 4 * interval
        heard: list[float] = []
        while rival := await self._engine.apply(self._attach, token, hello, stream):
            if not heard or rival.heard_at > heard[-1]:
                heard.append(rival.heard_at)
            if len(heard) > 2 and heard[-1] - heard[1] > interval / 2:
                raise AlreadyExistsError(
                    f"another machine or process is connected as {rival.name}; if this one is a "
                    "clone or shares its host name, start it with --node NAME"
                )
            if clock.now() > give_up_at:
                raise UnavailableError(f"waiting until the earlier {rival.name} counts as lost")
            await asyncio.sleep(0.1)

    def _attach(
        self, state: State, now: float, token: str, hello: wire.Hello, stream: _Stream
    ) -> workers.NameInUse | None:
        # This runs inside the engine, so that the streams and the state change in the same order.
        try:
            workers.on_hello(state, now, token, hello)
        except workers.NameInUse as rival:
            return rival
        if older := self._streams.get(stream.name):
            older.close("a newer stream has taken over")
        self._streams[stream.name] = stream
        self._leases[stream.name] = stream.lease
        return None

    def _detach(self, state: State, now: float, stream: _Stream) -> None:
        if self._streams.get(stream.name) is stream:
            del self._streams[stream.name]
            workers.on_disconnect(state, now, stream.name)

    def _expire(self, state: State, now: float, name: str, lease: int) -> None:
        if self._leases.get(name, 0) == lease:
            self._leases.pop(name, None)
            timers.on_lease_expired(state, now, name)

    def _take_report(self, state: State, now: float, stream: _Stream) -> None:
        report, stream.report = stream.report, None
        if report is not None and self._streams.get(stream.name) is stream:
            workers.on_report(state, now, stream.name, stream.process_id, report)

    def _dispatch(self, changes: Changes) -> None:
        state = self._engine.state
        for name in changes.dispatch | changes.hang_up:
            stream = self._streams.get(name)
            worker = state.workers.get(name)
            if stream is None:
                continue
            if worker is not None and (worker.record.left or not worker.lost):
                self._assign(stream, worker)
            if name in changes.hang_up:
                left = worker is not None and worker.record.left
                log.info("%s %s", name, "has left" if left else "is lost", extra={"worker": name})
                stream.close(None if left else "this worker counts as lost; connect again")

    def _assign(self, stream: _Stream, worker: Worker) -> None:
        try:
            message = dispatch.assignments(self._engine.state, clock.now(), worker, self._followed)
        except Exception:
            # This only reads the state, so a bug in it need not end the term for all other workers.
            log.exception("the assignments of %s could not be worked out", worker.name)
            stream.close("the coordinator failed; its log says how")
            return
        message.revision = self._leadership.revision
        message.tunnels.extend(self._tunnels.waiting_for(worker.name))
        stream.assignments = message
        stream.wakeup.set()

    async def _read(self, stream: _Stream, requests: AsyncIterator[wire.ConnectRequest]) -> None:
        async with asyncio.TaskGroup() as renewals:
            async for request in requests:
                if request.HasField("report"):
                    queued, stream.report = stream.report, request.report
                    if queued is None:
                        self._engine.post(self._take_report, stream)
                elif self._hears(stream, request.beat) and not stream.renewing:
                    if clock.now() - stream.renewed_at < RENEW_SHARE * self._ttl:
                        self._acknowledge(stream, request.beat.sent_at)
                    else:
                        stream.renewing = True
                        renewals.create_task(self._renew(stream, request.beat.sent_at))
            stream.close("the worker closed its stream")

    def _hears(self, stream: _Stream, beat: wire.Beat) -> bool:
        """Records a beat, unless this stream no longer speaks for its worker."""
        worker = self._engine.state.workers.get(stream.name)
        if worker is None or worker.lost or self._streams.get(stream.name) is not stream:
            return False
        workers.on_beat(self._engine.state, clock.now(), stream.name, beat.readings)
        return True

    async def _renew(self, stream: _Stream, sent_at: float) -> None:
        asked_at = clock.now()
        try:
            if await self._etcd.renew(stream.lease):
                stream.renewed_at = asked_at
                self._acknowledge(stream, sent_at)
            else:
                stream.close("this worker's lease has lapsed; connect again")
        except GpuqError as error:
            log.debug("a beat of %s goes unanswered: %s", stream.name, error)
        finally:
            stream.renewing = False

    def _acknowledge(self, stream: _Stream, sent_at: float) -> None:
        """Acknowledges a beat, which promises that no leader counts silence from before it."""
        if self._leadership.fresh:
            stream.beat = sent_at
            stream.wakeup.set()

    @staticmethod
    async def _write(stream: _Stream, send: Send) -> None:
        while stream.error is None:
            stream.wakeup.clear()
            if (assignments := stream.assignments) is not None:
                stream.assignments = None
                await send(wire.ConnectResponse(assignments=assignments))
            elif (beat := stream.beat) is not None:
                stream.beat = None
                await send(wire.ConnectResponse(beat_acknowledged=beat))
            elif stream.is_closed:
                return
            else:
                await stream.wakeup.wait()
