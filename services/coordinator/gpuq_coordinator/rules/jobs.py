"""A job outside its attempts: it enters the queue, waits for what holds it back, and finishes."""

from collections import deque
from heapq import heappush

from sortedcontainers import SortedList

from gpuq_coordinator.rules import fleet, outputs
from gpuq_coordinator.rules.lanes import Needs
from gpuq_coordinator.rules.state import FINAL, Measure, State, Submission, Table
from gpuq_coordinator.rules.sweeps import Throttle
from gpuq_sdk import features
from gpuq_sdk.options import features_of
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

RECENT = 20
MAX_NOTES = 10
MAX_REMEMBERED_DEPENDANTS = 100_000


def must_succeed(spec: pb.JobSpec) -> list[int]:
    return [*spec.after, *(each.job_id for each in spec.inputs if each.job_id)]


def named_jobs(spec: pb.JobSpec) -> list[int]:
    """Every job that a spec refers to."""
    return [*must_succeed(spec), *spec.after_any, *([spec.resume_from] if spec.resume_from else [])]


def needs_of(state: State, job: JobRecord) -> Needs:
    return needs_from(state, job, state.submission(job).record)


def needs_from(state: State, job: JobRecord, record: SubmissionRecord) -> Needs:
    spec = record.spec
    needed = features_of(spec) & features.OF_WORKERS
    if job.checkpoints or spec.resume_from:
        restorable = outputs.resume_source(state, job, spec).checkpoints
        if any(checkpoint.outside_output for checkpoint in restorable):
            needed |= {features.SAVED_PATHS}
    return Needs(
        max(spec.gpus, 1) if spec.vram_bytes else spec.gpus,
        spec.vram_bytes,
        spec.ram_bytes,
        spec.disk_bytes,
        tuple(job.classes[:]),
        job.target,
        job.user,
        job.priority,
        tuple(job.rejected_by[:]),
        needed,
    )


def track(state: State, now: float, job: JobRecord) -> None:
    """Indexes a job that is new, retried or just loaded. The jobs it names must be in memory."""
    submission = state.submission(job)
    if not submission.unfinished:
        _activate(state, now, submission)
    submission.unfinished.add(job.id)
    state.unfinished.add(job.id)
    if job.previous:
        state.successors.setdefault(job.previous, set()).add(job.id)


def enqueue(state: State, now: float, job: JobRecord) -> None:
    """Puts a tracked job in the queue. Its id is its place, so a requeued job keeps that."""
    if cause := _hopeless_dependency(state, job):
        _fail_for(state, now, job, cause)
        _release_dependants(state, now, job)
        return
    if job.target:
        state.lines.setdefault(job.target, SortedList()).add(job.id)
    if job.not_before > now:
        heappush(state.pauses, (job.not_before, job.id))
    admit(state, now, job)


def dequeue(state: State, job: JobRecord) -> None:
    _withdraw(state, job)
    line = state.lines.get(job.target)
    if line is not None and job.id in line:
        line.remove(job.id)
        if line:
            wake_line(state, job.target)
        else:
            del state.lines[job.target]


def hold(state: State, now: float, job: JobRecord) -> pb.Reason.ValueType:
    """What keeps a queued job from being a candidate for any worker, if anything."""
    submission = state.submission(job)
    if submission.record.awaited:
        return pb.REASON_AWAITING_UPLOAD
    if submission.pending or (job.previous and not _has_ended(state, job.previous)):
        return pb.REASON_DEPENDENCY
    if job.not_before > now:
        return pb.REASON_BACKOFF
    return pb.REASON_UNSPECIFIED


def admit(state: State, now: float, job: JobRecord) -> None:
    """Puts a queued job in its lane, or takes it out, according to what holds it now."""
    if job.state != pb.JOB_STATE_QUEUED:
        return
    if hold(state, now, job):
        _withdraw(state, job)
    elif ready_needs(state, job) is None:
        submission = state.submission(job)
        if submission.throttle is None:
            state.lanes.add(job.id, needs_of(state, job))
        else:
            submission.throttle.add(job.id, needs_of(state, job))
            _rebalance(state, submission)


def ready_needs(state: State, job: JobRecord) -> Needs | None:
    """The needs of a queued job that waits only for a worker, or for its turn in its sweep."""
    if lane := state.lanes.by_job.get(job.id):
        return lane.needs
    throttle = state.submission(job).throttle
    return throttle.needs.get(job.id) if throttle else None


def count_running(state: State, submission: Submission, change: int) -> None:
    submission.running += change
    _rebalance(state, submission)


def admit_all(state: State, now: float, submission: Submission) -> None:
    for job_id in submission.unfinished:
        admit(state, now, state.jobs[job_id])


def readmit_borrowers(state: State, now: float, source: JobRecord) -> None:
    """Call when the needs of the jobs that resume from this one may have changed."""
    for submission in (state.submissions[i] for i in state.dependants.get(source.id, ())):
        if submission.record.spec.resume_from == source.id:
            for job_id in submission.unfinished:
                _withdraw(state, state.jobs[job_id])
            admit_all(state, now, submission)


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
    if state.needed(job.id):
        _release_dependants(state, now, job)


def regate(state: State, now: float, retried: list[JobRecord]) -> None:
    """Makes the jobs that name these wait for them again."""
    for submission_id in sorted({i for job in retried for i in state.dependants.get(job.id, ())}):
        submission = state.submissions[submission_id]
        _gate(state, submission)
        admit_all(state, now, submission)


def add_note(job: JobRecord, note: str) -> None:
    if note not in job.notes:
        job.notes.append(note)
        del job.notes[:-MAX_NOTES]


def _has_ended(state: State, job_id: int) -> bool:
    # A job that is not in memory although it is named has been removed, so it had ended.
    return job_id not in state.jobs or state.jobs[job_id].state in FINAL


