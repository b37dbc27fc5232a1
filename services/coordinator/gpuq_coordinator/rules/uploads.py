"""Uploads and downloads of snapshots: who may begin, sign and commit what.

An upload reuses only chunks of the parents that it named when it began, and those stay safe from
collection until it closes. So deleting never races a reuse.
"""

import hashlib
from dataclasses import dataclass

from gpuq_coordinator.rules import attempts, checkpoints, jobs, lookahead, outputs, selection
from gpuq_coordinator.rules.state import Caller, Measure, State, Submission, Table, set_time
from gpuq_sdk import features
from gpuq_sdk.checkpoints import WHAT_IS_KEPT, find_checkpoint
from gpuq_sdk.contract import AHEAD
from gpuq_sdk.errors import (
    FencedError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    StateError,
)
from gpuq_sdk.units import MIB
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.records_pb2 import InputRecord, JobRecord, UploadRecord
from gpuq_sdk.v1.snapshot_service_pb2 import BeginUploadRequest, CommitUploadRequest, Scope

MAX_HINTS = 4
MAX_DONORS = 8
MARK_LENGTH = 6


@dataclass(frozen=True)
class Opened:
    area: str
    upload: UploadRecord


def mark_of(state: State) -> str:
    """The start of this cluster's upload ids, by which a restored cluster knows its own."""
    return hashlib.sha256(state.cluster.id.encode()).hexdigest()[:MARK_LENGTH]


def begin(
    state: State, now: float, caller: Caller, request: BeginUploadRequest, entropy: str
) -> Opened:
    """`entropy` is 48 hex digits, random but for the mark: the upload's id, and a first upload's area."""
    upload = UploadRecord(id=entropy[:16])
    if request.scope.HasField("fence"):
        job = attempts.check_fence(state, now, caller.name, request.scope.fence)
        upload.parents.extend(s for s in outputs.resume_points(job) if s.id == request.parent_id)
        if job.HasField("upload"):
            state.changes.untidy_jobs.add(job.id)
        job.upload.CopyFrom(upload)
        state.save(job)
        return Opened(outputs.job_area(job.area), upload)

    if len(request.hints) > MAX_HINTS or any(len(hint) > 32 for hint in request.hints):
        raise InvalidArgumentError(f"give at most {MAX_HINTS} hints of at most 32 bytes")
    submission = _awaiting(state, now, caller, request.scope)
    user = submission.record.user
    if user not in state.cluster.user_areas:
        state.cluster.user_areas[user] = entropy[16:]
        state.touch(Table.CLUSTER)
    upload.hints.extend(request.hints)
    upload.parents.extend(_similar_inputs(state, user, list(request.hints)))
    for other in open_inputs(state, user):
        if not set(other.hints).isdisjoint(request.hints):
            upload.donors.extend(i for i in (other.id, *other.donors) if i not in upload.donors)
    del upload.donors[MAX_DONORS:]
    submission.record.awaited[request.scope.input].CopyFrom(upload)
    state.touch(Table.SUBMISSIONS, submission.record.id)
    return Opened(outputs.user_area(state, user), upload)


def area_for_upload(state: State, now: float, caller: Caller, scope: Scope, upload_id: str) -> str:
    if scope.HasField("fence"):
        job = attempts.check_fence(state, now, caller.name, scope.fence)
        _check_open(job.upload, upload_id)
        return outputs.job_area(job.area)
    record = _awaiting(state, now, caller, scope).record
    _check_open(record.awaited[scope.input], upload_id)
    return outputs.user_area(state, record.user)


def commit(state: State, now: float, caller: Caller, request: CommitUploadRequest) -> None:
    if request.scope.HasField("fence"):
        job = attempts.check_fence(state, now, caller.name, request.scope.fence)
        repeated = any(s.id == request.snapshot.id for s in outputs.snapshots_of(job))
        if job.upload.id == request.upload_id or not repeated:
            _commit_output(state, now, job, request)
        return
    record = state.submission(state.job(request.scope.job_id)).record
    name = request.scope.input
    if name not in record.inputs or record.inputs[name].id != request.snapshot.id:
        _commit_input(state, now, _awaiting(state, now, caller, request.scope), request)


def _commit_output(state: State, now: float, job: JobRecord, request: CommitUploadRequest) -> None:
    snapshot = _accept(now, job.upload, request, attempt=len(job.attempts))
    before = {each.id for each in outputs.snapshots_of(job)}
    was_outside = any(each.outside_output for each in job.checkpoints)
    job.ClearField("upload")
    checkpoints.note_start(state, job, request.start)
    if snapshot.id not in before:
        state.measure(Measure.UPLOADED_BYTES, snapshot.uploaded_bytes)
    if request.checkpoint and snapshot.id not in before:
        state.measure(Measure.CHECKPOINT)
        checkpoints.add(
            state, job, snapshot, request.logs_only or request.no_progress, request.start
        )
        if not request.logs_only:
            job.saved_at, job.losses = now, 0
        if not (request.logs_only or request.no_progress):
            job.failed_resumes, state.runs[job.id].has_saved = 0, True
            if job.result_is_earlier:
                outputs.drop_result(state, job)
        if snapshot.outside_output and not was_outside:
            state.use_features({features.SAVED_PATHS})
            jobs.readmit_borrowers(state, now, job)
    # Tables count as logs, yet a large one may be all that a job is meant to produce.
    is_small = snapshot.bytes < max(job.result.bytes, MIB)
    is_worse = job.result_is_earlier and request.no_progress and is_small
    if request.result and not is_worse:
        job.result.CopyFrom(snapshot)
        job.result_is_earlier = False
    if before - {each.id for each in outputs.snapshots_of(job)}:
        state.changes.untidy_jobs.add(job.id)
    state.save(job)


