"""An attempt from its assignment to its close, and the fence around it."""

from gpuq_coordinator.rules import checkpoints, fleet, jobs, outputs, suspects
from gpuq_coordinator.rules.state import OPEN, Measure, Run, State, Table, Worker, set_time
from gpuq_sdk import features
from gpuq_sdk.errors import FencedError, UnavailableError
from gpuq_sdk.units import format_duration
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord

MAX_LOSSES = 10
MAX_BACKOFF = 300
# These keep a job's record within what etcd takes.
MAX_ATTEMPTS = 2000
EXPLAINED_ATTEMPTS = 50
OUTPUT_TIME_RESOLUTION = 0.5
_OUTCOMES = {number: name.removeprefix("OUTCOME_") for name, number in pb.Outcome.items()}


def open_attempt(state: State, now: float, job: JobRecord, team: list[Worker]) -> None:
    """Assigns a queued job, which raises its generation. The first worker runs it."""
    jobs.dequeue(state, job)
    attempt = job.attempts.add(
        number=len(job.attempts) + 1, worker=team[0].name, partners=[w.name for w in team[1:]]
    )
    set_time(attempt.started_at, now)
    if attempt.number > EXPLAINED_ATTEMPTS:
        job.attempts[-EXPLAINED_ATTEMPTS - 1].message = ""
    review = team[0].record.info.approval_timeout_seconds > 0
    job.state = pb.JOB_STATE_PENDING_REVIEW if review else pb.JOB_STATE_RUNNING
    job.saved_at, job.reopenable, job.message = now, False, ""
    if any(each.id == job.result.id for each in job.checkpoints):
        job.ClearField("result")
    job.result_is_earlier = job.HasField("result")
    if job.HasField("upload"):
        job.ClearField("upload")
        state.changes.untidy_jobs.add(job.id)
    if features.SAVED_PATHS in team[0].kind.lacks:
        jobs.add_note(job, f"{team[0].name} runs an older release, which keeps only output/")
    state.save(job)
    occupy(state, job, team)
    state.runs[job.id].sent_at = 0 if review else now
    checkpoints.borrow(state, job)
    if attempt.number == 1:
        state.measure(Measure.WAIT, now - job.submitted_at)
    # A worker beats faster for a short --lost-after, but only once it has heard of the job.
    for worker in team:
        if worker.patience < state.settings.worker_ttl:
            worker.spared_until = max(worker.spared_until, now + worker.patience)


def occupy(state: State, job: JobRecord, team: list[Worker]) -> None:
    """Indexes an attempt that has been opened, reopened or loaded."""
    state.runs[job.id] = Run(team)
    jobs.count_running(state, state.submission(job), 1)
    state.gpus_in_use[job.user] += len(team)
    if job.state == pb.JOB_STATE_PENDING_REVIEW:
        state.in_review.add(job.id)
    if state.spec(job).preemptible:
        state.preemptible.setdefault(job.priority, set()).add(job.id)
    for worker in team:
        worker.holding.add(job.id)
        worker.using.add(job.id)
        fleet.refresh(state, worker)
    note_move(state, job)
    redispatch(state, job)


def note_move(state: State, job: JobRecord) -> None:
    if job.target not in ("", *(worker.name for worker in state.runs[job.id].workers)):
        state.moved.add(job.id)


def redispatch(state: State, job: JobRecord) -> None:
    state.changes.dispatch.update(worker.name for worker in state.runs[job.id].workers)


def release(state: State, job: JobRecord) -> None:
    """Frees the GPUs of an attempt whose processes are gone. It stays open for its upload."""
    run = state.runs[job.id]
    if run.released:
        return
    run.released = True
    jobs.count_running(state, state.submission(job), -1)
    state.gpus_in_use[job.user] -= len(run.workers)
    if spare_from_preemption(state, job) and not run.workers[0].connected:
        state.lanes.woken.update(dict.fromkeys(state.lanes.by_needs.values()))
    for worker in run.workers:
        worker.using.discard(job.id)
        if worker is not run.workers[0]:
            worker.holding.discard(job.id)
            state.changes.dispatch.add(worker.name)
        if worker.claimed_by is not None:
            worker.claimed_by.claims.discard(worker.name)
            state.lanes.woken[worker.claimed_by] = None
            worker.claimed_by = None
        fleet.refresh(state, worker)
    del run.workers[1:]


def spare_from_preemption(state: State, job: JobRecord) -> bool:
    peers = state.preemptible.get(job.priority, set())
    if job.id not in peers:
        return False
    peers.remove(job.id)
    if not peers:
        del state.preemptible[job.priority]
    return True


