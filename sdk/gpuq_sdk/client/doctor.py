"""Checks each link of a cluster, and names a remedy for each that is broken."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Protocol

from gpuq_sdk.contract.limits import DEFAULT_PORT, version
from gpuq_sdk.contract.units import GIB, format_size, plural
from gpuq_sdk.errors import GpuqError, UnavailableError
from gpuq_sdk.join import split_address
from gpuq_sdk.models.fleet import Cluster, Finding, Worker, WorkerState
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.transport import proxies
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.transport.retry import Backoff
from gpuq_sdk.v1.fleet_service_pb2 import DiagnoseRequest, GetClusterRequest
from gpuq_sdk.v1.snapshot_service_pb2 import SignProbeRequest

DIAL_SECONDS = 5


class Examined(Protocol):
    """The calls of the client that the checks use."""

    def cluster(self) -> Cluster: ...
    def workers(self) -> list[Worker]: ...
    def pools(self) -> Sequence[object]: ...


def examine(client: Examined, connection: Connection) -> Iterator[Finding]:
    ports = [_port(address) for address in connection.join.addresses]
    yield from ports
    if all(finding.remedy for finding in ports):
        return
    try:
        connection.call(lambda to: to.fleet.GetCluster, GetClusterRequest(), Backoff(DIAL_SECONDS))
        cluster = client.cluster()
    except GpuqError as error:
        remedy = "see the coordinator's log; it needs most of etcd's members"
        yield _failure("the leader", error, remedy)
        return
    caller = cluster.caller
    yield Finding("the leader", f"{connection.route.address} knows {caller.name} as {caller.role}")
    yield Finding("releases", f"{cluster.version} there, {version()} here")
    try:
        check_store(connection)
        yield Finding("the store, from here", "answers")
    except GpuqError as error:
        yield _failure("the store, from here", error, "open its port")
    if caller.role != "worker":
        for each in connection.call(lambda to: to.fleet.Diagnose, DiagnoseRequest()).findings:
            yield Finding(each.subject, each.detail, each.remedy or None)
        workers = client.workers()
        live = [worker for worker in workers if worker.state is not WorkerState.LOST]
        yield from _workers(workers, live, can_rent=bool(client.pools()))
        yield from _versions(live, cluster)
        yield from _confinement(live, cluster)


def check_store(connection: Connection) -> None:
    signed = connection.call(lambda to: to.snapshots.SignProbe, SignProbeRequest())
    if signed.obstacle:
        raise UnavailableError(
            f"{signed.obstacle}; check the bucket's name, its region and the keys"
        )
    with closing(Http(connection.join.store_address, timeout=DIAL_SECONDS)) as http:
        if http.get(signed.url, signed.access.ca, 64) is None:
            raise UnavailableError("the coordinator cannot write to the bucket; check its keys")


def _failure(subject: str, error: GpuqError | str, otherwise: str) -> Finding:
    detail, _, remedy = str(error).partition("; ")
    return Finding(subject, detail, otherwise if not remedy or "try again" in remedy else remedy)


def _port(address: str) -> Finding:
    host, port = split_address(address)
    try:
        socket.create_connection((host.strip("[]"), port or DEFAULT_PORT), DIAL_SECONDS).close()
    except OSError as error:
        if proxies.configured_for(address):
            return Finding(f"coordinator at {address}", "no direct connection; trying HTTPS_PROXY")
        remedy = "start it (`gpuqctl up`), and open or forward that port"
        return Finding(f"coordinator at {address}", error.strerror or "no answer", remedy)
    return Finding(f"coordinator at {address}", "accepts connections")


def _versions(live: list[Worker], cluster: Cluster) -> Iterator[Finding]:
    if others := [w for w in live if w.version != cluster.version]:
        detail = f"{plural(len(others), 'worker')}, such as {others[0].name}, with another version"
        yield Finding("workers' releases", f"{detail}; `gpuqctl upgrade` brings them up to date")


def _confinement(live: list[Worker], cluster: Cluster) -> Iterator[Finding]:
    """What a node's owner has chosen, or its kernel lacks, is told but is no fault."""
    nodes: dict[str, set[str]] = {}
    for worker in live:
        if worker.admins_only:
            detail = "only admins' jobs run, since the kernel has no Landlock"
        elif "files" in worker.confines:
            detail = f"users' jobs are confined ({', '.join(worker.confines)})"
        else:
            why = "it has --trust-users" if worker.version == cluster.version else "it is outdated"
            why = "the kernel has no Landlock" if worker.confines else why
            detail = f"users' jobs can read the worker's files, since {why}"
        nodes.setdefault(detail, set()).add(worker.node)
    for detail, names in nodes.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield Finding(f"confinement on {min(names)}{more}", detail)


def _workers(workers: list[Worker], live: list[Worker], can_rent: bool) -> Iterator[Finding]:
    remedy: str | None = None
    if not (live or can_rent):
        remedy = "add one; `gpuqctl token create --role worker --name N` prints how"
    yield Finding("workers", f"{len(live)} of {plural(len(workers), 'worker')} live", remedy)
    for worker in workers:
        if worker.state is WorkerState.UNHEALTHY:
            yield _failure(
                worker.name, worker.message, "see its log; it returns by itself once mended"
            )
        elif worker.state is WorkerState.LOST and not worker.has_left:
            remedy = f"start gpuq-worker there, or run `gpuqctl workers forget {worker.name}`"
            yield Finding(worker.name, worker.message, remedy)
    for node, worker in {each.node: each for each in live if each.gpu}.items():
        if 0 < worker.shm_free_bytes < GIB:
            detail = f"/dev/shm has {format_size(worker.shm_free_bytes)} free"
            remedy = "data loaders need more; start the container with --shm-size"
            yield Finding(node, detail, remedy)
