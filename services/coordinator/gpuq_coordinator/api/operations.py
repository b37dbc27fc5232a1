"""Backups, and the coordinator's checks of its own links."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from google.protobuf.message import DecodeError
from pyetcd import etcdrpc

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.rules import garbage
from gpuq_coordinator.rules.state import State, Table
from gpuq_coordinator.state.etcd import EtcdError, end_of
from gpuq_coordinator.state.layout import FORMATS, RECORDS, check_features, format_of
from gpuq_coordinator.storage.store import PROBE
from gpuq_sdk import features
from gpuq_sdk.errors import InvalidArgumentError, LimitError, StateError, UnavailableError
from gpuq_sdk.units import MIB, format_ids, format_size
from gpuq_sdk.v1 import fleet_service_pb2 as api

CERTIFICATE_WARNING_DAYS = 21
_TABLES = {table.value: table for table in Table} | {"finished": Table.JOBS}


async def backup(
    call: Call, request: api.BackupRequest, send: Callable[[api.BackupResponse], Awaitable[None]]
) -> None:
    database, root = call.term.database, call.term.database.layout.root
    part, size = api.BackupPart(prefix=call.term.config.store.prefix), 0
    async for pair in database.etcd.scan(root, end_of(root)):
        # Read after the scan has begun, so it covers every record in it.
        part.format = format_of(call.term.engine.state.cluster)
        part.records[pair.key[len(root) :].decode()] = pair.value
        if (size := size + len(pair.key) + len(pair.value)) > MIB:
            await send(api.BackupResponse(part=part))
            part.records.clear()
            size = 0
    part.last = True
    await send(api.BackupResponse(part=part))


async def restore(call: Call, requests: AsyncIterator[api.RestoreRequest]) -> api.RestoreResponse:
    term, layout = call.term, call.term.database.layout
    await term.engine.apply(_check_empty)
    records = await _read_backup(call, requests)
    cluster = records.pop(layout.key(Table.CLUSTER, ""))
    check_features(cluster, "the backup")
    # Ids and generations go back, so nothing that a worker still holds may count.
    cluster.id, cluster.restored_last_job_id = secrets.token_hex(8), cluster.last_job_id
    # An older coordinator would delete what the backup does not know, so it must refuse to lead.
    cluster.features[:] = sorted({*cluster.features, features.SAFE_RESTORE})
    jobs = sum(key.startswith((layout.table(Table.JOBS), layout.finished)) for key in records)
    # The cluster's record last: until it is there, a start discards the jobs as never submitted.
    writes = [*records.items(), (layout.key(Table.CLUSTER, ""), cluster)]
    writes.sort(
        key=lambda write: write[0].startswith(layout.table(Table.REQUESTS)) or write[1] is cluster
    )
    call.outlive_term()
    await term.engine.hand_over(_check_empty, lambda: term.database.write_raw(writes))
    return api.RestoreResponse(jobs=jobs)


async def adopt_store(call: Call, request: api.AdoptStoreRequest) -> api.AdoptStoreResponse:
    await call.term.engine.apply(garbage.adopt_store)
    await call.term.collector.sweep(math.inf)
    return api.AdoptStoreResponse()


def _check_empty(state: State, now: float) -> None:
    if state.cluster.last_job_id:
        raise StateError(
            "this cluster has had jobs, which a restore would overwrite; restore onto an empty etcd"
        )


async def _read_backup(call: Call, requests: AsyncIterator[api.RestoreRequest]) -> dict[bytes, Any]:
    layout, prefix = call.term.database.layout, call.term.config.store.prefix
    records: dict[bytes, Any] = {}
    part, size = api.BackupPart(), 0
    async for request in requests:
        part = request.part
        if part.format not in FORMATS:
            raise InvalidArgumentError(
                f"the backup has format {part.format}, and this release reads formats up to {FORMATS[-1]}"
            )
        if part.prefix != prefix:
            raise StateError(
                f"the backup's data is under --prefix {part.prefix}; start the cluster with that"
            )
        if (size := size + part.ByteSize()) > call.term.upkeep.quota / 2:
            raise LimitError(
                "the backup is over half of etcd's quota; raise the quota and --etcd-quota"
            )
        for key, value in part.records.items():
            try:
                table = _TABLES[key.partition("/")[0]]
                record: Any = RECORDS[table].FromString(value)
            except (KeyError, DecodeError):
                raise InvalidArgumentError(f"the backup's record {key[:60]!r} is damaged") from None
            if table is Table.WORKERS:
                record.process_id = ""  # So it counts as restarted, and its jobs are requeued.
            if not (table is Table.TOKENS and record.configured):
                records[layout.root + key.encode()] = record
    if not part.last or layout.key(Table.CLUSTER, "") not in records:
        raise InvalidArgumentError("the backup is cut off; use another")
    return records


async def diagnose(call: Call, request: api.DiagnoseRequest) -> api.DiagnoseResponse:
    members = sorted(call.term.database.etcd.members, key=lambda member: member.address)
    findings = await asyncio.gather(
        *(_check_member(call, each) for each in members), _check_store(call)
    )
    findings += [*_check_deleting(call), *_check_saving(call.term.engine.state)]
    return api.DiagnoseResponse(findings=[*findings, _check_quota(call), _check_certificate(call)])


def _check_deleting(call: Call) -> Iterator[api.Finding]:
    if trouble := call.term.collector.deleter.trouble:
        remedy = "let the coordinator's keys delete objects and their versions"
        yield api.Finding(subject="freeing space in the store", detail=trouble, remedy=remedy)
    if garbage.is_inherited(call.term.engine.state):
        detail = "its data from before the restore is kept until you run `gpuqctl adopt-store`"
        yield api.Finding(subject="this restored cluster", detail=detail)


def _check_saving(state: State) -> Iterator[api.Finding]:
    troubled = sorted(job_id for job_id, run in state.runs.items() if run.trouble)
    if troubled:
        detail, _, remedy = state.runs[troubled[0]].trouble.partition("; ")
        yield api.Finding(
            subject=f"the saves of {format_ids(troubled)}",
            detail=detail,
            remedy=remedy or f"see `gpuqctl status {troubled[0]}`",
        )


async def _check_member(call: Call, member: Any) -> api.Finding:
    finding = api.Finding(subject=f"etcd at {member.address}")
    try:
        # It waits for a connection, since a member that has just returned is not yet dialled again.
        status = await call.term.database.etcd.call(
            "maintenance", "Status", etcdrpc.StatusRequest(), only=member, wait_for_ready=True
        )
        finding.detail = f"version {status.version}"
    except EtcdError:
        finding.detail = "does not answer the coordinator"
        finding.remedy = (
            "start that member, or open its port: with most members gone, the queue stops"
        )
    return finding


async def _check_store(call: Call) -> api.Finding:
    store, finding = call.term.store, api.Finding(subject="the store, from the coordinator")
    try:
        await store.run(store.put, PROBE, b"gpuq")
        finding.detail = "takes writes"
    except UnavailableError as error:
        finding.detail, finding.remedy = (
            str(error),
            "start it, and check its free space and the coordinator's keys",
        )
    return finding


def _check_quota(call: Call) -> api.Finding:
    upkeep = call.term.upkeep
    finding = api.Finding(
        subject="etcd's quota", detail=f"{format_size(upkeep.size)} of {format_size(upkeep.quota)}"
    )
    try:
        upkeep.check_room()
    except LimitError as error:
        finding.remedy = str(error).partition("; ")[2]
    return finding


def _check_certificate(call: Call) -> api.Finding:
    from cryptography import x509

    certificate = x509.load_pem_x509_certificate(call.term.config.certificate.read_bytes())
    days = (certificate.not_valid_after_utc - datetime.now(UTC)).days
    remedy = "renew it; the coordinator reads the new files by itself" * (
        days < CERTIFICATE_WARNING_DAYS
    )
    return api.Finding(
        subject="the certificate", detail=f"valid for {days} more days", remedy=remedy
    )