def request_stop(
    state: State, now: float, job: JobRecord, stop: wire.Stop.ValueType, why: str
) -> None:
    """Asks the worker to end an open attempt. A cancel overrides an interruption."""
    if job.stop in (stop, wire.STOP_CANCEL):
        return
    job.stop = stop
    job.attempts[-1].message = why
    state.save(job)
    redispatch(state, job)
    if job.state == pb.JOB_STATE_PENDING_REVIEW:
        cancel = stop == wire.STOP_CANCEL
        outcome = pb.OUTCOME_CANCELLED if cancel else pb.OUTCOME_INTERRUPTED
        close(state, now, job, wire.Ending(outcome=outcome))
    elif stop == wire.STOP_CANCEL and (lead := state.runs[job.id].workers[0]).lost:
        lose(state, now, job, lead, f"{lead.name} was lost")


def lose(
    state: State, now: float, job: JobRecord, worker: Worker, why: str, silent: bool = False
) -> None:
    """Closes an attempt whose worker gave no ending, so its processes may still run."""
    lead = state.runs[job.id].workers[0]
    started = job.state == pb.JOB_STATE_RUNNING
    if started and state.spec(job).no_overlap:
        # By then the keeper has killed it, whether or not its worker hears of this.
        job.not_before = lead.heard_at + lost_after(state, job, lead)
    job.reopenable = silent and started and (worker is lead or lead.lost)
    close(state, now, job, wire.Ending(outcome=pb.OUTCOME_LOST, message=why, started=started))
    if job.reopenable:
        lead.orphans.add(job.id)


def lost_after(state: State, job: JobRecord, worker: Worker) -> float:
    """The more a restart would throw away, the longer it pays to wait for a silent worker."""
    spec, ttl = state.spec(job), state.settings.worker_ttl
    if spec.lost_after_seconds or spec.no_overlap:
        return spec.lost_after_seconds or ttl
    return min(max((worker.heard_at - job.saved_at) / 10, ttl), 5 * ttl)


def close(state: State, now: float, job: JobRecord, ending: wire.Ending) -> None:
    """Closes the open attempt, and finishes or requeues its job."""
    if ending.outcome not in _OUTCOMES:
        # A newer worker's outcome must not reach the clients of the first release, which raise on it.
        ending = wire.Ending(
            outcome=pb.OUTCOME_LOST, message=ending.message, started=ending.started
        )
    attempt = job.attempts[-1]
    if printed_at := state.runs[job.id].last_output_at:
        set_time(attempt.last_output_at, printed_at)
    attempt.outcome, attempt.signal = ending.outcome, ending.signal
    asked = attempt.message if ending.outcome != pb.OUTCOME_COMPLETED else ""
    attempt.message = ending.message[:1000] or asked
    if ending.HasField("exit_code"):
        attempt.exit_code = ending.exit_code
    set_time(attempt.finished_at, now)
    release(state, job)
    checkpoints.give_back(state, state.runs[job.id])
    checkpoints.judge_resume(state, job, ending)
    worker = state.runs.pop(job.id).workers[0]
    worker.holding.discard(job.id)
    state.in_review.discard(job.id)
    if job.id in state.moved:
        state.moved.remove(job.id)
        jobs.wake_line(state, job.target)
    state.changes.dispatch.add(worker.name)
    suspects.judge(state, now, worker, job, ending)
    fleet.refresh(state, worker)

    cancelled = job.stop == wire.STOP_CANCEL
    job.stop = wire.STOP_UNSPECIFIED
    job.faulty_node = worker.node if ending.node_fault else ""
    state.save(job)
    if ending.outcome == pb.OUTCOME_COMPLETED:
        if job.result_is_earlier:
            outputs.drop_result(state, job)
        jobs.finish(state, now, job, pb.JOB_STATE_COMPLETED)
    elif cancelled:
        jobs.finish(state, now, job, pb.JOB_STATE_CANCELLED, message=asked)
    elif failure := _spend_budget(state, now, job, ending):
        jobs.finish(state, now, job, pb.JOB_STATE_FAILED, *failure)
    else:
        job.state = pb.JOB_STATE_QUEUED
        state.measure(Measure.REQUEUE, label=_OUTCOMES[ending.outcome])
        jobs.enqueue(state, now, job)


