"""Tells which waiting jobs would have no worker, even once the workers on their way are there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler.assign import rank

Demand = list[tuple[Needs, int]]
"""How many jobs of each lane would have no worker, in the order in which the lanes are served."""


@dataclass
class Spare:
    """Workers of one node that have no job, and are expected to be ready soon."""

    fits: Callable[[Needs], bool]
    count: int
    network: str


def unserved(state: State, supplied: Iterable[Spare]) -> Demand:
    """`supplied` are the spare workers of the supplier's nodes."""
    lanes = [lane for needs, lane in state.lanes.by_needs.items() if not needs.target]
    if not lanes:
        return []
    spares = [spare for spare in chain(supplied, _returning(state)) if spare.count > 0]
    found = []
    for lane in sorted(lanes, key=partial(rank, state)):
        needs = lane.needs
        jobs = len(lane.jobs) - len(lane.vacating) // (needs.team_size * needs.nodes)
        if (left := _serve(needs, jobs, spares)) > 0:
            found.append((needs, left))
    return found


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