def _has_failed(state: State, job_id: int) -> bool:
    job = state.jobs.get(job_id)
    return job is not None and job.state in (pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED)


def _hopeless_dependency(state: State, job: JobRecord) -> int:
    if job.previous and _has_failed(state, job.previous):
        return job.previous
    return state.submission(job).broken_by


def _activate(state: State, now: float, submission: Submission) -> None:
    record = submission.record
    for job_id in named_jobs(record.spec):
        state.dependants.setdefault(job_id, set()).add(record.id)
    _gate(state, submission)
    if record.max_parallel:
        submission.throttle = Throttle()
    if record.awaited:
        submission.upload_progress_at = now
        state.awaiting_upload.add(record.id)


def _gate(state: State, submission: Submission) -> None:
    spec = submission.record.spec
    required = must_succeed(spec)
    submission.pending = {i for i in (*required, *spec.after_any) if not _has_ended(state, i)}
    submission.broken_by = next((i for i in required if _has_failed(state, i)), 0)


def _deactivate(state: State, submission: Submission) -> None:
    record = submission.record
    for job_id in named_jobs(record.spec):
        _unlink(state, state.dependants, job_id, record.id)
    state.passing.add((Table.SUBMISSIONS, record.id))
    if record.awaited:
        state.awaiting_upload.discard(record.id)
        state.changes.untidy_users.add(record.user)
        for upload in record.awaited.values():
            upload.Clear()
        state.touch(Table.SUBMISSIONS, record.id)


def _unlink(state: State, index: dict[int, set[int]], job_id: int, dependant: int) -> None:
    if job_id in index:
        index[job_id].discard(dependant)
        if not index[job_id]:
            del index[job_id]
            state.passing.add((Table.JOBS, job_id))


def _end(
    state: State,
    now: float,
    job: JobRecord,
    final: pb.JobState.ValueType,
    reason: pb.Reason.ValueType,
    message: str,
) -> None:
    job_id = job.id
    dequeue(state, job)
    job.state, job.reason, job.message, job.finished_at = final, reason, message, now
    job.reopenable = False
    state.measure(Measure.JOB_ENDED, label=pb.JobState.Name(final).removeprefix("JOB_STATE_"))
    if job.HasField("upload"):
        job.ClearField("upload")
        state.changes.untidy_jobs.add(job_id)
    state.save(job)
    state.passing.add((Table.JOBS, job_id))
    state.unfinished.remove(job_id)
    _unlink(state, state.successors, job.previous, job_id)
    submission = state.submission(job)
    submission.unfinished.remove(job_id)
    if not submission.unfinished:
        _deactivate(state, submission)
    recent = state.cluster.recently_finished
    recent.append(job_id)
    del recent[:-RECENT]
    state.touch(Table.CLUSTER)


def _fail_for(state: State, now: float, job: JobRecord, cause_id: int) -> None:
    cause = state.jobs[cause_id]
    if len(cause.dependants_failed) < MAX_REMEMBERED_DEPENDANTS:
        cause.dependants_failed.append(job.id)
        state.save(cause)
    how = "was cancelled" if cause.state == pb.JOB_STATE_CANCELLED else "failed"
    uploaded = not state.submission(job).record.awaited
    remedy = (
        f"`gpuqctl retry {cause_id}` queues both"
        if uploaded
        else "retry that, and submit this again"
    )
    message = f"depends on job {cause_id}, which {how}; {remedy}"
    _end(state, now, job, pb.JOB_STATE_FAILED, pb.REASON_DEPENDENCY_FAILED, message)


def _release_dependants(state: State, now: float, first: JobRecord) -> None:
    # A loop rather than recursion: a chain may be thousands of jobs long.
    ended = deque([first])
    while ended:
        job = ended.popleft()
        affected = set(state.successors.get(job.id, ()))
        for submission_id in state.dependants.get(job.id, ()):
            submission = state.submissions[submission_id]
            if job.id not in submission.pending:
                continue
            submission.pending.remove(job.id)
            if _has_failed(state, job.id) and job.id in must_succeed(submission.record.spec):
                submission.broken_by = job.id
            if submission.broken_by or not submission.pending:
                affected |= submission.unfinished
        for job_id in sorted(affected):
            dependant = state.jobs[job_id]
            if dependant.state != pb.JOB_STATE_QUEUED:
                continue
            if cause := _hopeless_dependency(state, dependant):
                _fail_for(state, now, dependant, cause)
                ended.append(dependant)
            else:
                admit(state, now, dependant)


def _withdraw(state: State, job: JobRecord) -> None:
    """The job is no longer ready to start, if it was."""
    submission = state.submission(job)
    _leave_lane(state, job.id)
    if submission.throttle is not None and job.id in submission.throttle.needs:
        submission.throttle.remove(job.id)
        _rebalance(state, submission)
    if (worker := state.sent_ahead.pop(job.id, None)) and worker.next_job == job.id:
        fleet.withdraw_next(state, worker)


def _rebalance(state: State, submission: Submission) -> None:
    if (throttle := submission.throttle) is None:
        return
    leaving, entering = throttle.rebalance(submission.record.max_parallel - submission.running)
    for job_id in leaving:
        _leave_lane(state, job_id)
    for job_id in entering:
        state.lanes.add(job_id, throttle.needs[job_id])


def _leave_lane(state: State, job_id: int) -> None:
    lane = state.lanes.by_job.get(job_id)
    if lane is not None:
        if lane.reserved_node and lane.jobs[0] == job_id:
            fleet.unreserve(state, lane)
        state.lanes.remove(job_id)


def wake_line(state: State, target: str) -> None:
    state.lanes.woken.update(state.lanes.by_target.get(target, {}))