def _commit_input(
    state: State, now: float, submission: Submission, request: CommitUploadRequest
) -> None:
    record, name = submission.record, request.scope.input
    upload = record.awaited[name]
    snapshot = _accept(now, upload, request, attempt=0)
    stored = state.inputs.setdefault(snapshot.id, InputRecord(snapshot=snapshot, user=record.user))
    state.unindex_input(stored)
    stored.hints[:] = list(dict.fromkeys([*upload.hints, *stored.hints]))[: 4 * MAX_HINTS]
    state.index_input(stored)
    if record.id not in stored.submission_ids:
        stored.submission_ids.append(record.id)
    state.touch(Table.INPUTS, snapshot.id)
    record.inputs[name].CopyFrom(snapshot)
    del record.awaited[name]
    state.touch(Table.SUBMISSIONS, record.id)
    if not record.awaited:
        state.awaiting_upload.remove(record.id)
        jobs.admit_all(state, now, submission)


def _accept(
    now: float, upload: UploadRecord, request: CommitUploadRequest, attempt: int
) -> Snapshot:
    _check_open(upload, request.upload_id)
    for parent in upload.parents:
        if parent.id == request.snapshot.id:
            return _copy(parent)
    snapshot = _copy(request.snapshot)
    if snapshot.id != upload.id or {len(snapshot.manifest_hash), len(snapshot.digest)} != {32}:
        raise InvalidArgumentError("the snapshot must be this upload's own, or one of its parents")
    snapshot.attempt, snapshot.damaged, snapshot.number, snapshot.unread = attempt, False, 0, False
    set_time(snapshot.created_at, now)
    return snapshot


def _copy(snapshot: Snapshot) -> Snapshot:
    return Snapshot.FromString(snapshot.SerializeToString())


def _check_open(upload: UploadRecord, upload_id: str) -> None:
    if not upload_id or upload.id != upload_id:
        raise StateError("this upload has been committed, or replaced by a later one")


def _awaiting(state: State, now: float, caller: Caller, scope: Scope) -> Submission:
    """The submission that awaits this input. Any call about it counts as progress."""
    job = state.job(scope.job_id)
    selection.check_owner(caller, [job])
    submission = state.submission(job)
    if scope.input not in submission.record.awaited:
        awaited = ", ".join(sorted(submission.record.awaited)) or "none"
        raise StateError(f"job {job.id} awaits no input {scope.input[:40]!r}; it awaits: {awaited}")
    if not submission.unfinished:
        raise FencedError(f"job {job.id} ended before its upload did: {job.message}")
    submission.upload_progress_at = now
    return submission


def _similar_inputs(state: State, user: str, hints: list[bytes]) -> list[Snapshot]:
    """For each hint, the user's input that was sent with it last."""
    found = {}
    for hint in hints:
        if alike := state.inputs_by_hint.get((user, hint)):
            newest = state.inputs[next(reversed(alike))].snapshot
            if not newest.damaged:
                found[newest.id] = newest
    return list(found.values())


def open_inputs(state: State, user: str) -> list[UploadRecord]:
    records = (state.submissions[i].record for i in sorted(state.awaiting_upload, reverse=True))
    return [u for record in records if record.user == user for u in record.awaited.values() if u.id]


def locate(
    state: State, now: float, caller: Caller, scope: Scope, snapshot_id: str
) -> outputs.Located | None:
    """The snapshot, if it is one that the caller may read through this scope."""
    if scope.HasField("fence") and scope.fence.generation == AHEAD:
        job = lookahead.check_next(state, caller.name, scope.fence.job_id)
        readable = [*outputs.inputs_of(state, job).values()]
    elif scope.HasField("fence"):
        job = attempts.check_fence(state, now, caller.name, scope.fence)
        readable = [*outputs.restores_of(state, job), *outputs.inputs_of(state, job).values()]
    elif scope.input:
        record = _awaiting(state, now, caller, scope).record
        area = outputs.user_area(state, record.user)
        readable = [(area, parent) for parent in record.awaited[scope.input].parents]
    else:
        job = state.job(scope.job_id)
        readable = [(outputs.job_area(job.area), each) for each in outputs.snapshots_of(job)]
        if snapshot_id == outputs.workdir_of(state, job)[1].id != "":
            readable = [locate_workdir(state, caller, job)]
    return next(((area, _copy(each)) for area, each in readable if each.id == snapshot_id), None)


def locate_output(state: State, now: float, job_id: int, checkpoint: int = 0) -> outputs.Located:
    job = state.job(job_id)
    if checkpoint:
        return outputs.job_area(job.area), _copy(
            find_checkpoint(job_id, job.checkpoints, checkpoint)
        )
    snapshot = outputs.output_of(job)
    if snapshot is None:
        raise NotFoundError(f"job {job_id} has nothing saved; {WHAT_IS_KEPT}")
    return outputs.job_area(job.area), _copy(snapshot)


def locate_workdir(state: State, caller: Caller, job: JobRecord) -> outputs.Located:
    """Unlike outputs, code is not for every user to read: it can hold keys."""
    area, snapshot = outputs.workdir_of(state, job)
    if snapshot.id and not (caller.admin or caller.name == job.user):
        raise PermissionDeniedError(
            f"job {job.id} belongs to {job.user}; only they or an admin can fetch its workdir"
        )
    return area, _copy(snapshot)
