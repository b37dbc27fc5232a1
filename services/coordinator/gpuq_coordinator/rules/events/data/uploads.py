"""Uploads of snapshots: who may begin one, add to it and commit it.

An upload reuses only chunks of the parents that it named when it began, and the collector spares
those until the upload is closed. So a delete never races with a reuse.
"""

from copy import deepcopy
from dataclasses import dataclass

from gpuq_coordinator.rules.events.data import merges
from gpuq_coordinator.rules.lifecycle import fencing, jobs
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.records import Caller, Table, set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_coordinator.rules.views import selection
from gpuq_sdk.errors import FencedError, InvalidArgumentError, StateError
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.records_pb2 import InputRecord, JobRecord, UploadRecord
from gpuq_sdk.v1.snapshot_service_pb2 import BeginUploadRequest, CommitUploadRequest, Scope

MAX_HINTS = 4
MAX_DONORS = 8


@dataclass(frozen=True)
class Opened:
    """An upload that has begun, and the area of the store that it writes to."""

    area: str
    upload: UploadRecord


def on_begin_upload(
    state: State, now: float, caller: Caller, request: BeginUploadRequest, entropy: str
) -> Opened:
    """`entropy` is 48 hex digits. The first 16 become the upload's id, and start with the cluster's
    mark. The rest name the user's area, if this is the user's first upload.
    """
    upload = UploadRecord(id=entropy[:16])
    if request.scope.HasField("fence"):
        job = fencing.check_fence(state, now, caller.name, request.scope.fence)
        stored = (*snapshots.resume_points(job), *snapshots.parts_of(job))
        upload.parents.extend([s for s in stored if s.id == request.parent_id][:1])
        bulk = job.bulk.get(request.scope.fence.rank)
        if bulk is not None and bulk.snapshot.id not in ("", request.parent_id):
            upload.parents.append(bulk.snapshot)
        if (earlier := _upload_of(job, request.scope)).id:
            state.changes.jobs_to_collect.add(job.id)
        earlier.CopyFrom(upload)
        state.save(job)
        return Opened(snapshots.job_area(job.area), upload)

    if len(request.hints) > MAX_HINTS or any(len(hint) > 32 for hint in request.hints):
        raise InvalidArgumentError(f"give at most {MAX_HINTS} hints of at most 32 bytes")
    submission = note_progress(state, now, caller, request.scope)
    user = submission.record.user
    if user not in state.cluster.user_areas:
        state.cluster.user_areas[user] = entropy[16:]
        state.touch(Table.CLUSTER)
    upload.hints.extend(request.hints)
    upload.parents.extend(_similar_inputs(state, user, list(request.hints)))
    for other in snapshots.open_inputs(state, user):
        if not set(other.hints).isdisjoint(request.hints):
            upload.donors.extend(i for i in (other.id, *other.donors) if i not in upload.donors)
    del upload.donors[MAX_DONORS:]
    submission.record.awaited[request.scope.input].CopyFrom(upload)
    state.touch(Table.SUBMISSIONS, submission.record.id)
    return Opened(snapshots.user_area(state, user), upload)


def on_upload_progress(
    state: State, now: float, caller: Caller, scope: Scope, upload_id: str
) -> str:
    """Checks that the upload is still open, and returns its area."""
    if scope.HasField("fence"):
        job = fencing.check_fence(state, now, caller.name, scope.fence)
        _check_open(_upload_of(job, scope), upload_id)
        return snapshots.job_area(job.area)
    record = note_progress(state, now, caller, scope).record
    _check_open(record.awaited[scope.input], upload_id)
    return snapshots.user_area(state, record.user)


def on_commit_upload(
    state: State, now: float, caller: Caller, request: CommitUploadRequest
) -> None:
    """Committing the same snapshot again is no error, since the first answer may have been lost."""
    if request.scope.HasField("fence"):
        job = fencing.check_fence(state, now, caller.name, request.scope.fence)
        stored = (*snapshots.snapshots_of(job), *snapshots.parts_of(job))
        upload = _upload_of(job, request.scope)
        if upload.id != request.upload_id and any(s.id == request.snapshot.id for s in stored):
            return
        snapshot = _accept(now, upload, request, attempt=len(job.attempts))
        if snapshot.id == upload.id:
            state.supplier.note_upload(now, job, request.scope.fence.rank, snapshot.uploaded_bytes)
        if request.scope.bulk:
            bulk = job.bulk[request.scope.fence.rank]
            bulk.snapshot.CopyFrom(snapshot)
            bulk.ClearField("upload")
            state.measure(Measure.UPLOADED_BYTES, snapshot.uploaded_bytes)
            state.changes.jobs_to_collect.add(job.id)
            state.save(job)
        else:
            merges.add_part(state, now, job, snapshot, request)
        return
    record = state.submission(state.job(request.scope.job_id)).record
    name = request.scope.input
    if name not in record.inputs or record.inputs[name].id != request.snapshot.id:
        _commit_input(state, now, note_progress(state, now, caller, request.scope), request)


def _upload_of(job: JobRecord, scope: Scope) -> UploadRecord:
    return (job.bulk[scope.fence.rank] if scope.bulk else job.members[scope.fence.rank]).upload


def _commit_input(
    state: State, now: float, submission: Submission, request: CommitUploadRequest
) -> None:
    record = submission.record
    name = request.scope.input
    upload = record.awaited[name]
    snapshot = _accept(now, upload, request, attempt=0)
    stored = state.inputs.get(snapshot.id) or InputRecord(snapshot=snapshot, user=record.user)
    state.inputs.put(stored, upload.hints)
    if record.id not in stored.submission_ids:
        stored.submission_ids.append(record.id)
    state.touch(Table.INPUTS, snapshot.id)
    record.inputs[name].CopyFrom(snapshot)
    del record.awaited[name]
    state.touch(Table.SUBMISSIONS, record.id)
    if not record.awaited:
        state.jobs.mark_uploaded(submission)
        jobs.update_submission(state, now, submission)


def _accept(
    now: float, upload: UploadRecord, request: CommitUploadRequest, attempt: int
) -> Snapshot:
    """The snapshot as it is to be recorded. An upload that changed nothing commits one of its parents."""
    _check_open(upload, request.upload_id)
    for parent in upload.parents:
        if parent.id == request.snapshot.id:
            return deepcopy(parent)
    snapshot = deepcopy(request.snapshot)
    if snapshot.id != upload.id or {len(snapshot.manifest_hash), len(snapshot.digest)} != {32}:
        raise InvalidArgumentError("the snapshot must be this upload's own, or one of its parents")
    snapshot.attempt = attempt
    snapshot.damaged = False
    snapshot.number = 0
    snapshot.unread = False
    set_time(snapshot.created_at, now)
    return snapshot


def _check_open(upload: UploadRecord, upload_id: str) -> None:
    if not upload_id or upload.id != upload_id:
        raise StateError("this upload has been committed, or replaced by a later one")


def note_progress(state: State, now: float, caller: Caller, scope: Scope) -> Submission:
    """Returns the submission that awaits this input. Any call about it puts off its time-out."""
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
        last = state.inputs.last_with(user, hint)
        if last is not None and not last.snapshot.damaged:
            found[last.snapshot.id] = last.snapshot
    return list(found.values())
