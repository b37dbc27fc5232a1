"""Every reading of what an earlier release has written. All other code sees only today's records.

A record is converted as it is read, and is stored in today's form with its next change. So each
conversion must leave a record of today's as it is, and give the same result every time.
"""

from collections.abc import Mapping

from gpuq_coordinator.rules.model.records import OPEN, seconds_of
from gpuq_coordinator.rules.model.snapshots import snapshots_of
from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.v1.job_pb2 import JOB_STATE_PENDING_REVIEW, OUTCOME_REJECTED, Attempt
from gpuq_sdk.v1.records_pb2 import JobRecord, PartRecord, PoolRecord
from gpuq_sdk.v1.snapshot_service_pb2 import (
    VERDICT_LOGS,
    VERDICT_SAVED,
    CommitUploadRequest,
    Verdict,
)

FORMAT = 3
"""What this release writes. Raise it with any change that the release before would misread."""
READABLE_FORMATS = range(1, FORMAT + 1)

WELCOME_FEATURES = ("metrics", "saved-paths")
"""Unless its welcome names these, a worker of 0.1.125 drops its job's metrics and models."""


def job(record: JobRecord, nodes: Mapping[str, str]) -> JobRecord:
    """Converts a job in place. `nodes` has the node of each worker that is still known."""
    if not record.attempts:
        return record
    for checkpoint in reversed(record.checkpoints):
        if not checkpoint.number:
            record.last_checkpoint += 1
            checkpoint.number = record.last_checkpoint
    if not record.HasField("stored_bytes") and (stored := snapshots_of(record)):
        record.stored_bytes = max(each.bytes for each in stored)
    for attempt in record.attempts:
        if not attempt.shares and attempt.outcome != OUTCOME_REJECTED:
            _add_shares(attempt, nodes)
    may_go_on = record.state in OPEN or record.reopenable or record.result_is_unstored
    if may_go_on and not record.members:
        _add_lone_member(record)
    for member in record.members:
        for part in (member.checkpoint, member.result):
            if part.snapshot.id and not part.verdict:
                part.verdict = _verdict_from_flags(part)
    return record


def pool(record: PoolRecord) -> PoolRecord:
    """Before format 3, what follows from a pool's provider was not stored, and models had other names."""
    spec = record.spec
    if not spec.HasField("trusted"):
        spec.trusted = spec.provider == "ec2"
    if spec.provider == "vast" and not spec.container_image:
        spec.container_image = spec.image or "nvidia/cuda:12.8.1-base-ubuntu24.04"
    spec.gpu_models[:] = sorted(set(map(model_class, spec.gpu_models)))
    return record


def commit(request: CommitUploadRequest) -> None:
    """Converts the commit of a job that has begun on a worker of 0.1.125, and still runs there."""
    if not request.verdict:
        request.verdict = _verdict_from_flags(request)
        request.completed |= not request.no_progress


def _verdict_from_flags(message: CommitUploadRequest | PartRecord) -> Verdict.ValueType:
    return VERDICT_LOGS if message.logs_only or message.no_progress else VERDICT_SAVED


def _add_lone_member(record: JobRecord) -> None:
    """Before format 3, an attempt on one node had no member, and used the job's own upload."""
    member = record.members.add(is_approved=record.state != JOB_STATE_PENDING_REVIEW)
    if record.HasField("upload"):
        member.upload.CopyFrom(record.upload)
        record.ClearField("upload")


def _add_shares(attempt: Attempt, nodes: Mapping[str, str]) -> None:
    """0.1.0 recorded neither nodes nor prices, and held the GPUs until the attempt's end."""
    seconds = max(seconds_of(attempt.finished_at) - seconds_of(attempt.started_at), 0)
    for member in members_of(attempt):
        node = nodes.get(member.worker, member.worker)
        attempt.shares.add(node=node, gpus=1 + len(member.partners), seconds=seconds)
