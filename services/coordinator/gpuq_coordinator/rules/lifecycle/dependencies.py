"""Which jobs a job waits for, through --after, --after-any, --chain, --each and its inputs."""

from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.model.records import FINAL
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_sdk.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_FAILED, REASON_STOPPED_EARLY, JobSpec
from gpuq_sdk.v1.records_pb2 import JobRecord


def submissions_naming(state: State, job_id: int) -> list[Submission]:
    """Returns the submissions that name this job and still have unfinished jobs."""
    return [state.submissions[i] for i in sorted(state.jobs.dependants.get(job_id, ()))]


def is_waiting(state: State, job: JobRecord) -> bool:
    if job.previous and not _has_ended(state, job.previous):
        return True
    return bool(state.submission(job).pending)


def failed_dependency(state: State, job: JobRecord) -> int:
    """A job that this one needs and that has failed or been cancelled, or 0."""
    if job.previous and _has_failed(state, job.previous):
        return job.previous
    return state.submission(job).broken_by


def recompute(state: State, submission: Submission) -> None:
    """Works out afresh which jobs the submission waits for."""
    spec = submission.record.spec
    required = specs.must_succeed(spec)
    submission.pending = {i for i in (*required, *spec.after_any) if not _has_ended(state, i)}
    broken_by = next((i for i in required if breaks(state, spec, i)), 0)
    submission.broken_by = broken_by or _stopped_to_the_last(state, submission)


def note_end(state: State, job: JobRecord) -> list[JobRecord]:
    """Returns the jobs that may now start, or can no longer, because this one has ended."""
    affected = set(state.jobs.successors.get(job.id, ()))
    for submission in submissions_naming(state, job.id):
        if job.id not in submission.pending:
            continue
        submission.pending.remove(job.id)
        spec = submission.record.spec
        if breaks(state, spec, job.id) and job.id in specs.must_succeed(spec):
            submission.broken_by = job.id
        submission.broken_by = submission.broken_by or _stopped_to_the_last(state, submission)
        if submission.broken_by or not submission.pending:
            affected |= submission.unfinished
    return [state.jobs[job_id] for job_id in sorted(affected)]


def _has_ended(state: State, job_id: int) -> bool:
    # A named job leaves memory only when it is removed, and only an ended job can be removed.
    return job_id not in state.jobs or state.jobs[job_id].state in FINAL


def _has_failed(state: State, job_id: int) -> bool:
    job = state.jobs.get(job_id)
    return job is not None and job.state in (JOB_STATE_FAILED, JOB_STATE_CANCELLED)


def breaks(state: State, spec: JobSpec, job_id: int) -> bool:
    """What comes after a whole sweep does not fail for its stopped runs, unless it reads their files."""
    if not _has_failed(state, job_id):
        return False
    is_read = any(each.job_id == job_id for each in spec.inputs)
    return is_read or state.jobs[job_id].reason != REASON_STOPPED_EARLY


def _stopped_to_the_last(state: State, submission: Submission) -> int:
    """One of the jobs of --after, if all of them have ended and none has completed. Otherwise 0."""
    after = submission.record.spec.after
    if after and not submission.pending and all(_has_failed(state, i) for i in after):
        return after[0]
    return 0
