"""The parts that the members of an attempt store, and when those are ready to be merged."""

from typing import NamedTuple

from gpuq_coordinator.rules.lifecycle import checkpoints
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.members import is_group
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord, MemberRecord, PartRecord
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS, CommitUploadRequest, Verdict
from gpuq_sdk.v1.worker_service_pb2 import STOP_PEER_FAILED


class Due(NamedTuple):
    """The parts of one checkpoint or result, by rank. A member that has saved nothing has an empty one."""

    parts: list[PartRecord]
    is_result: bool
    is_resumable: bool
    is_completed: bool = False

    @property
    def verdict(self) -> Verdict.ValueType:
        return max((part.verdict for part in self.parts if part.snapshot.id), default=VERDICT_LOGS)


def record(
    state: State, job: JobRecord, snapshot: pb.Snapshot, request: CommitUploadRequest
) -> None:
    member = job.members[request.scope.fence.rank]
    last = member.checkpoint
    unmerged = last.verdict if last.snapshot.id and not last.is_merged else VERDICT_LOGS
    part = PartRecord(
        snapshot=snapshot,
        round=0 if request.result else request.round,
        last_round=request.round,
        is_resumable=request.checkpoint,
        is_completed=request.completed,
        verdict=max(request.verdict, unmerged),
        start=request.start,
    )
    place = member.result if request.result else member.checkpoint
    if place.snapshot.id:
        state.changes.jobs_to_collect.add(job.id)
    place.CopyFrom(part)
    member.ClearField("upload")
    state.save(job)


def due(job: JobRecord) -> Due | None:
    """A checkpoint is due when all parts of a round are stored, and the result when all have ended.

    A lone member waits for nobody, and its own word says what its part is.
    """
    if not is_group(job.attempts[-1]):
        (member,) = job.members
        is_result = bool(member.result.snapshot.id)
        part = member.result if is_result else member.checkpoint
        return (
            Due([part], is_result, part.is_resumable, part.is_completed)
            if part.snapshot.id
            else None
        )
    running = [each.checkpoint for each in job.members if not has_completed(each)]
    rounds = {part.round for part in running}
    if len(rounds) == 1 and rounds != {0} and not running[0].is_merged:
        parts = [_part_of(member, running[0].round) for member in job.members]
        took_part = (each for each in job.members if each.result.last_round >= running[0].round)
        are_stored = all(each.checkpoint.round in rounds for each in took_part)
        if are_stored and _belong_to_one_save(job, parts):
            return Due(parts, is_result=False, is_resumable=True)
    results = [member.result for member in job.members]
    has_ended = all(member.HasField("ending") for member in job.members)
    if has_ended and any(part.snapshot.id and not part.is_merged for part in results):
        is_resumable = is_result_resumable(job)
        return Due(results, is_result=True, is_resumable=is_resumable, is_completed=not running)
    return None


def has_completed(member: MemberRecord) -> bool:
    """Such a member takes part in no later round. What it ended with is its part of those."""
    return member.ending.outcome == pb.OUTCOME_COMPLETED


def _part_of(member: MemberRecord, number: int) -> PartRecord:
    """A member that took part in a round may have saved again before it completed."""
    has_left = has_completed(member) and member.result.last_round < number
    return member.result if has_left else member.checkpoint


def _belong_to_one_save(job: JobRecord, parts: list[PartRecord]) -> bool:
    """If a rank has saved and completed, each rank that saves must have saved since, too."""
    savers = saving_ranks(parts)
    if not any(parts[rank].round == 0 for rank in savers):
        return True
    return set(savers).issuperset(job.saving_ranks)


def saving_ranks(parts: list[PartRecord]) -> list[int]:
    """The ranks that have saved something since the last checkpoint."""
    has_saved = (p.snapshot.files and p.verdict in checkpoints.NEW_SAVE for p in parts)
    return [rank for rank, saved in enumerate(has_saved) if saved]


def is_result_resumable(job: JobRecord) -> bool:
    """Whether the files that the members ended with belong to one save.

    No round has confirmed them. So they count only if the job completed, or if it was asked to stop
    and every rank that has ever saved has saved again. Before the first checkpoint nobody knows which
    ranks save, so each must have saved or have exited with 0.
    """
    results = [member.result for member in job.members]
    if not all(part.is_resumable for part in results if part.snapshot.id):
        return False
    endings = [member.ending for member in job.members]
    if all(ending.outcome == pb.OUTCOME_COMPLETED for ending in endings):
        return True
    has_failed = job.stop == STOP_PEER_FAILED or any(
        e.outcome == pb.OUTCOME_FAILED for e in endings
    )
    savers = saving_ranks(results)
    cut_short = (rank for rank, e in enumerate(endings) if e.signal or e.exit_code)
    return bool(savers) and not has_failed and set(savers).issuperset(job.saving_ranks or cut_short)
