"""Makes one checkpoint or result of the parts that a job's nodes have stored.

The merged manifest is an upload like any other. It is opened with the parts as its parents, and is
committed only if its attempt is still the open one.
"""

from dataclasses import dataclass

from gpuq_coordinator.rules.events import uploads
from gpuq_coordinator.rules.lifecycle import jobs, members, parts
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.snapshot.union import Clash
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord, PartRecord, UploadRecord
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS, VERDICT_SAVED, CommitUploadRequest
from gpuq_sdk.v1.worker_service_pb2 import Ending

_ALL_ARE_KEPT = "gpuq keeps every version, and gives each rank its own back"


@dataclass(frozen=True)
class Merge:
    """A merge that has begun."""

    job_id: int
    upload_id: str
    area: str
    parts: list[PartRecord]
    is_result: bool


def is_due(state: State, job_id: int) -> bool:
    return job_id in state.runs and parts.due(state.jobs[job_id]) is not None


def on_begin(state: State, now: float, job_id: int, upload_id: str) -> Merge | None:
    if job_id not in state.runs or (due := parts.due(job := state.jobs[job_id])) is None:
        return None
    copies = [PartRecord.FromString(part.SerializeToString()) for part in due.parts]
    parents = [part.snapshot for part in copies if part.snapshot.id]
    job.upload.CopyFrom(UploadRecord(id=upload_id, parents=parents))
    state.save(job)
    return Merge(job_id, upload_id, snapshots.job_area(job.area), copies, due.is_result)


def on_merged(
    state: State, now: float, merge: Merge, union: pb.Snapshot, clashes: list[Clash]
) -> None:
    if (job := _finish(state, merge)) is None:
        return
    union.attempt = len(job.attempts)
    union.uploaded_bytes = sum(part.snapshot.uploaded_bytes for part in merge.parts)
    set_time(union.created_at, now)
    stored, savers = (
        [part for part in merge.parts if part.snapshot.id],
        parts.saving_ranks(merge.parts),
    )
    if times := [p.snapshot.run_seconds for p in stored if p.snapshot.HasField("run_seconds")]:
        union.run_seconds = max(times)
    is_new = union.files and not any(each.digest == union.digest for each in job.checkpoints[:1])
    kind = CommitUploadRequest(
        result=merge.is_result,
        checkpoint=bool(is_new) and (not merge.is_result or parts.is_result_resumable(job)),
        verdict=max((part.verdict for part in stored), default=VERDICT_LOGS),
        completed=all(map(parts.has_completed, job.members)),
        start=merge.parts[0].start,
    )
    if kind.checkpoint and savers:
        job.saving_ranks[:] = sorted({*job.saving_ranks, *savers})
    uploads.commit_output(state, now, job, union, kind)
    if clashes:
        first, more = clashes[0], len({clash.path for clash in clashes}) > 1
        name, aside = (each.decode(errors="replace")[:200] for each in (first.path, first.moved_to))
        note = (
            f"ranks {first.first_rank} and {first.other_rank} both wrote {name}"
            f"{' and other files' if more else ''}, so that of rank {first.other_rank} is fetched as "
            f"{aside.removeprefix('output/')}; {_ALL_ARE_KEPT}"
        )
        if not any(each.endswith(_ALL_ARE_KEPT) for each in job.notes):
            jobs.add_note(job, note)
    members.conclude(state, now, job)


def on_merge_failed(state: State, now: float, merge: Merge, why: str) -> None:
    if (job := _finish(state, merge)) is None:
        return
    if merge.is_result:
        rank, kept = next((i, p.snapshot) for i, p in enumerate(merge.parts) if p.snapshot.id)
        uploads.commit_output(
            state,
            now,
            job,
            kept,
            CommitUploadRequest(result=True, verdict=VERDICT_SAVED, completed=True),
        )
        message = f"its nodes' outputs could not be merged, so only rank {rank}'s is kept: {why}"
        failure = Ending(outcome=pb.OUTCOME_FAILED, reason=pb.REASON_OUTPUT_FAILED, message=message)
        state.runs[job.id].members[0].ending = failure
    else:
        jobs.add_note(job, f"the parts of a checkpoint could not be merged: {why}")
    members.conclude(state, now, job)


def _finish(state: State, merge: Merge) -> JobRecord | None:
    """Closes the merge's upload. Returns None if its attempt has been closed meanwhile."""
    if (
        merge.job_id not in state.runs
        or (job := state.jobs[merge.job_id]).upload.id != merge.upload_id
    ):
        return None
    for member, merged in zip(job.members, merge.parts, strict=True):
        if merge.is_result or merged.round:
            part = member.result if merge.is_result else member.checkpoint
            part.is_merged = part.round == merged.round
        else:  # A completed rank's result is in every later checkpoint, but is new only in this one.
            member.result.verdict = VERDICT_LOGS
    job.ClearField("upload")
    state.changes.jobs_to_collect.add(job.id)
    state.save(job)
    return job
