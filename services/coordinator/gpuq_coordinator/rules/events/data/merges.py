"""Makes one checkpoint or result of the parts that an attempt's members have stored.

One part is its own union, and is recorded at once. The union of several is an upload like any other.
It is opened with the parts as its parents, and is committed only if its attempt is still the open one.
"""

from copy import deepcopy
from dataclasses import dataclass

from gpuq_coordinator.rules.lifecycle import accounting, attempts, checkpoints, jobs, members, parts
from gpuq_coordinator.rules.lifecycle.endings import rehearsals
from gpuq_coordinator.rules.lifecycle.parts import Due
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.records import set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot.union import Clash
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord, UploadRecord
from gpuq_sdk.v1.snapshot_service_pb2 import (
    VERDICT_LOGS,
    VERDICT_RESULTS,
    VERDICT_SAVED,
    CommitUploadRequest,
    Verdict,
)
from gpuq_sdk.v1.worker_service_pb2 import STOP_REHEARSAL, Ending


@dataclass(frozen=True)
class Merge:
    """A merge of several parts that has begun."""

    job_id: int
    upload_id: str
    area: str
    due: Due


def add_part(
    state: State, now: float, job: JobRecord, snapshot: pb.Snapshot, request: CommitUploadRequest
) -> None:
    parts.record(state, job, snapshot, request)
    if (due := parts.due(job)) is not None and len(due.parts) == 1:
        _record(state, now, job, due, snapshot)
        # Kept as a part too, the snapshot would stay in the store after the job has dropped it.
        job.members[0].ClearField("result" if due.is_result else "checkpoint")


def is_due(state: State, job_id: int) -> bool:
    return job_id in state.runs and parts.due(state.jobs[job_id]) is not None


def on_begin(state: State, now: float, job_id: int, upload_id: str) -> Merge | None:
    if job_id not in state.runs or (due := parts.due(job := state.jobs[job_id])) is None:
        return None
    copies = [deepcopy(part) for part in due.parts]
    parents = [part.snapshot for part in copies if part.snapshot.id]
    job.upload.CopyFrom(UploadRecord(id=upload_id, parents=parents))
    state.save(job)
    return Merge(job_id, upload_id, snapshots.job_area(job.area), due._replace(parts=copies))


def on_merged(
    state: State, now: float, merge: Merge, union: pb.Snapshot, clashes: list[Clash]
) -> None:
    if (job := _finish(state, merge)) is None:
        return
    due = merge.due
    stored = [part.snapshot for part in due.parts if part.snapshot.id]
    union.attempt = len(job.attempts)
    union.uploaded_bytes = sum(each.uploaded_bytes for each in stored)
    union.holds_save = due.parts[0].snapshot.holds_save
    set_time(union.created_at, now)
    if times := [each.run_seconds for each in stored if each.HasField("run_seconds")]:
        union.run_seconds = max(times)
    if not union.files or any(each.digest == union.digest for each in job.checkpoints[:1]):
        due = due._replace(is_resumable=False)
    if due.is_resumable:
        job.saving_ranks[:] = sorted({*job.saving_ranks, *parts.saving_ranks(due.parts)})
    _record(state, now, job, due, union)
    if clashes and not job.has_noted_clash:
        job.has_noted_clash = True
        jobs.add_note(state, job, _describe(clashes))
    members.conclude(state, now, job)


def on_merge_failed(state: State, now: float, merge: Merge, why: str) -> None:
    if (job := _finish(state, merge)) is None:
        return
    if merge.due.is_result:
        rank, kept = next((i, p.snapshot) for i, p in enumerate(merge.due.parts) if p.snapshot.id)
        _record(state, now, job, merge.due._replace(is_resumable=False, is_completed=True), kept)
        message = f"its nodes' outputs could not be merged, so only rank {rank}'s is kept: {why}"
        failure = Ending(outcome=pb.OUTCOME_FAILED, reason=pb.REASON_OUTPUT_FAILED, message=message)
        state.runs[job.id].members[0].ending = failure
    else:
        jobs.add_note(state, job, f"the parts of a checkpoint could not be merged: {why}")
    members.conclude(state, now, job)


