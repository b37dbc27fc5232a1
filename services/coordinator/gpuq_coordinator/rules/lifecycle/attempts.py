"""An attempt, from its assignment to its close."""

from copy import deepcopy

from gpuq_coordinator.rules.lifecycle import accounting, checkpoints, jobs, notices
from gpuq_coordinator.rules.lifecycle.endings import (
    budgets,
    kept,
    quarantine,
    rehearsals,
    resumes,
    second_chances,
    unstored,
)
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.records import Table, seconds_of, set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Member, Run
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract import events
from gpuq_sdk.contract.members import is_group, members_of, teams_of, workers_of
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord

# Older attempts lose their messages and saves, which keeps a job's record within the size that etcd takes.
ATTEMPTS_WITH_MESSAGES = 50
MAX_MESSAGE = 1000
OUTPUT_TIME_RESOLUTION = 0.5
FAILURES = (pb.OUTCOME_FAILED, pb.OUTCOME_TIMED_OUT)
_OUTCOME_NAMES = {number: name.removeprefix("OUTCOME_") for name, number in pb.Outcome.items()}


def open_attempt(state: State, now: float, job: JobRecord, teams: list[list[Worker]]) -> None:
    """Assigns a queued job, which raises its generation. `teams` are each rank's workers."""
    jobs.dequeue(state, job)
    accounting.end_wait(now, job)
    unstored.give_up(state, job)
    _put_aside_earlier_output(state, job)
    (first, *partners), *peers = teams
    attempt = job.attempts.add(number=len(job.attempts) + 1, worker=first.name)
    if partners:
        attempt.partners.extend(worker.name for worker in partners)
    for lead, *partners in peers:
        attempt.peers.add(worker=lead.name, partners=[worker.name for worker in partners])
    set_time(attempt.started_at, now)
    if attempt.number > ATTEMPTS_WITH_MESSAGES:
        old = job.attempts[-ATTEMPTS_WITH_MESSAGES - 1]
        old.message = ""
        old.saves[:] = []
        if old.HasField("resume"):
            old.resume.how = ""
    accounting.begin(attempt, teams)
    leads = [team[0] for team in teams]
    needs_review = any(lead.shape.reviewed for lead in leads)
    job.state = pb.JOB_STATE_PENDING_REVIEW if needs_review else pb.JOB_STATE_RUNNING
    job.saved_at = now
    job.reopenable = False
    job.message = ""
    del job.attempt_notes[:]
    for lead in leads:
        job.members.add(is_approved=not lead.shape.reviewed)
    state.save(job)

    run = occupy(state, job, teams)
    if not needs_review:
        run.sent_at = now
    checkpoints.borrow(state, job)
    for lead in leads:
        state.supplier.note_start(now, job, lead.node)
    if attempt.number == 1:
        state.measure(Measure.WAIT, now - job.submitted_at)
    # Give the workers a grace: they beat faster for a short --lost-after only once they have heard
    # of the job.
    for worker in run.workers:
        if worker.lost_after < state.settings.worker_ttl:
            worker.grace_until = max(worker.grace_until, now + worker.lost_after)


def _put_aside_earlier_output(state: State, job: JobRecord) -> None:
    """Marks the last attempt's result as earlier, to be kept until this attempt stores a better.

    A result that is also a checkpoint is cleared, since the checkpoint keeps its data.
    """
    if any(each.id == job.result.id for each in job.checkpoints):
        job.ClearField("result")
    job.result_is_earlier = job.HasField("result")
    snapshots.drop_uploads(state, job)


def occupy(state: State, job: JobRecord, teams: list[list[Worker]]) -> Run:
    """Gives the workers an attempt that has been opened, reopened or loaded."""
    run = state.runs.open(job, state.submission(job), teams)
    for member, record in zip(run.members, job.members, strict=True):
        if record.HasField("ending"):
            member.ending = deepcopy(record.ending)
            member.ended_at = member.released_at = record.ended_at
            set_aside(state, job, member)
    redispatch(state, job)
    return run


def set_aside(state: State, job: JobRecord, member: Member) -> None:
    """Frees a member that has ended before the others. One that has failed keeps its folder for now."""
    assert member.ending is not None
    free = state.runs.release if member.ending.outcome in FAILURES else state.runs.dismiss
    free(job, state.submission(job), member)


def redispatch(state: State, job: JobRecord) -> None:
    for worker in state.runs[job.id].workers:
        state.dispatch(worker.name)


def request_stop(
    state: State, now: float, job: JobRecord, stop: wire.Stop.ValueType, why: str
) -> None:
    """Asks the workers to end an open attempt. Only a cancel overrides an earlier request."""
    is_cancel = stop == wire.STOP_CANCEL
    if job.stop == stop or (job.stop and not is_cancel):
        return
    job.stop = stop
    state.runs.stopping.add(job.id)
    job.attempts[-1].message = why
    state.save(job)
    redispatch(state, job)
    lost = [member.lead for member in state.runs[job.id].unfinished if member.lead.lost]
    if job.state == pb.JOB_STATE_PENDING_REVIEW:
        outcome = pb.OUTCOME_CANCELLED if is_cancel else pb.OUTCOME_INTERRUPTED
        close(state, now, job, wire.Ending(outcome=outcome))
    elif is_cancel and lost:
        lose(state, now, job, lost[0], f"{lost[0].name} was lost")


