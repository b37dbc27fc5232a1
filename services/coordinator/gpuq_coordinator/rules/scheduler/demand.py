"""Tells which waiting jobs would have no worker, even once the workers on their way are there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from gpuq_coordinator.rules.lifecycle import jobs
from gpuq_coordinator.rules.model import requirements
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler.assign import rank
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_INTERRUPT


class Wanted(NamedTuple):
    """Jobs with equal needs that would have no worker."""

    needs: Needs
    jobs: int
    first: JobRecord


Demand = list[Wanted]
"""In the order in which they are served."""


@dataclass
class Spare:
    """Workers of one node that have no job, and are expected to be ready soon."""

    fits: Callable[[Needs], bool]
    count: int
    network: str


def unserved(state: State, supplied: Iterable[Spare]) -> Demand:
    """`supplied` are the spare workers of the supplier's nodes."""
    lanes = [lane for needs, lane in state.lanes.by_needs.items() if not needs.target]
    moving = leaving_jobs(state)
    if not (lanes or moving):
        return []
    spares = [spare for spare in chain(supplied, _returning(state)) if spare.count > 0]
    found = []
    idle = list(_idle(state)) if moving else []
    for needs, leaving in moving.items():
        if (left := _serve(needs, len(leaving), [*idle, *spares])) > 0:
            found.append(Wanted(needs, left, leaving[-left]))
    for lane in sorted(lanes, key=partial(rank, state)):
        needs = lane.needs
        count = len(lane.jobs) - len(lane.vacating) // (needs.team_size * needs.nodes)
        if (left := _serve(needs, count, spares)) > 0:
            found.append(Wanted(needs, left, state.jobs[lane.jobs[count - left]]))
    return found


def leaving_jobs(state: State) -> dict[Needs, list[JobRecord]]:
    """The jobs that are being stopped because their node is going, and will then need another."""
    found: dict[Needs, list[JobRecord]] = {}
    for job_id in sorted(state.runs.stopping):
        job = state.jobs[job_id]
        record = state.submission(job).record
        runs_again = not (record.spec.no_requeue or record.is_at_max_cost)
        is_going = any(each.leaving or each.drained for each in state.runs[job_id].workers)
        if job.stop == STOP_INTERRUPT and runs_again and is_going and not job.target:
            found.setdefault(requirements.needs_of(state, job), []).append(job)
    return found


def _idle(state: State) -> Iterator[Spare]:
    """The cluster's own idle workers, and those that a job on several nodes is about to leave."""
    for node, workers in state.workers.nodes.items():
        free = [
            each
            for each in workers
            if (state.workers.is_idle(each) and not state.supplier.owns(node))
            or (each.usable and each.on_gpu and each.on_gpu <= state.runs.stopping)
        ]
        if free:
            yield Spare(free[0].suits, len(free), free[0].shape.network)


def _serve(needs: Needs, jobs: int, spares: list[Spare]) -> int:
    """Takes spare workers for as many of the jobs as it can, and returns how many are left."""
    by_network: dict[str, list[Spare]] = {}
    for spare in spares:
        if jobs <= 0 or spare.count < needs.team_size or not spare.fits(needs):
            continue
        group = by_network.setdefault(spare.network, [])
        group.append(spare)
        if len(group) == needs.nodes:
            served = min(jobs, *(each.count // needs.team_size for each in group))
            jobs -= served
            for each in group:
                each.count -= served * needs.team_size
            group[:] = [each for each in group if each.count >= needs.team_size]
    return jobs


def _returning(state: State) -> Iterator[Spare]:
    """After a fail-over or an upgrade, the cluster's own workers take a moment to connect again."""
    for node, workers in state.workers.nodes.items():
        away = [w for w in workers if not (w.connected or w.lost or w.on_gpu or w.drained)]
        if away and not state.supplier.owns(node):
            yield Spare(away[0].suits, len(away), away[0].shape.network)


def forget_bad_luck(state: State, now: float, needs: Needs) -> None:
    """Has a lane's jobs take machines that can be interrupted again."""
    waiting = list(state.lanes.by_needs[needs].jobs)
    for job in (state.jobs[job_id] for job_id in waiting):
        job.lost_rentals = 0
        state.save(job)
    jobs.update_needs(state, now, waiting)