def _finish(state: State, merge: Merge) -> JobRecord | None:
    """Closes the merge's upload. Returns None if its attempt has been closed meanwhile."""
    if merge.job_id not in state.runs or state.jobs[merge.job_id].upload.id != merge.upload_id:
        return None
    job = state.jobs[merge.job_id]
    for member, merged in zip(job.members, merge.due.parts, strict=True):
        if merge.due.is_result or merged.round:
            part = member.result if merge.due.is_result else member.checkpoint
            part.is_merged = part.round == merged.round
        else:  # A completed rank's result is in every later checkpoint, but is new only in this one.
            member.result.verdict = VERDICT_LOGS
    job.ClearField("upload")
    state.changes.jobs_to_collect.add(job.id)
    state.save(job)
    return job


def _record(state: State, now: float, job: JobRecord, due: Due, union: pb.Snapshot) -> None:
    """Makes the union of the parts the job's checkpoint, its result, or both."""
    run = state.runs[job.id]
    before = {each.id for each in snapshots.snapshots_of(job)}
    checkpoints.note_start(state, job, due.parts[0].start)
    if union.id not in before:
        state.measure(Measure.UPLOADED_BYTES, union.uploaded_bytes)
        job.stored_bytes += union.uploaded_bytes
    outdoes_earlier = job.result_is_earlier and _outdoes(union, due.verdict, job.result)
    if due.is_resumable and union.id not in before:
        state.measure(Measure.CHECKPOINT)
        checkpoints.add(state, job, union, due.verdict, due.parts[0].start)
        if due.verdict in checkpoints.PROGRESS:
            job.saved_at = now
            job.losses = 0
        # Beside a save, samples and scores are written again after every loss.
        if due.verdict == VERDICT_SAVED or (due.verdict == VERDICT_RESULTS and not job.save_bytes):
            job.lost_rentals = 0
            for member in run.members:
                state.supplier.note_work(member.lead.node, is_lost=False)
        if due.verdict in checkpoints.NEW_SAVE:
            job.saved_at = now
            job.save_bytes = union.uploaded_bytes
            job.failed_resumes = 0
            run.has_saved = True
            accounting.note_save(run, job, union)
            if outdoes_earlier:
                snapshots.drop_result(state, job)
        if state.supplier.checkpoint_seconds(job):
            attempts.redispatch(state, job)
        if not due.is_result and rehearsals.begins_with(state, job, union):
            attempts.request_stop(state, now, job, STOP_REHEARSAL, rehearsals.KILLED)
        elif not due.is_result and rehearsals.observe(state, now, job):
            attempts.request_stop(state, now, job, STOP_REHEARSAL, rehearsals.STOPPED)
    if due.is_result and (due.is_completed or outdoes_earlier or not job.result_is_earlier):
        job.result.CopyFrom(union)
        job.result_is_earlier = False
    elif due.is_result and due.verdict != VERDICT_LOGS:
        checkpoints.keep_as_spare(state, job, union)
    if job.bulk or before - {each.id for each in snapshots.snapshots_of(job)}:
        state.changes.jobs_to_collect.add(job.id)


def _outdoes(snapshot: pb.Snapshot, verdict: Verdict.ValueType, earlier: pb.Snapshot) -> bool:
    """Whether an earlier attempt's result may go. A much larger one may hold the only model."""
    if verdict == VERDICT_LOGS:
        return snapshot.bytes >= max(earlier.bytes, MIB)
    return 2 * snapshot.bytes >= earlier.bytes


def _describe(clashes: list[Clash]) -> str:
    first = clashes[0]
    name, aside = (each.decode(errors="replace")[:200] for each in (first.path, first.moved_to))
    more = " and other files" if len({clash.path for clash in clashes}) > 1 else ""
    return (
        f"ranks {first.first_rank} and {first.other_rank} both wrote {name}{more}, so that of rank "
        f"{first.other_rank} is fetched as {aside.removeprefix('output/')}; gpuq keeps every "
        "version, and gives each rank its own back"
    )
