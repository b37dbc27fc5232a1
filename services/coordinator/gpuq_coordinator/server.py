"""Serves gRPC and HTTP for the life of the process, and leads whenever it can."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gpuq_coordinator.api import fleet, jobs, snapshots, sources, workers
from gpuq_coordinator.api.gate import ANYONE, Call, Gate, Routes, Send
from gpuq_coordinator.etcd.client import Etcd
from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.etcd.election import Deposed, Leadership
from gpuq_coordinator.etcd.keys import Keys
from gpuq_coordinator.etcd.quota import Quota
from gpuq_coordinator.leader.term import Term
from gpuq_coordinator.pools.renter import Renter
from gpuq_coordinator.pools.rules.supplier import state_with_pools
from gpuq_coordinator.releases.archives import Archives
from gpuq_coordinator.rules.views import cluster
from gpuq_coordinator.rules.views.secrets import KEY_REMEDY
from gpuq_coordinator.settings import Config
from gpuq_coordinator.store.bucket import Store
from gpuq_coordinator.web import app as web
from gpuq_coordinator.web.metrics import Metrics
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import StateError, UnavailableError
from gpuq_sdk.v1 import fleet_service_pb2, job_service_pb2, snapshot_service_pb2, worker_service_pb2

log = logging.getLogger(__name__)

SERVICES: list[tuple[Any, Routes]] = [
    (job_service_pb2.DESCRIPTOR.services_by_name["JobService"], jobs.ROUTES),
    (fleet_service_pb2.DESCRIPTOR.services_by_name["FleetService"], fleet.ROUTES),
    (worker_service_pb2.DESCRIPTOR.services_by_name["WorkerService"], workers.ROUTES),
    (
        snapshot_service_pb2.DESCRIPTOR.services_by_name["SnapshotService"],
        snapshots.ROUTES | sources.ROUTES,
    ),
]
_OPTIONS = [
    # With port reuse, a second coordinator could share the port unnoticed.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 8 * MIB),
    # Measuring each link would double the packets of a heartbeat, so streams get a fixed window.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * MIB),
    # Clients ping to notice a frozen leader; we ping to drop the streams of vanished nodes.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
]


class Server:
    """Campaigns for the lead, runs a term, and campaigns again. While it has no term, calls are refused."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._gate = Gate()
        self._store = Store(config.store)
        self._etcd = Etcd(config.etcd, config.etcd_credentials)
        self._key_names = Keys(config.store.prefix)
        self._archives = Archives()
        self._health = health.aio.HealthServicer()
        self._metrics = Metrics(self._gate)

    async def run(self) -> None:
        server = self._grpc_server()
        async with web.serving(self._config, self._gate, self._metrics):
            await self._serve(server)

    async def _serve(self, server: grpc.aio.Server) -> None:
        await self._set_serving(serving=False)
        await server.start()
        log.info("listening on %s", self._config.listen)
        preparation = asyncio.create_task(self._store.prepare())
        work = asyncio.create_task(self._lead_whenever_possible())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, work)
        try:
            with suppress(asyncio.CancelledError):
                await work
        finally:
            preparation.cancel()
            await server.stop(0.5)
            await self._etcd.close()

    def _stop(self, work: asyncio.Task[None]) -> None:
        if not self._gate.stopping:
            log.info("stopping")
            # Cancelling is not enough: a term that ends just then raises its own error instead.
            self._gate.stopping = True
            work.cancel()

    def _grpc_server(self) -> grpc.aio.Server:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_concern)
        server = grpc.aio.server(options=_OPTIONS)
        names = [service.full_name for service, _ in SERVICES] + [health.SERVICE_NAME]
        mirror: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
        for service, routes in [*SERVICES, (mirror, _reflection_routes(names))]:
            server.add_generic_rpc_handlers([self._gate.service(service, routes)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        try:
            server.add_secure_port(self._config.listen, self._config.credentials)
        except RuntimeError:
            raise StateError(
                f"cannot listen on {self._config.listen}; the port is in use, the address is not "
                "this machine's, or the TLS key does not match the certificate"
            ) from None
        return server

    async def _set_serving(self, *, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", *(service.full_name for service, _ in SERVICES)):
            await self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    async def _lead_whenever_possible(self) -> None:
        # Only one process can hold a port in one network namespace, so whoever has it now may
        # take the lead from whoever had it before, without waiting for the lease.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        listen_identity = f"{boot} {os.readlink('/proc/self/ns/net')} {self._config.listen}"
        quota = Quota(self._etcd, self._config.etcd_quota, self._config.etcd_copy_file)
        while not self._gate.stopping:
            leadership = Leadership(
                self._etcd, self._key_names, self._config.addresses[0], listen_identity
            )
            await leadership.campaign(self._note_leader, quota.free_space)
            try:
                await self._lead(leadership, quota)
            except* (Deposed, UnavailableError) as ended:
                log.warning("no longer the leader: %s", ended.exceptions[0])
            except* Exception:
                log.exception("the term failed; starting again from etcd")
                await asyncio.sleep(0.5)
            finally:
                await leadership.resign()

    def _note_leader(self, address: str) -> None:
        if address and address != self._gate.leader:
            log.info("standing by; the leader is %s", address)
        self._gate.leader = address

    async def _lead(self, leadership: Leadership, quota: Quota) -> None:
        term = None
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(leadership.hold())
                group.create_task(quota.run())
                database = Database(self._etcd, self._key_names, leadership, self._config.keyring)
                await database.seal_records(quota.purge)
                state = await database.load(partial(state_with_pools, self._config.rules))
                if complaint := cluster.missing_key(state):
                    log.error("%s; %s", complaint, KEY_REMEDY)
                term = Term(self._config, state, database, self._store, quota, self._archives)
                term.engine.listeners.append(self._metrics.record)
                term.start(group)
                renter = Renter(term.engine, leadership, self._config, self._archives)
                group.create_task(renter.run())
                await term.engine.apply(lambda state, now: None)  # Waits for the first commit.
                self._gate.term = term
                await self._set_serving(serving=True)
                log.info(
                    "leading cluster %s: %d unfinished jobs",
                    state.cluster.id,
                    len(state.jobs.unfinished),
                )
        finally:
            self._gate.term = None
            if term is not None:
                term.end_calls()
            await self._set_serving(serving=False)


def _is_our_concern(line: logging.LogRecord) -> bool:
    """Filters out the traceback that gRPC logs when a caller vanishes as its answer is sent."""
    return not (line.exc_info and isinstance(line.exc_info[1], grpc.aio.InternalError))


def _reflection_routes(names: list[str]) -> Routes:
    servicer: Any = reflection.aio.ReflectionServicer(names)

    async def reflect(call: Call, requests: AsyncIterator[Any], send: Send[Any]) -> None:
        async for response in servicer.ServerReflectionInfo(requests, None):
            await send(response)

    return {"ServerReflectionInfo": (ANYONE, reflect)}
