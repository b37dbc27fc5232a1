"""What a node's owner decides about the jobs that are offered to it."""

from gpuq_coordinator.rules.events import commands
from gpuq_coordinator.rules.lifecycle import attempts
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Member
from gpuq_coordinator.rules.views import access, describe
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.errors import PermissionDeniedError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

_REMEDY = "`gpuqctl reviews` lists the jobs that await your review"
_OUTCOMES_THAT_IMPLY_APPROVAL = (
    pb.OUTCOME_UNSPECIFIED,
    pb.OUTCOME_COMPLETED,
    pb.OUTCOME_FAILED,
    pb.OUTCOME_TIMED_OUT,
)


def on_review(
    state: State, now: float, caller: Caller, job_id: int, approve: bool, number: int = 0
) -> pb.Job:
    """Approves or rejects the attempt of this `number`, or the latest attempt if that is 0.

    With a number, repeating the same decision succeeds and changes nothing.
    """
    state.recall(Table.JOBS, [job_id])
    # Only an admin is told that a job does not exist. Anyone else gets the error below.
    job = state.job(job_id) if caller.admin else state.jobs.get(job_id, JobRecord())
    attempt = next(
        (a for a in reversed(job.attempts) if not number or a.number == number), pb.Attempt()
    )
    own = [each.worker for each in members_of(attempt) if access.owns(state, caller, each.worker)]
    if not own:
        raise PermissionDeniedError(
            f"job {job_id} awaits no review on a worker of this token; {_REMEDY}"
        )
    is_in_review = (
        attempt.number and not attempt.outcome and job.state == pb.JOB_STATE_PENDING_REVIEW
    )
    mine = access.to_decide(state, caller, job) if is_in_review else []
    if not mine:
        if not (number and _is_already_decided(state, attempt, own, approve)):
            raise StateError(f"{_why_not(job, attempt, number)}; {_REMEDY}")
    elif approve:
        _approve(state, now, job, mine)
    else:
        why = f"rejected by {caller.name}"
        attempts.close(state, now, job, Ending(outcome=pb.OUTCOME_REJECTED, message=why), mine[0])
    return commands.after_change(state, now, [job])[0]


def _approve(state: State, now: float, job: JobRecord, members: list[Member]) -> None:
    """The job starts once the owner of each of its nodes has approved it."""
    is_last = len(members) == len(access.undecided(state, job))
    for member in members:
        job.members[member.rank].is_approved = True
    state.save(job)
    if is_last:
        job.state = pb.JOB_STATE_RUNNING
        job.saved_at = now
        state.runs.approve(job)
        attempts.redispatch(state, job)


def _is_already_decided(state: State, attempt: pb.Attempt, own: list[str], approve: bool) -> bool:
    """Whether the attempt has already been decided in this way. `own` are the caller's workers in it."""
    if not approve:
        return attempt.outcome == pb.OUTCOME_REJECTED
    reviewed = any(state.workers[name].shape.reviewed for name in own if name in state.workers)
    return reviewed and attempt.outcome in _OUTCOMES_THAT_IMPLY_APPROVAL


def _why_not(job: JobRecord, attempt: pb.Attempt, number: int) -> str:
    if job.state == pb.JOB_STATE_PENDING_REVIEW and not attempt.outcome and attempt.number:
        return f"job {job.id} awaits only the owners of its other nodes"
    if not number:
        return f"job {job.id} is {describe.state_name(job)}, not PENDING_REVIEW"
    if not attempt.number:
        return f"job {job.id} has no attempt {number}"
    fate = attempt.message or ("it has ended" if attempt.outcome else "it has started")
    return f"attempt {number} of job {job.id} awaits no review ({fate})"
