"""Decides whether a queued job is ready, or what it still waits for."""

from gpuq_coordinator.rules.lifecycle import dependencies
from gpuq_coordinator.rules.model import requirements
from gpuq_coordinator.rules.model.job_table import Submission
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord


def hold(state: State, now: float, job: JobRecord) -> pb.Reason.ValueType:
    """What keeps a queued job from being ready, or REASON_UNSPECIFIED if nothing does."""
    if state.submission(job).record.awaited:
        return pb.REASON_AWAITING_UPLOAD
    if state.submission(job).record.HasField("sealed"):
        return pb.REASON_KEY_MISSING
    if dependencies.is_waiting(state, job):
        return pb.REASON_DEPENDENCY
    if job.not_before > now:
        return pb.REASON_BACKOFF
    return pb.REASON_UNSPECIFIED


def update_readiness(state: State, now: float, job: JobRecord) -> None:
    if job.state != pb.JOB_STATE_QUEUED:
        return
    submission = state.submission(job)
    if hold(state, now, job):
        state.queue.set_unready(job, submission)
    elif state.queue.ready_needs(job, submission) is None:
        state.queue.set_ready(job, submission, requirements.needs_of(state, job))


def update_submission(state: State, now: float, submission: Submission) -> None:
    for job_id in submission.unfinished:
        update_readiness(state, now, state.jobs[job_id])


def update_needs_of(state: State, now: float, user: str) -> None:
    """Call when a user has become an admin or has ceased to be one, which decides where jobs may run."""
    for job in [state.jobs[job_id] for job_id in state.jobs.unfinished]:
        if job.user == user and job.state == pb.JOB_STATE_QUEUED:
            state.queue.set_unready(job, state.submission(job))
            update_readiness(state, now, job)


def dequeue(state: State, job: JobRecord) -> None:
    state.queue.remove(job, state.submission(job))
