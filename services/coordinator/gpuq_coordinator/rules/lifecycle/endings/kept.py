"""Decides whether a failed job's folder stays on its node, and for how long."""

from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.kept import Kept
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.members import worker_of
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Report

DEFAULT_SECONDS = 3600


def holder_of(job: JobRecord) -> str:
    """The worker that may keep the job's folder. Of several nodes, that is the one that failed first."""
    return worker_of(job.attempts[-1], job.attempts[-1].first_rank)


def begin(state: State, now: float, job: JobRecord, worker: Worker) -> None:
    """Call when the job has failed with the attempt that this worker has just reported."""
    spec = state.spec(job)
    is_asked_for = spec.HasField("keep_failed_seconds")
    seconds = spec.keep_failed_seconds if is_asked_for else DEFAULT_SECONDS
    if seconds and not worker.record.info.refuses_exec:
        job.kept_until = now + seconds
        job.keeps_node = is_asked_for
        _list(state, job, worker)


def end(state: State, job: JobRecord) -> None:
    """Call when the job is retried or removed."""
    if job.kept_until:
        job.kept_until = 0
        state.kept.discard(holder_of(job), job.id)


def on_return(state: State, now: float, worker: Worker, report: Report) -> None:
    """Lists the folders in a hello that may still stay. The jobs must be in memory."""
    for fence in (*report.kept, *(held.fence for held in report.attempts)):
        job = state.jobs.get(fence.job_id)
        if job is None or job.state != pb.JOB_STATE_FAILED or job.kept_until <= now:
            continue
        if (holder_of(job), len(job.attempts)) == (worker.name, fence.generation):
            _list(state, job, worker)


def forget_deleted(state: State, worker: Worker, present: set[tuple[int, int]]) -> None:
    """The worker deletes a folder by itself when its time is over, or the disk is needed."""
    for job_id, kept in list(state.kept.of(worker.name).items()):
        if (job_id, kept.generation) not in present:
            state.kept.discard(worker.name, job_id)
            state.changes.observed.add(job_id)


def until(state: State, now: float, job: JobRecord) -> float:
    """Until when the job's folder can be entered, or 0 if it cannot."""
    if job.kept_until <= now:
        return 0
    worker = state.workers.get(holder_of(job))
    is_there = worker is not None and not worker.lost and job.id in state.kept.of(worker.name)
    return job.kept_until if is_there else 0


def keeps_node(state: State, now: float, node: str) -> bool:
    """Whether a user has asked for a folder on this node to stay."""
    workers = (worker for worker in state.workers.nodes.get(node, ()) if not worker.lost)
    folders = (kept for worker in workers for kept in state.kept.of(worker.name).values())
    return any(kept.keeps_node and kept.until > now for kept in folders)


def _list(state: State, job: JobRecord, worker: Worker) -> None:
    state.kept.add(worker.name, job.id, Kept(len(job.attempts), job.kept_until, job.keeps_node))
