"""Backups of the records in etcd, and what a restored cluster may delete."""

import math
import secrets
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.message import DecodeError

from gpuq_coordinator.api.gate import Call, Send
from gpuq_coordinator.etcd import sealing
from gpuq_coordinator.etcd.client import end_of
from gpuq_coordinator.etcd.keys import RECORDS
from gpuq_coordinator.etcd.migrate import FORMAT, READABLE_FORMATS
from gpuq_coordinator.rules.events.data import garbage
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.views.cluster import check_empty, describe_missing_key
from gpuq_coordinator.rules.views.secrets import KEY_REMEDY
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import InvalidArgumentError, LimitError, StateError
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import ClusterRecord, JobRecord, SubmissionRecord

_TABLES = {table.value: table for table in Table} | {"finished": Table.JOBS}


async def backup(call: Call, request: api.BackupRequest, send: Send[api.BackupResponse]) -> None:
    root = call.term.database.key_names.root
    part = api.BackupPart(format=FORMAT, prefix=call.term.config.store.prefix)
    size = 0
    async for pair in call.term.database.etcd.scan(root, end_of(root)):
        part.records[pair.key[len(root) :].decode()] = pair.value
        if (size := size + len(pair.key) + len(pair.value)) > MIB:
            await send(api.BackupResponse(part=part))
            part.records.clear()
            size = 0
    part.last = True
    await send(api.BackupResponse(part=part))


async def restore(call: Call, requests: AsyncIterator[api.RestoreRequest]) -> api.RestoreResponse:
    term = call.term
    key_names = call.term.database.key_names
    await term.engine.ask(check_empty)
    records = await _read_backup(call, requests)
    cluster = records.pop(key_names.key(Table.CLUSTER, ""))
    # Job ids and generations go back in time. With a new cluster id, workers drop what they hold.
    cluster.earlier_ids.append(cluster.id)
    cluster.id = secrets.token_hex(8)
    cluster.restored_last_job_id = cluster.last_job_id
    locked = _open_secrets(call, cluster, records)
    jobs = sum(key.startswith((key_names.table(Table.JOBS), key_names.finished)) for key in records)
    # The cluster's record goes last. Until it is there, a start discards the jobs as never submitted.
    writes = [*records.items(), (key_names.key(Table.CLUSTER, ""), cluster)]
    writes.sort(
        key=lambda write: (
            write[0].startswith(key_names.table(Table.REQUESTS)) or write[1] is cluster
        )
    )
    call.outlive_term()
    await term.engine.hand_over(check_empty, lambda: term.database.write_raw(writes))
    return api.RestoreResponse(jobs=jobs, warning=locked and f"{locked}; {KEY_REMEDY}")


def _open_secrets(call: Call, cluster: ClusterRecord, records: dict[bytes, Any]) -> str:
    """Opens the records, which are sealed again as they are written. Says which stay closed."""
    keyring = call.term.database.keyring
    for record in records.values():
        keyring.open(record)
    cluster.sealed_with[:] = keyring.ids
    locked = list(filter(sealing.is_sealed, records.values()))
    submissions = {each.id for each in locked if isinstance(each, SubmissionRecord)}
    jobs = (each for each in records.values() if isinstance(each, JobRecord))
    needing = [job.id for job in jobs if job.submission_id in submissions]
    return describe_missing_key(needing, len(locked) - len(submissions))


async def adopt_store(call: Call, request: api.AdoptStoreRequest) -> api.AdoptStoreResponse:
    await call.engine.apply(garbage.on_adopt_store)
    await call.term.collector.sweep(math.inf)
    return api.AdoptStoreResponse()


async def _read_backup(call: Call, requests: AsyncIterator[api.RestoreRequest]) -> dict[bytes, Any]:
    key_names = call.term.database.key_names
    prefix = call.term.config.store.prefix
    records: dict[bytes, Any] = {}
    part = api.BackupPart()
    size = 0
    async for request in requests:
        part = request.part
        if part.format not in READABLE_FORMATS:
            raise InvalidArgumentError(
                f"the backup has format {part.format}, and this release reads formats up to {FORMAT}"
            )
        if part.prefix != prefix:
            raise StateError(
                f"the backup's data is under --prefix {part.prefix}; start the cluster with that"
            )
        if (size := size + part.ByteSize()) > call.term.quota.limit / 2:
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
                # The worker then counts as restarted, and its jobs are requeued.
                record.process_id = ""
            if not (table is Table.TOKENS and record.configured):
                records[key_names.root + key.encode()] = record
    if not part.last or key_names.key(Table.CLUSTER, "") not in records:
        raise InvalidArgumentError("the backup is cut off; use another")
    return records