def _spend_budget(
    state: State, now: float, job: JobRecord, ending: wire.Ending
) -> tuple[pb.Reason.ValueType, str] | None:
    """Returns why the job fails, or None if it runs again."""
    spec, attempt = state.spec(job), job.attempts[-1]
    if attempt.number >= MAX_ATTEMPTS:
        return (
            pb.REASON_NOT_REQUEUED,
            f"has had {MAX_ATTEMPTS:,} attempts; go on with --resume-from",
        )
    if ending.outcome in (pb.OUTCOME_FAILED, pb.OUTCOME_TIMED_OUT):
        if job.failures >= spec.retries or ending.reason == pb.REASON_RESTORE_FAILED:
            return _failure(job, ending)
        job.not_before = now + min(2.0**job.failures, MAX_BACKOFF)
        job.failures += 1
    elif ending.outcome == pb.OUTCOME_REJECTED:
        job.rejected_by.append(attempt.worker)
    elif spec.no_requeue and ending.started:
        return pb.REASON_NOT_REQUEUED, f"{attempt.message}, and the job has --no-requeue"
    elif ending.outcome == pb.OUTCOME_LOST:
        job.losses += 1
        if ending.node_fault:
            # It may have caused the fault itself, so others get their turn first.
            job.not_before = now + min(2.0 ** (job.losses + 1), MAX_BACKOFF)
        if job.losses >= MAX_LOSSES:
            message = f"lost {job.losses} workers in a row with no progress saved"
            return pb.REASON_TOO_MANY_LOSSES, f"{message}; the last: {attempt.message}"
    return None


def _failure(job: JobRecord, ending: wire.Ending) -> tuple[pb.Reason.ValueType, str]:
    if ending.reason:
        return ending.reason, job.attempts[-1].message
    if ending.outcome == pb.OUTCOME_TIMED_OUT:
        limit = format_duration(job.time_limit_seconds)
        return pb.REASON_TIME_LIMIT, f"ran past its time limit of {limit}"
    if ending.signal:
        return pb.REASON_EXIT_CODE, job.attempts[-1].message or f"died of signal {ending.signal}"
    cause = f": {job.attempts[-1].message}" if ending.message else ""
    return pb.REASON_EXIT_CODE, f"exited with code {ending.exit_code}{cause}"


def can_reopen(job: JobRecord, generation: int) -> bool:
    return job.reopenable and generation == len(job.attempts)


def reopen(state: State, job: JobRecord) -> bool:
    """Gives a job back to the worker that was only silent, if its GPUs are still free."""
    attempt = job.attempts[-1]
    team = [state.workers.get(name) for name in (attempt.worker, *attempt.partners)]
    free = [worker for worker in team if worker is not None and not worker.using]
    # A worker that went silent while it ran one job and uploaded another takes both back.
    if len(free) < len(team) and attempt.partners:
        return False
    submission = state.submission(job)
    if 0 < submission.record.max_parallel <= submission.running:
        return False
    jobs.dequeue(state, job)
    attempt.outcome, attempt.message = pb.OUTCOME_UNSPECIFIED, ""
    attempt.ClearField("finished_at")
    job.state, job.reopenable, job.not_before = pb.JOB_STATE_RUNNING, False, 0
    job.losses = max(job.losses, 1) - 1
    state.save(job)
    occupy(state, job, [worker for worker in team if worker is not None])
    return True


def is_open(state: State, fence: wire.Fence, worker: str) -> bool:
    """The generation check: this attempt is its job's open one, and this worker runs it."""
    job = state.jobs.get(fence.job_id)
    return (
        job is not None
        and job.state in OPEN
        and len(job.attempts) == fence.generation
        and job.attempts[-1].worker == worker
    )


def check_fence(state: State, now: float, token: str, fence: wire.Fence) -> JobRecord:
    """Returns the job if the caller holds this open attempt. Else records the refusal."""
    state.recall(Table.JOBS, [fence.job_id])
    job = state.jobs.get(fence.job_id)
    if job is not None and 0 < fence.generation <= len(job.attempts):
        worker = state.workers.get(job.attempts[fence.generation - 1].worker)
        if worker is not None and worker.record.token == token:
            if is_open(state, fence, worker.name) and job.state == pb.JOB_STATE_RUNNING:
                return job
            if can_reopen(job, fence.generation):
                raise UnavailableError("this worker was lost; it must connect again first")
            record_refusal(state, job, fence.generation)
    raise FencedError(
        f"attempt {fence.generation} of job {fence.job_id} is not open on a worker of this token"
    )


def on_log(state: State, now: float, token: str, request: wire.AppendLogRequest) -> JobRecord:
    """Checks the fence of an addition to a log, and notes that the job has printed."""
    job = check_fence(state, now, token, request.fence)
    note_output(state.runs[job.id], now, request.silent_seconds)
    return job


def note_output(run: Run, now: float, silent_seconds: float) -> None:
    """Workers report an age rather than a time, since their clocks may be wrong."""
    printed_at = now - silent_seconds
    # Reports of one and the same line differ by the time that each took to arrive.
    if run.last_output_at + OUTPUT_TIME_RESOLUTION < printed_at <= now:
        run.last_output_at = printed_at


def record_refusal(state: State, job: JobRecord, generation: int) -> None:
    attempt = job.attempts[generation - 1]
    if attempt.outcome == pb.OUTCOME_LOST:
        attempt.refused_writes += 1
        state.measure(Measure.REFUSAL)
        state.save(job)
