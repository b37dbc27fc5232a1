"""A job outside its attempts: it enters the queue, becomes ready, and in the end it finishes."""

from collections import deque
from collections.abc import Iterable

from gpuq_coordinator.rules.lifecycle import accounting, dependencies, exports, notices
from gpuq_coordinator.rules.model import requirements, snapshots
from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.jobs import Submission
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
    update_readiness(state, now, job)


def finish(
    state: State,
    now: float,
    job: JobRecord,
    final: pb.JobState.ValueType,
    reason: pb.Reason.ValueType = pb.REASON_UNSPECIFIED,
    message: str = "",
) -> None:
    """Ends a job that has no open attempt, and starts or fails the jobs that wait for it."""
    job.state = final
    job.reason = reason
    job.message = message
    _end(state, now, job)
    if state.jobs.is_needed(job.id):
        _tell_dependants(state, now, job)


def make_dependants_wait(state: State, now: float, retried: list[JobRecord]) -> None:
    """The jobs that name a retried job must wait for it again."""
    naming = (each for job in retried for each in dependencies.submissions_naming(state, job.id))
    for submission in dict.fromkeys(naming):
        dependencies.recompute(state, submission)
        update_submission(state, now, submission)


def add_note(state: State, job: JobRecord, note: str) -> None:
    if note not in job.notes:
        job.notes.append(note)
        del job.notes[:-MAX_NOTES]
        state.save(job)


def _end(state: State, now: float, job: JobRecord) -> None:
    dequeue(state, job)
    job.finished_at = now
    job.reopenable = False
    accounting.end_wait(now, job)
    state.measure(Measure.JOB_ENDED, label=pb.JobState.Name(job.state).removeprefix("JOB_STATE_"))
    snapshots.drop_uploads(state, job)
    exports.mark_if_due(state, job)
    state.save(job)
    submission = state.submission(job)
    state.jobs.mark_finished(job, submission)
    notices.ended(state, now, job, submission)
    if submission.record.awaited and not submission.unfinished:
        _abandon_uploads(state, submission)
    if submission.record.rehearser == job.id:
        _hand_on_rehearsal(state, now, job)
    recent = state.cluster.recently_finished
    recent.append(job.id)
    del recent[:-RECENTLY_FINISHED]
    state.touch(Table.CLUSTER)


def end_rehearsal(state: State, now: float, job: JobRecord) -> None:
    submission = state.submission(job)
    submission.record.rehearser = 0
    state.touch(Table.SUBMISSIONS, submission.record.id)
    update_submission(state, now, submission)


def _hand_on_rehearsal(state: State, now: float, job: JobRecord) -> None:
    """A job that fails for its own reasons, or is cancelled, has shown nothing about resuming."""
    submission = state.submission(job)
    record = submission.record
    later = (i for i in range(job.id + 1, record.id + record.count) if i in submission.unfinished)
    is_decided = job.state == pb.JOB_STATE_COMPLETED or job.reason == pb.REASON_REHEARSAL_FAILED
    if job.state == pb.JOB_STATE_COMPLETED and not job.rehearsed_attempt:
        add_note(state, job, "it completed before any save was stored, so nothing was rehearsed")
    if is_decided or not (successor := next(later, 0)):
        end_rehearsal(state, now, job)
        return
    record.rehearser = successor
    state.touch(Table.SUBMISSIONS, record.id)
    update_readiness(state, now, state.jobs[successor])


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
    job.state = pb.JOB_STATE_FAILED
    job.reason = pb.REASON_DEPENDENCY_FAILED
    job.message = f"depends on job {cause_id}, which {how}; {remedy}"
    _end(state, now, job)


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
                update_readiness(state, now, dependant)


def hold(state: State, now: float, job: JobRecord) -> pb.Reason.ValueType:
    """What keeps a queued job from being ready, or REASON_UNSPECIFIED if nothing does."""
    if state.submission(job).record.awaited:
        return pb.REASON_AWAITING_UPLOAD
    if state.submission(job).record.HasField("sealed"):
        return pb.REASON_KEY_MISSING
    if dependencies.is_waiting(state, job):
        return pb.REASON_DEPENDENCY
    if state.submission(job).record.rehearser not in (0, job.id):
        return pb.REASON_REHEARSAL
    if state.submission(job).record.is_at_max_cost:
        return pb.REASON_MAX_COST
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
    update_needs(state, now, [i for i in state.jobs.unfinished if state.jobs[i].user == user])


def update_needs(state: State, now: float, job_ids: Iterable[int]) -> None:
    for job in [state.jobs[job_id] for job_id in job_ids]:
        if job.state == pb.JOB_STATE_QUEUED:
            state.queue.set_unready(job, state.submission(job))
            update_readiness(state, now, job)


def dequeue(state: State, job: JobRecord) -> None:
    state.queue.remove(job, state.submission(job))
