"""The generation check: only a job's open attempt may write, and only from its own worker."""

from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.records import OPEN, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.members import worker_of
from gpuq_sdk.errors import FencedError, UnavailableError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord


def can_reopen(job: JobRecord, generation: int) -> bool:
    """The attempt was given up only because its worker was silent, and no later one has begun."""
    return job.reopenable and generation == len(job.attempts)


def is_open(state: State, fence: wire.Fence, worker: str) -> bool:
    """The generation check: this attempt is its job's open one, and this worker runs that rank."""
    job = state.jobs.get(fence.job_id)
    return (
        job is not None
        and job.state in OPEN
        and len(job.attempts) == fence.generation
        and worker_of(job.attempts[-1], fence.rank) == worker
    )


def check_fence(state: State, now: float, token: str, fence: wire.Fence) -> JobRecord:
    """Returns the job if a worker of this token holds this open attempt. Otherwise it raises."""
    state.recall(Table.JOBS, [fence.job_id])
    job = state.jobs.get(fence.job_id)
    if job is not None and 0 < fence.generation <= len(job.attempts):
        worker = state.workers.get(worker_of(job.attempts[fence.generation - 1], fence.rank))
        if worker is not None and worker.record.token == token:
            if is_open(state, fence, worker.name) and job.state == pb.JOB_STATE_RUNNING:
                return job
            if can_reopen(job, fence.generation):
                raise UnavailableError("this worker was lost; it must connect again first")
            record_refusal(state, job, fence.generation)
    raise FencedError(
        f"attempt {fence.generation} of job {fence.job_id} is not open on a worker of this token"
    )


def record_refusal(state: State, job: JobRecord, generation: int) -> None:
    """Counts a write by a lost attempt, for the job's status."""
    attempt = job.attempts[generation - 1]
    if attempt.outcome == pb.OUTCOME_LOST:
        attempt.refused_writes += 1
        state.measure(Measure.REFUSAL)
        state.save(job)
