"""--max-cost: holds the jobs of a submit once they have cost nearly that much."""

from gpuq_coordinator.rules.lifecycle import attempts, jobs, notices
from gpuq_coordinator.rules.model.records import Table, seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_sdk.contract.units import format_dollars
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_INTERRUPT

# The jobs are stopped while the limit still pays for this long, and for their last checkpoints.
STOP_SECONDS = 30


def review(state: State, now: float) -> None:
    committed = dict[Submission, float]()
    for job in (state.jobs[job_id] for job_id in state.runs):
        submission = state.submission(job)
        if submission.record.spec.max_cost and not submission.record.is_at_max_cost:
            spent = committed.get(submission, submission.record.spent)
            committed[submission] = spent + _cost_if_stopped(state, now, job)
            notices.note_cost(state, now, job, committed[submission])
    for submission, cost in committed.items():
        if cost >= submission.record.spec.max_cost:
            _hold(state, now, submission)


def change(state: State, now: float, submission: Submission, dollars: float) -> None:
    record = submission.record
    record.is_at_max_cost &= 0 < dollars <= record.spec.max_cost
    record.spec.max_cost = dollars
    state.touch(Table.SUBMISSIONS, record.id)
    if 0 < dollars <= record.spent:
        _hold(state, now, submission)
    else:
        jobs.update_submission(state, now, submission)


def _cost_if_stopped(state: State, now: float, job: JobRecord) -> float:
    attempt = job.attempts[-1]
    cost = state.supplier.checkpoint_cost(job)
    for share, member in zip(attempt.shares, state.runs[job.id].members, strict=False):
        seconds = (member.released_at or now + STOP_SECONDS) - seconds_of(attempt.started_at)
        cost += share.price * seconds / 3600 + share.traffic_cost
    return cost


def _hold(state: State, now: float, submission: Submission) -> None:
    submission.record.is_at_max_cost = True
    state.touch(Table.SUBMISSIONS, submission.record.id)
    jobs.update_submission(state, now, submission)
    why = f"its submit has reached its --max-cost of {format_dollars(submission.record.spec.max_cost)}"
    for job_id in sorted(submission.unfinished & state.runs.keys()):
        if not state.runs[job_id].released:
            attempts.request_stop(state, now, state.jobs[job_id], STOP_INTERRUPT, why)
