"""The worker's one stream to the coordinator: heartbeats and reports out, assignments in."""

import asyncio
import logging
import random
from contextlib import suppress
from typing import Any, Protocol

import grpc

from gpuq_sdk.contract.limits import BEATS_PER_TTL, CLUSTER_METADATA
from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.transport import proxies, retry
from gpuq_sdk.transport.connection import Route, Way, authorization, channel_arguments, translate
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Join, Readings
from gpuq_sdk.v1.worker_service_pb2_grpc import WorkerServiceStub
from gpuq_worker.keeper.clock import now

log = logging.getLogger(__name__)

UNANSWERED_BEATS = 3
WELCOME_SECONDS = 30
# A report that is not urgent waits this long, so a short job's start and end share one report.
LAZY_SECONDS = 0.05


class Holder(Protocol):
    """What the stream needs of the agent."""

    def hello(self) -> wire.Hello: ...
    def report(self) -> wire.Report: ...
    def readings(self) -> Readings: ...
    def on_welcome(self, welcome: wire.Welcome) -> None: ...
    def on_assignments(self, assignments: wire.Assignments) -> None: ...
    def on_acknowledged(self, sent_at: float) -> None: ...


class Stream:
    """Stays connected: it dials again after any failure that the table in gpuq_sdk/retry.py allows."""

    def __init__(self, join: Join, route: Route, holder: Holder, cluster_id: str = "") -> None:
        """`cluster_id` is the cluster that has welcomed this worker with this join string before."""
        self._join, self._route, self._holder = join, route, holder
        self.ttl = 15.0
        self.connected = False
        self.complaint = ""
        self._lost_after = float("inf")
        self._beat_at = self._report_at = float("inf")
        self._connected_at = now()
        self._cluster_id = cluster_id
        self._unanswered = 0
        self._wakeup = asyncio.Event()

    def report(self, *, urgent: bool) -> None:
        due = now() + (0 if urgent else LAZY_SECONDS)
        if due < self._report_at:
            self._report_at = due
            self._wakeup.set()

    async def run(self) -> None:
        """Returns when the coordinator lets this worker leave. Raises on a permanent refusal."""
        while True:
            way = self._route.way
            try:
                return await self._session(way)
            except grpc.aio.AioRpcError as error:
                cause = translate(error, way)
                refuser = dict(error.trailing_metadata() or ()).get(CLUSTER_METADATA)
                by_another = refuser not in (None, self._cluster_id)
                if not retry.on_stream(cause, bool(self._cluster_id), by_another):
                    raise cause from None
                self._broke(way, str(cause), error)
            except (UnavailableError, TimeoutError, asyncio.InvalidStateError) as error:
                self._broke(way, str(error) or f"{way.address} does not answer")
            # The pause grows, so that a large fleet does not swamp a coordinator that is starting. It
            # stays below one heartbeat, because after an outage the coordinator waits only two TTLs.
            pause = min(0.1 + (now() - self._connected_at) / 4, self.ttl / 10)
            await asyncio.sleep(pause * random.uniform(0.2, 1))

    def _broke(self, way: Way, why: str, error: Any = None) -> None:
        if why != self.complaint:
            log.warning("%s", why)
        if self.connected:
            self._connected_at = now()
        self.connected, self.complaint = False, why
        self._route.failed(way, error)

    async def _session(self, way: Way) -> None:
        credentials, options = channel_arguments(self._join, max(self.ttl / 3, 1), way.proxy)
        options.append(("grpc.http2.bdp_probe", 0))  # gRPC's probes would outnumber the beats.
        async with grpc.aio.secure_channel(way.address, credentials, options) as channel:
            stub: Any = WorkerServiceStub(channel)
            call = stub.Connect(metadata=authorization(self._join))
            sent_at, self._report_at = now(), float("inf")
            async with asyncio.timeout(WELCOME_SECONDS + self.ttl):
                # If the call is refused, read() says why.
                with suppress(asyncio.InvalidStateError):
                    await call.write(wire.ConnectRequest(hello=self._holder.hello()))
                first = await call.read()
            if first is grpc.aio.EOF:
                raise UnavailableError("the coordinator closed the stream")
            log.info("connected to %s", way.address)
            proxies.note_success(*way)
            self.ttl, self.connected, self.complaint = first.welcome.ttl_seconds, True, ""
            self._beat_at, self._unanswered = sent_at + self._interval, 0
            self._cluster_id = first.welcome.cluster_id
            self._holder.on_welcome(first.welcome)
            self._holder.on_acknowledged(sent_at)
            tasks = [asyncio.create_task(self._read(call)), asyncio.create_task(self._write(call))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                # If the writer ended because the call did, the reader knows why.
                await (tasks[0] if tasks[0] in done or not tasks[1].exception() else tasks[1])
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def _interval(self) -> float:
        return min(self.ttl, self._lost_after) / BEATS_PER_TTL

    async def _read(self, call: Any) -> None:
        while (response := await call.read()) is not grpc.aio.EOF:
            if response.HasField("assignments"):
                before, held = self._interval, response.assignments.assignments
                self._lost_after = min((each.lost_after_seconds for each in held), default=self.ttl)
                if self._interval < before:
                    self._beat_at = now()
                    self._wakeup.set()
                self._holder.on_assignments(response.assignments)
            elif response.HasField("beat_acknowledged"):
                self._unanswered = 0
                self._holder.on_acknowledged(response.beat_acknowledged)

    async def _write(self, call: Any) -> None:
        while True:
            self._wakeup.clear()
            if now() >= self._beat_at:
                if self._unanswered >= UNANSWERED_BEATS:
                    raise UnavailableError(f"{UNANSWERED_BEATS} heartbeats went unanswered")
                self._beat_at, self._unanswered = now() + self._interval, self._unanswered + 1
                request = wire.ConnectRequest(
                    beat=wire.Beat(sent_at=now(), readings=self._holder.readings())
                )
            elif now() >= self._report_at:
                self._report_at = float("inf")
                request = wire.ConnectRequest(report=self._holder.report())
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(self._beat_at, self._report_at) - now()):
                        await self._wakeup.wait()
                continue
            try:
                await call.write(request)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                return
