"""Ends an attempt from the endings of its members.

When one node of several dies, the job fails on the others within moments. So a failure alone decides
nothing. The other members are stopped, and the attempt is judged once each has ended or is lost.
"""

from copy import deepcopy

from gpuq_coordinator.rules.lifecycle import accounting, attempts, parts
from gpuq_coordinator.rules.lifecycle.endings import unstored
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Member, Run
from gpuq_sdk.contract.members import is_group
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord

_ORDERLY = (
    pb.OUTCOME_COMPLETED,
    pb.OUTCOME_FAILED,
    pb.OUTCOME_TIMED_OUT,
    pb.OUTCOME_CANCELLED,
    pb.OUTCOME_INTERRUPTED,
)
"""After these outcomes of a member, the attempt waits for the others. Any other closes it at once."""


def observe(
    state: State, now: float, job: JobRecord, member: Member, held: wire.AttemptReport
) -> None:
    """Acts on how far a member has come. The attempt may be closed afterwards."""
    run = state.runs[job.id]
    is_done = held.phase == wire.PHASE_DONE
    if member.ending is not None:
        return
    if not member.ended_at and (is_done or held.member.HasField("exit")):
        member.ended_at = now - held.member.exit_age_seconds
    exit = held.ending if is_done else held.member.exit
    outcome = exit.outcome
    if is_group(job.attempts[-1]) and not job.stop and not job.result_is_unstored:
        _stop_the_rest(state, now, job, member, exit)
    if is_done or held.phase == wire.PHASE_UPLOADING:
        member.released_at = member.released_at or accounting.released_at(now, job, held)
    if held.phase == wire.PHASE_UPLOADING:
        state.runs.release(job, state.submission(job), member)
    elif is_done and outcome not in _ORDERLY:
        attempts.prevent_overlap(state, job, [m.lead for m in run.unfinished if m is not member])
        attempts.close(state, now, job, held.ending, member)
    elif is_done:
        member.ending = held.ending
        if held.ending.has_unstored_files:
            unstored.begin(state, job, member.lead)
        else:
            unstored.release(state, job, member.lead, seconds=0)
        record = job.members[member.rank]
        record.ending.CopyFrom(held.ending)
        record.ending.message = held.ending.message[: attempts.MAX_MESSAGE]
        if record.ending.HasField("declined"):
            record.ending.declined.why = held.ending.declined.why[: attempts.MAX_MESSAGE]
        record.ended_at = member.ended_at
        state.save(job)
        attempts.set_aside(state, job, member)
        conclude(state, now, job)


def conclude(state: State, now: float, job: JobRecord) -> None:
    """Closes the attempt if every member has ended, and their parts have been merged."""
    run = state.runs[job.id]
    if run.unfinished or parts.due(job) is not None:
        return
    decisive = _decisive(job, run)
    ending = deepcopy(_ending_of(decisive))
    ending.started = any(_ending_of(member).started for member in run.members)
    ending.read_checkpoint = _ending_of(run.members[0]).read_checkpoint
    reasons = {_ending_of(member).reason for member in run.members}
    job.result_is_unstored = pb.REASON_OUTPUT_FAILED in reasons and bool(
        unstored.holders(state, job)
    )
    first: Member | None = decisive
    if ending.outcome == pb.OUTCOME_INTERRUPTED and job.stop == wire.STOP_INTERRUPT:
        first = next((m for m in run.members if m.lead.drained or m.lead.leaving), None)
    elif ending.outcome in (pb.OUTCOME_COMPLETED, pb.OUTCOME_CANCELLED):
        first = None
    attempts.close(state, now, job, ending, first)


def _stop_the_rest(
    state: State, now: float, job: JobRecord, member: Member, exit: wire.Ending
) -> None:
    outcome = exit.outcome
    who = f"rank {member.rank}, on {member.lead.name},"
    is_stopped = outcome in (pb.OUTCOME_INTERRUPTED, pb.OUTCOME_TIMED_OUT)
    if exit.HasField("declined"):
        attempts.request_stop(state, now, job, wire.STOP_PEER_FAILED, f"{who} did not resume whole")
    elif is_stopped or member.phase == wire.PHASE_STOPPING:
        # Its worker is shutting down, or it has reached a limit. So all can still save.
        how = "shut down" if member.lead.leaving else "reached a limit"
        attempts.request_stop(state, now, job, wire.STOP_INTERRUPT, f"{who} {how}")
    elif outcome and outcome != pb.OUTCOME_COMPLETED:
        attempts.request_stop(state, now, job, wire.STOP_PEER_FAILED, f"{who} has failed")


def _decisive(job: JobRecord, run: Run) -> Member:
    """The member whose ending is the attempt's. A job that was being stopped may fail on some nodes."""
    if declining := [m for m in run.members if _ending_of(m).HasField("declined")]:
        return min(declining, key=lambda m: m.ended_at)
    order = [pb.OUTCOME_TIMED_OUT, pb.OUTCOME_CANCELLED, pb.OUTCOME_FAILED, pb.OUTCOME_INTERRUPTED]
    failed_at = min(
        (m.ended_at for m in run.members if _ending_of(m).outcome == pb.OUTCOME_FAILED), default=0
    )
    # After an outage, the report of a crash may arrive before that of the shutdown that caused it.
    stopped = (m for m in run.members if _ending_of(m).outcome == pb.OUTCOME_INTERRUPTED)
    if job.stop in (wire.STOP_INTERRUPT, wire.STOP_REHEARSAL) or any(
        m.ended_at < failed_at or m.lead.leaving for m in stopped
    ):
        order[2:] = pb.OUTCOME_INTERRUPTED, pb.OUTCOME_FAILED
    order.append(pb.OUTCOME_COMPLETED)
    return min(run.members, key=lambda m: (order.index(_ending_of(m).outcome), m.ended_at))


def _ending_of(member: Member) -> wire.Ending:
    assert member.ending is not None
    return member.ending
