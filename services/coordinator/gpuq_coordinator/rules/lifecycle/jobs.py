"""A job outside its attempts: it enters the queue, and in the end it finishes."""

from collections import deque

from gpuq_coordinator.rules.lifecycle import accounting, dependencies, queue
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.job_table import Submission
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord

RECENTLY_FINISHED = 20
MAX_NOTES = 10
MAX_REMEMBERED_DEPENDANTS = 100_000


def track(state: State, now: float, job: JobRecord) -> None:
    """Registers a job that is new, retried or just loaded. The jobs it names must be in memory."""
    submission = state.submission(job)
    if not submission.unfinished:
        dependencies.recompute(state, submission)
        submission.upload_progress_at = now
    state.jobs.mark_unfinished(job, submission)


def enqueue(state: State, now: float, job: JobRecord) -> None:
    """Puts a tracked job in the queue. Jobs are ordered by id, so a requeued job keeps its place."""
    if cause_id := dependencies.failed_dependency(state, job):
        _fail_because_of(state, now, job, cause_id)
        _tell_dependants(state, now, job)
        return
    state.queue.add(job, now)
    queue.update_readiness(state, now, job)


def finish(
    state: State,
    now: float,
    job: JobRecord,
    final: pb.JobState.ValueType,
    reason: pb.Reason.ValueType = pb.REASON_UNSPECIFIED,
    message: str = "",
) -> None:
    """Ends a job that has no open attempt, and starts or fails the jobs that wait for it."""
    _end(state, now, job, final, reason, message)
    if state.jobs.is_needed(job.id):
        _tell_dependants(state, now, job)


def make_dependants_wait(state: State, now: float, retried: list[JobRecord]) -> None:
    """The jobs that name a retried job must wait for it again."""
    naming = (each for job in retried for each in dependencies.submissions_naming(state, job.id))
    for submission in dict.fromkeys(naming):
        dependencies.recompute(state, submission)
        queue.update_submission(state, now, submission)


def add_note(job: JobRecord, note: str) -> None:
    if note not in job.notes:
        job.notes.append(note)
        del job.notes[:-MAX_NOTES]


def _end(
    state: State,
    now: float,
    job: JobRecord,
    final: pb.JobState.ValueType,
    reason: pb.Reason.ValueType,
    message: str,
) -> None:
    queue.dequeue(state, job)
    job.state, job.reason, job.message, job.finished_at = final, reason, message, now
    job.reopenable = False
    accounting.end_wait(now, job)
    state.measure(Measure.JOB_ENDED, label=pb.JobState.Name(final).removeprefix("JOB_STATE_"))
    snapshots.drop_uploads(state, job)
    state.save(job)
    submission = state.submission(job)
    state.jobs.mark_finished(job, submission)
    if submission.record.awaited and not submission.unfinished:
        _abandon_uploads(state, submission)
    recent = state.cluster.recently_finished
    recent.append(job.id)
    del recent[:-RECENTLY_FINISHED]
    state.touch(Table.CLUSTER)


def _abandon_uploads(state: State, submission: Submission) -> None:
    """Clears the open uploads, but keeps the inputs' names to show that they never arrived."""
    record = submission.record
    for upload in record.awaited.values():
        upload.Clear()
    state.touch(Table.SUBMISSIONS, record.id)
    state.changes.users_to_collect.add(record.user)


def _fail_because_of(state: State, now: float, job: JobRecord, cause_id: int) -> None:
    cause = state.jobs[cause_id]
    if len(cause.dependants_failed) < MAX_REMEMBERED_DEPENDANTS:
        cause.dependants_failed.append(job.id)
        state.save(cause)
    how = "was cancelled" if cause.state == pb.JOB_STATE_CANCELLED else "failed"
    if state.submission(job).record.awaited:
        remedy = "retry that, and submit this again"
    else:
        remedy = f"`gpuqctl retry {cause_id}` queues both"
    message = f"depends on job {cause_id}, which {how}; {remedy}"
    _end(state, now, job, pb.JOB_STATE_FAILED, pb.REASON_DEPENDENCY_FAILED, message)


def _tell_dependants(state: State, now: float, first: JobRecord) -> None:
    # This is a loop and not a recursion, because a chain may be thousands of jobs long.
    ended = deque([first])
    while ended:
        for dependant in dependencies.note_end(state, ended.popleft()):
            if dependant.state != pb.JOB_STATE_QUEUED:
                continue
            if cause_id := dependencies.failed_dependency(state, dependant):
                _fail_because_of(state, now, dependant, cause_id)
                ended.append(dependant)
            else:
                queue.update_readiness(state, now, dependant)
