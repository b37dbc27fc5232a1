"""Chooses an idle worker to prepare a job that is likely to lose its node, while the job still runs.

The successor is only a guess. No attempt is opened and no GPU is held for it, and the worker takes any
other job that comes. If the job does move, placement prefers its successor.
"""

from enum import Enum, auto

from sortedcontainers import SortedList

from gpuq_coordinator.rules.model import requirements, snapshots
from gpuq_coordinator.rules.model.lanes import Lane
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Run
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler import placement
from gpuq_sdk.v1.job_pb2 import JOB_STATE_RUNNING
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL, STOP_INTERRUPT

RETRY_SECONDS = 1.0


class Risk(Enum):
    """Why a job may need another worker."""

    DRAINED = auto()
    """Its node is drained, but it may finish there. That can take days, so it is warmed only once."""
    MOVING = auto()
    """It has been asked to stop, or one of its workers is late."""


def plan(state: State, now: float) -> None:
    for job_id, run in state.runs.items():
        if risk := _risk(state, job_id, run):
            _provide(state, now, state.jobs[job_id], run, risk)
        elif run.warmed_for is not None:
            run.warmed_for = None
            state.workers.recall_sent_ahead(job_id)


def _risk(state: State, job_id: int, run: Run) -> Risk | None:
    job = state.jobs[job_id]
    if job.stop == STOP_INTERRUPT or any(worker.late for worker in run.workers):
        risk = Risk.MOVING
    elif not run.released and any(worker.drained for worker in run.workers):
        risk = Risk.DRAINED
    else:
        return None
    can_move = job.state == JOB_STATE_RUNNING and not state.spec(job).no_requeue
    return risk if can_move and job.stop != STOP_CANCEL else None


def _provide(state: State, now: float, job: JobRecord, run: Run, risk: Risk) -> None:
    successor = state.workers.sent_ahead.get(job.id)
    need = (risk, bool(job.checkpoints))
    if successor is not None and successor.next_job == job.id:
        if run.warmed_for != need:  # It is sent the checkpoint that is the newest by now.
            run.warmed_for = need
            state.dispatch(successor.name)
        return
    is_done = risk is Risk.DRAINED and run.warmed_for == need
    if is_done or not state.workers.idle or now < run.successor_due_at:
        return
    run.successor_due_at = now + RETRY_SECONDS
    if _has_anything_to_prepare(state, job) and (worker := _choose(state, job)):
        run.warmed_for = need
        state.workers.send_ahead(worker, job.id)


def _has_anything_to_prepare(state: State, job: JobRecord) -> bool:
    spec = state.spec(job)
    environment = spec.image or spec.requirements or spec.requirements_file
    return bool(environment or snapshots.to_fetch(state, job))


def _choose(state: State, job: JobRecord) -> Worker | None:
    """The worker that would get the job now, among those that prepare no other."""
    needs = requirements.needs_of(state, job)
    members = state.runs[job.id].members
    own_nodes = {member.lead.node for member in members}
    network = members[0].lead.shape.network

    def skip(worker: Worker) -> bool:
        """A job on several nodes needs one more node of its network."""
        is_no_use = needs.is_group and (worker.node in own_nodes or worker.shape.network != network)
        return bool(worker.next_job) or is_no_use

    shapes = sorted(shape for shape in state.workers.idle if needs.met_by(shape))
    lane = Lane(needs, SortedList([job.id]), job.id, [] if needs.target else shapes)
    team = next(placement.idle_teams(state, lane, skip), [])
    if not team or team[0].shape.reviewed or team[0].node in state.workers.doubted_nodes:
        return None
    return team[0]