def lose(
    state: State, now: float, job: JobRecord, worker: Worker, why: str, *, silent: bool = False
) -> None:
    """Closes an attempt whose worker gave no ending, and whose processes may still be running.

    If all its members were only `silent`, they get the attempt back when one returns in time.
    Otherwise the other members find it gone from their assignments, and kill it.
    """
    run = state.runs[job.id]
    member = run.member_on(worker)
    leads = [each.lead for each in run.unfinished]
    if member.ending is not None:
        state.runs.dismiss(job, state.submission(job), member)
        return
    started = job.state == pb.JOB_STATE_RUNNING
    if started:
        prevent_overlap(state, job, leads)
    job.reopenable = silent and started and all(lead.lost for lead in leads)
    ending = wire.Ending(outcome=pb.OUTCOME_LOST, message=why, started=started)
    close(state, now, job, ending, member)
    if job.reopenable:
        for lead in leads:
            lead.reopenable_jobs.add(job.id)


def prevent_overlap(state: State, job: JobRecord, leads: list[Worker]) -> None:
    """Holds a job with --no-overlap back until these workers' keepers have killed it, heard of or not."""
    if leads and state.spec(job).no_overlap:
        job.not_before = max(lead.heard_at + lost_after(state, job, lead) for lead in leads)


def lost_after(state: State, job: JobRecord, worker: Worker) -> float:
    """How long to wait for a silent worker. The more a restart would throw away, the longer."""
    spec = state.spec(job)
    ttl = state.settings.worker_ttl
    if spec.lost_after_seconds or spec.no_overlap:
        return spec.lost_after_seconds or ttl
    unsaved_seconds = worker.heard_at - job.saved_at
    return min(max(unsaved_seconds / 10, ttl), 5 * ttl)


def close(
    state: State, now: float, job: JobRecord, ending: wire.Ending, first: Member | None = None
) -> None:
    """Closes the open attempt, and finishes or requeues its job. `first` is the member that caused that."""
    if ending.outcome not in _OUTCOME_NAMES:
        # A worker of a later release may know more outcomes.
        ending = wire.Ending(
            outcome=pb.OUTCOME_LOST, message=ending.message, started=ending.started
        )
    why_stopped = job.attempts[-1].message
    was_cancelled = job.stop == wire.STOP_CANCEL
    run = state.runs[job.id]
    worker = (first or run.members[0]).lead
    _record_ending(now, job.attempts[-1], run, ending, job.stop)
    if first is not None and is_group(job.attempts[-1]):
        job.attempts[-1].first_rank = first.rank
    accounting.end(now, run, job.attempts[-1])
    _note_cost_and_work(state, now, job, ending, worker)
    job.metrics.update(run.metrics)
    job.readings.update(run.readings)
    raced = state.spec(job).stop_worst.removeprefix("-")
    if raced and raced not in job.metrics and ending.outcome == pb.OUTCOME_COMPLETED:
        job.attempt_notes.append(f"it never logged {raced}, so --stop-worst could not compare it")
    checkpoints.give_back(state, run)
    has_declined = resumes.close(job, ending)
    runs_clean = not was_cancelled and checkpoints.should_run_clean(job, state.spec(job), ending)
    job.starts_clean = runs_clean or (job.starts_clean and not ending.started)
    if not runs_clean:
        checkpoints.judge_resume(state, job, ending)
    if ending.outcome != pb.OUTCOME_COMPLETED:
        checkpoints.undo_false_start(state, job)
    state.runs.close(job, state.submission(job))
    is_blamed = quarantine.judge(state, now, worker, job, ending)
    is_free = runs_clean or has_declined
    if not (is_free or was_cancelled):
        is_free = second_chances.grant(state, job, worker, ending, is_blamed=is_blamed)
    job.stop = wire.STOP_UNSPECIFIED
    job.faulty_node = worker.node if ending.node_fault else ""
    state.save(job)

    is_judged = not (was_cancelled or has_declined)
    if is_judged and (failure := rehearsals.failure(state, job, ending)):
        rehearsals.fail(state, now, job, failure)
    elif ending.outcome == pb.OUTCOME_COMPLETED:
        if job.result_is_earlier:
            snapshots.drop_result(state, job)
        if run.steps > (record := state.submission(job).record).full_steps:
            record.full_steps = run.steps
            state.touch(Table.SUBMISSIONS, record.id)
        jobs.finish(state, now, job, pb.JOB_STATE_COMPLETED)
    elif was_cancelled:
        jobs.finish(state, now, job, pb.JOB_STATE_CANCELLED, job.reason, why_stopped)
    elif failure := budgets.spend(now, job, state.spec(job), ending, is_free=is_free):
        jobs.finish(state, now, job, pb.JOB_STATE_FAILED, failure.reason, failure.message)
        if ending.outcome in FAILURES and not unstored.holders(state, job):
            kept.begin(state, now, job, worker)
    else:
        job.state = pb.JOB_STATE_QUEUED
        state.measure(Measure.REQUEUE, label=_OUTCOME_NAMES[ending.outcome])
        jobs.enqueue(state, now, job)
    is_requeued = job.state == pb.JOB_STATE_QUEUED and ending.outcome != pb.OUTCOME_REJECTED
    if is_requeued or (ending.outcome == pb.OUTCOME_LOST and not was_cancelled):
        accounting.note_loss(job)


