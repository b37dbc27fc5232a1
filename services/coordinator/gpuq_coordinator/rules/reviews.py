"""What a node's owner decides about the jobs that are offered to it."""

from gpuq_coordinator.rules import attempts, views
from gpuq_coordinator.rules.state import Caller, State, Table
from gpuq_sdk.errors import PermissionDeniedError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

_REMEDY = "`gpuqctl reviews` lists the jobs that await yours"
_STARTED = (pb.OUTCOME_UNSPECIFIED, pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED, pb.OUTCOME_TIMED_OUT)


def waiting(state: State, now: float, caller: Caller) -> list[pb.Job]:
    mine = (i for i in sorted(state.in_review) if _owns(state, caller, state.jobs[i].attempts[-1]))
    return [views.describe(state, now, job_id, with_spec=True) for job_id in mine]


def decide(
    state: State, now: float, caller: Caller, job_id: int, approve: bool, number: int = 0
) -> pb.Job:
    """With an attempt's `number`, a decision that stands already is no error."""
    state.recall(Table.JOBS, [job_id])
    job = state.job(job_id) if caller.admin else state.jobs.get(job_id, JobRecord())
    attempt = next((a for a in reversed(job.attempts) if number in (0, a.number)), pb.Attempt())
    if not _owns(state, caller, attempt):
        raise PermissionDeniedError(
            f"job {job_id} awaits no review on a worker of this token; {_REMEDY}"
        )
    if not attempt.number or attempt.outcome or job.state != pb.JOB_STATE_PENDING_REVIEW:
        if not (number and _stands(state, attempt, approve)):
            raise StateError(f"{_why_not(job, attempt, number)}; {_REMEDY}")
    elif approve:
        job.state, job.saved_at = pb.JOB_STATE_RUNNING, now
        state.in_review.remove(job_id)
        state.save(job)
        attempts.redispatch(state, job)
    else:
        why = f"rejected by {caller.name}"
        attempts.close(state, now, job, Ending(outcome=pb.OUTCOME_REJECTED, message=why))
    return views.after_change(state, now, [job])[0]


def _owns(state: State, caller: Caller, attempt: pb.Attempt) -> bool:
    worker = state.workers.get(attempt.worker)
    return caller.admin or (worker is not None and worker.record.token == caller.name)


def _stands(state: State, attempt: pb.Attempt, approve: bool) -> bool:
    if not approve:
        return attempt.outcome == pb.OUTCOME_REJECTED
    worker = state.workers.get(attempt.worker)
    reviewed = worker is not None and worker.record.info.approval_timeout_seconds > 0
    return reviewed and attempt.outcome in _STARTED


def _why_not(job: JobRecord, attempt: pb.Attempt, number: int) -> str:
    if not number:
        return f"job {job.id} is {views.state_name(job)}, not PENDING_REVIEW"
    if not attempt.number:
        return f"job {job.id} has no attempt {number}"
    fate = attempt.message or ("it has ended" if attempt.outcome else "it has started")
    return f"attempt {number} of job {job.id} awaits no review ({fate})"
