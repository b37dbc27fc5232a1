"""What an attempt has held, and how much of its time was lost.

An attempt that is lost or requeued loses its time from the save that the next attempt resumes from.
The time that the next attempt takes to prepare is charged to it as well.
"""

from itertools import islice
from statistics import fmean

from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import Table, held_until, seconds_of, set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Run
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.holdings import cost_of, holdings
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import AttemptReport

MAX_SAVES = 40
MOMENT = 1e-6
"""The least time that a closed share has been held, since 0 marks an open one."""


def begin(attempt: pb.Attempt, teams: list[list[Worker]]) -> None:
    for team in teams:
        price = sum(worker.record.info.price for worker in team)
        attempt.shares.add(node=team[0].node, gpus=len(team), price=price)


def note_start(state: State, now: float, job: JobRecord, held: AttemptReport) -> None:
    """Takes over from rank 0 when the job's command started, and which save it went on from."""
    run = state.runs[job.id]
    attempt = job.attempts[-1]
    if not held.HasField("running_seconds"):
        return
    if not run.program_started_at:
        run.program_started_at = _within(attempt, now - held.running_seconds, now)
    is_known = attempt.HasField("program_started_at") and attempt.resumed_from == held.resumed_from
    # A first attempt has nothing to settle, so its start is written only with its next change.
    if attempt.number == 1 or is_known:
        return
    _record_start(attempt, run)
    attempt.ClearField("resumed_from")
    if 0 < held.resumed_from.attempt < attempt.number:
        attempt.resumed_from.CopyFrom(held.resumed_from)
    elif held.resumed_from.attempt:
        return
    _settle_earlier(job)
    state.save(job)


def note_save(run: Run, job: JobRecord, snapshot: pb.Snapshot) -> None:
    attempt = job.attempts[-1]
    _record_start(attempt, run)
    if len(attempt.saves) >= MAX_SAVES:
        # The save that is closest to the one before it goes, so the rest stay evenly spread.
        saves = attempt.saves
        del saves[min(range(1, len(saves)), key=lambda i: saves[i] - saves[i - 1])]
    attempt.saves.append(_saved_at(attempt, snapshot) - seconds_of(attempt.started_at))


def released_at(now: float, job: JobRecord, held: AttemptReport) -> float:
    """When a member's processes ended. A new leader may hear of that long afterwards."""
    return _within(job.attempts[-1], now - held.ended_seconds, now)


def end_wait(now: float, job: JobRecord) -> None:
    """Call when a queued job gets its next attempt, or ends."""
    if not job.attempts:
        return
    attempt = job.attempts[-1]
    if attempt.HasField("unsaved_since") and not attempt.HasField("waited_seconds"):
        attempt.waited_seconds = now - held_until(attempt)


def end(now: float, run: Run, attempt: pb.Attempt) -> None:
    _record_start(attempt, run)
    if attempt.outcome == pb.OUTCOME_REJECTED:
        del attempt.shares[:]
    for share, member in zip(attempt.shares, run.members, strict=False):
        share.seconds = max((member.released_at or now) - seconds_of(attempt.started_at), MOMENT)


def add_cost(state: State, job: JobRecord, sign: int) -> None:
    """Adds the last attempt's cost to its submit's when it is closed, or takes it off when it is reopened."""
    if cost := cost_of(job.attempts[-1]):
        record = state.submission(job).record
        record.spent += sign * cost
        # Jobs that each end within a second are never seen running by cost_limits.py.
        if 0 < record.spec.max_cost <= record.spent:
            record.is_at_max_cost = True
        state.touch(Table.SUBMISSIONS, record.id)


def note_loss(job: JobRecord) -> None:
    """Charges the last attempt for its unsaved work, as if the next resumed from the best checkpoint."""
    attempt = job.attempts[-1]
    since = _working_since(attempt)
    for best in snapshots.resume_points(job)[:1]:
        if best.attempt == attempt.number:
            since = _saved_at(attempt, best)
    _charge(job, attempt, since)
    if job.finished_at:
        end_wait(job.finished_at, job)


def reopen(attempt: pb.Attempt) -> None:
    attempt.lost_seconds = 0
    attempt.ClearField("unsaved_since")
    for share in attempt.shares:
        share.seconds = 0


def keep_in_ledger(state: State, job: JobRecord) -> None:
    """Keeps what usage needs of a job that is being removed."""
    if not job.attempts:
        return
    entry = JobRecord(
        id=job.id, user=job.user, name=job.name, state=job.state, attempts=job.attempts
    )
    entry.finished_at = job.finished_at
    for attempt in entry.attempts:
        for name in ("message", "saves", "entered_by", "last_output_at", "resumed_from", "resume"):
            attempt.ClearField(name)
    state.remember((Table.LEDGER, job.id), entry)
    state.touch(Table.LEDGER, job.id)


def _settle_earlier(job: JobRecord) -> None:
    """Corrects the charges of the attempts before the last, now that it is known what that resumed from."""
    point = job.attempts[-1].resumed_from
    for attempt in reversed(job.attempts[:-1]):
        if attempt.outcome == pb.OUTCOME_REJECTED:
            continue
        if not attempt.HasField("unsaved_since"):
            return  # The job ended there, and its user had it run again.
        if attempt.number > point.attempt:
            since = _working_since(attempt)
        elif attempt.number == point.attempt and point.HasField("run_seconds"):
            since = _working_since(attempt) + point.run_seconds
        else:
            since = seconds_of(attempt.unsaved_since)
        _charge(job, attempt, since)
        if attempt.number <= point.attempt:
            return


def _charge(job: JobRecord, attempt: pb.Attempt, since: float) -> None:
    set_time(attempt.unsaved_since, _within(attempt, since, held_until(attempt)))
    onwards = (job.attempts[index] for index in range(attempt.number - 1, len(job.attempts)))
    held = holdings(onwards, now=held_until(attempt))
    own = islice(held, len(attempt.shares))
    attempt.lost_seconds = fmean(each.end - each.useful_until for each in own)
    if (following := next(held, None)) is not None:
        attempt.lost_seconds += following.useful_from - following.start


def _record_start(attempt: pb.Attempt, run: Run) -> None:
    if run.program_started_at and not attempt.HasField("program_started_at"):
        set_time(attempt.program_started_at, run.program_started_at)


def _working_since(attempt: pb.Attempt) -> float:
    return seconds_of(attempt.program_started_at) or seconds_of(attempt.started_at)


def _saved_at(attempt: pb.Attempt, snapshot: pb.Snapshot) -> float:
    """When the job wrote the save. If its worker does not tell, the commit's time stands in."""
    committed_at = seconds_of(snapshot.created_at)
    if not (snapshot.HasField("run_seconds") and attempt.HasField("program_started_at")):
        return committed_at
    return _within(attempt, _working_since(attempt) + snapshot.run_seconds, committed_at)


def _within(attempt: pb.Attempt, moment: float, end: float) -> float:
    """Keeps a time that comes from a worker between the attempt's start and `end`, even if it is NaN."""
    return max(seconds_of(attempt.started_at), min(end, moment))
