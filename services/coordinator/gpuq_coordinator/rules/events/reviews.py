"""What a node's owner decides about the jobs that are offered to it."""

from gpuq_coordinator.rules.events import replies
from gpuq_coordinator.rules.lifecycle import attempts
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import access, describe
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
    if not access.owns_worker_of(state, caller, attempt):
        raise PermissionDeniedError(
            f"job {job_id} awaits no review on a worker of this token; {_REMEDY}"
        )
    if not attempt.number or attempt.outcome or job.state != pb.JOB_STATE_PENDING_REVIEW:
        if not (number and _is_already_decided(state, attempt, approve)):
            raise StateError(f"{_why_not(job, attempt, number)}; {_REMEDY}")
    elif approve:
        job.state, job.saved_at = pb.JOB_STATE_RUNNING, now
        state.runs.approve(job)
        state.save(job)
        attempts.redispatch(state, job)
    else:
        why = f"rejected by {caller.name}"
        attempts.close(state, now, job, Ending(outcome=pb.OUTCOME_REJECTED, message=why))
    return replies.after_change(state, now, [job])[0]


def _is_already_decided(state: State, attempt: pb.Attempt, approve: bool) -> bool:
    """Whether the attempt has already been decided in this way."""
    if not approve:
        return attempt.outcome == pb.OUTCOME_REJECTED
    worker = state.workers.get(attempt.worker)
    reviewed = worker is not None and worker.record.info.approval_timeout_seconds > 0
    return reviewed and attempt.outcome in _OUTCOMES_THAT_IMPLY_APPROVAL


def _why_not(job: JobRecord, attempt: pb.Attempt, number: int) -> str:
    if not number:
        return f"job {job.id} is {describe.state_name(job)}, not PENDING_REVIEW"
    if not attempt.number:
        return f"job {job.id} has no attempt {number}"
    fate = attempt.message or ("it has ended" if attempt.outcome else "it has started")
    return f"attempt {number} of job {job.id} awaits no review ({fate})"
