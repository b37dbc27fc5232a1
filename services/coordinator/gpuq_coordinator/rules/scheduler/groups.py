"""Places a job on several nodes of one network, and keeps nodes for it while it waits."""

from collections.abc import Iterable
from typing import TypeVar

from gpuq_coordinator.rules.model.lanes import Lane
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler import placement
from gpuq_sdk.contract.members import members_of

T = TypeVar("T")


def pick(state: State, lane: Lane) -> list[list[Worker]]:
    """Returns the workers of each rank, or none if no network has enough idle nodes."""
    job = state.jobs[lane.first]
    last = members_of(job.attempts[-1]) if job.attempts else []
    ranks = {
        state.workers[m.worker].node: i for i, m in enumerate(last) if m.worker in state.workers
    }
    teams = placement.idle_teams(state, lane)
    # The nodes of the last attempt have most of its checkpoint, though no report can say so.
    teams.sort(key=lambda team: team[0].node not in ranks or team[0].node == job.faulty_node)
    chosen = first_of_one_network(((team[0], team) for team in teams), lane.needs.nodes)
    # A node keeps its rank, and a new one takes a rank that has become free.
    staying = {ranks[team[0].node]: team for team in chosen if team[0].node in ranks}
    new = (team for team in chosen if team[0].node not in ranks)
    return [staying.get(rank) or next(new) for rank in range(len(chosen))]


def reserve(state: State, lane: Lane) -> None:
    """Reserves all the nodes that the job needs, or none. It prefers those with the most idle workers.

    A lane takes nodes only from lanes that it outranks, so the first lane in line always gets its own.
    """
    options = []
    for node in state.workers.nodes:
        holder = state.workers.reservations.get(node)
        may_take = holder is None or holder is lane or placement.outranks(lane, holder)
        if may_take and (able := placement.candidates(state, lane, node)):
            lacking = max(lane.needs.team_size - sum(map(state.workers.is_idle, able)), 0)
            options.append((lacking, holder is not lane, node, able[0]))
    ordered = ((worker, node) for *_, node, worker in sorted(options, key=lambda each: each[:3]))
    state.workers.reserve(lane, first_of_one_network(ordered, lane.needs.nodes))


def first_of_one_network(options: Iterable[tuple[Worker, T]], count: int) -> list[T]:
    """Takes the options, each with a worker of its node, until one network has `count`. Returns those."""
    by_network: dict[str, list[T]] = {}
    for worker, option in options:
        found = by_network.setdefault(worker.shape.network, [])
        found.append(option)
        if len(found) == count:
            return found
    return []