def _note_cost_and_work(
    state: State, now: float, job: JobRecord, ending: wire.Ending, worker: Worker
) -> None:
    submission = state.submission(job)
    was_held = submission.record.is_at_max_cost
    accounting.add_cost(state, job, 1)
    notices.note_cost(state, now, job, submission.record.spent)
    if ending.has_unstored_files:
        why = (
            ending.message or "Its node has files that could not be stored; its status says which."
        )
        notices.once(state, now, job, events.UNSTORED, "cannot store its files", why)
    if submission.record.is_at_max_cost != was_held:
        jobs.update_submission(state, now, submission)
    has_had_notice = ending.outcome == pb.OUTCOME_INTERRUPTED and worker.leaving
    if worker.shape.is_rented and (has_had_notice or ending.outcome == pb.OUTCOME_LOST):
        job.lost_rentals += 1
    if ending.outcome == pb.OUTCOME_LOST:
        state.supplier.note_work(worker.node, is_lost=True)
    elif ending.outcome in (pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED) and not ending.has_gpu_error:
        for member in state.runs[job.id].members:
            state.supplier.note_work(member.lead.node, is_lost=False)


def _record_ending(
    now: float, attempt: pb.Attempt, run: Run, ending: wire.Ending, stop: wire.Stop.ValueType
) -> None:
    attempt.outcome = ending.outcome
    attempt.signal = ending.signal
    is_after_peer = stop == wire.STOP_PEER_FAILED
    # If the ending has no message, the attempt keeps the one from request_stop().
    if ending.message or ending.outcome == pb.OUTCOME_COMPLETED or is_after_peer:
        attempt.message = ending.message[:MAX_MESSAGE]
    if ending.HasField("exit_code"):
        attempt.exit_code = ending.exit_code
    if run.last_output_at:
        set_time(attempt.last_output_at, run.last_output_at)
    set_time(attempt.finished_at, now)


def reopen(state: State, job: JobRecord, returning: Worker) -> bool:
    """Gives a lost attempt back to its workers. Returns False if that is no longer possible."""
    attempt = job.attempts[-1]
    names = workers_of(attempt)
    if any(name not in state.workers for name in names):
        return False
    teams = [[state.workers[name] for name in team] for team in teams_of(attempt)]
    # Several workers must all be idle. A single worker may be busy, since it may be taking back both
    # a running job and one that was uploading.
    done = {i for i, each in enumerate(job.members) if each.ending.outcome == pb.OUTCOME_COMPLETED}
    needed = [team for rank, team in enumerate(teams) if rank not in done]
    if len(names) > 1 and any(worker.on_gpu for team in needed for worker in team):
        return False
    if any(team[0].connected and team[0] is not returning for team in needed):
        return False  # That member has been told to kill the attempt.
    submission = state.submission(job)
    if 0 < submission.record.max_parallel <= submission.running:
        return False
    jobs.dequeue(state, job)
    _undo_close(state, job)
    accounting.reopen(attempt)
    attempt.ClearField("resume")  # Its worker reports that again.
    job.reopenable = False
    job.not_before = 0
    job.losses = max(job.losses - 1, 0)
    job.lost_rentals = max(job.lost_rentals - 1, 0)
    occupy(state, job, teams)
    return True


def reopen_to_store(state: State, job: JobRecord) -> None:
    """Opens the last attempt again, for the members whose files could not be stored.

    Every worker of the attempt must still be known.
    """
    attempt = job.attempts[-1]
    ranks = unstored.holders(state, job)
    _undo_close(state, job)
    for rank, record in enumerate(job.members):
        record.result.is_merged = False
        if rank in ranks:
            record.ClearField("ending")
    run = occupy(state, job, [[state.workers[each.worker]] for each in members_of(attempt)])
    for member, share in zip(run.members, attempt.shares, strict=True):
        member.released_at = seconds_of(attempt.started_at) + share.seconds
        state.runs.release(job, state.submission(job), member)


def _undo_close(state: State, job: JobRecord) -> None:
    accounting.add_cost(state, job, -1)
    for name in ("outcome", "message", "finished_at", "first_rank"):
        job.attempts[-1].ClearField(name)
    job.state = pb.JOB_STATE_RUNNING
    state.save(job)


def note_output(run: Run, now: float, silent_seconds: float) -> None:
    """Notes when the job last printed. Workers report an age, since their clocks may be wrong."""
    printed_at = now - silent_seconds
    # Two reports of the same line differ by the time that each took to arrive.
    if run.last_output_at + OUTPUT_TIME_RESOLUTION < printed_at <= now:
        run.last_output_at = printed_at
