"""What a node's owner decides about the jobs that are offered to it."""

from gpuq_coordinator.rules import attempts, views
from gpuq_coordinator.rules.state import Caller, State
from gpuq_sdk.errors import GpuqError, PermissionDeniedError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

_RAN = (pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED, pb.OUTCOME_TIMED_OUT)


def waiting(state: State, now: float, caller: Caller) -> list[pb.Job]:
    mine = (i for i in sorted(state.in_review) if _owns(state, caller, state.jobs[i].attempts[-1]))
    return [views.describe(state, now, job_id, with_spec=True) for job_id in mine]


def decide(
    state: State, now: float, caller: Caller, job_id: int, approve: bool, number: int = 0
) -> pb.Job:
    """With an attempt's `number`, a decision that has been made already is no error."""
    job = state.job(job_id)
    attempt = next((a for a in reversed(job.attempts) if number in (0, a.number)), None)
    if attempt is None or not _owns(state, caller, attempt):
        raise _refusal(caller, job, number)
    if attempt.outcome or job.state != pb.JOB_STATE_PENDING_REVIEW:
        approved = not attempt.outcome or attempt.outcome in _RAN
        if not (number and (approved if approve else attempt.outcome == pb.OUTCOME_REJECTED)):
            raise _refusal(caller, job, number)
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


def _refusal(caller: Caller, job: JobRecord, number: int) -> GpuqError:
    what = f"attempt {number} of job {job.id}" if number else f"job {job.id}"
    remedy = "`gpuqctl reviews` lists those that do"
    if not caller.admin:
        return PermissionDeniedError(f"{what} awaits no review on a worker of this token; {remedy}")
    if number:
        return StateError(f"{what} awaits no review; {remedy}")
    return StateError(f"{what} is {views.state_name(job)}, not PENDING_REVIEW")
