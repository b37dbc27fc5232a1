"""Gives idle workers to waiting jobs: by priority, then fair share, then submit order."""

from heapq import heapify, heappop, heappush

from gpuq_coordinator.rules.lifecycle import attempts
from gpuq_coordinator.rules.model.lanes import Lane
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler import placement, preemption


def schedule(state: State, now: float) -> None:
    """Starts every job that can start.

    A pass leaves no job that could start. So the next pass looks only at the lanes and the workers
    that have been *woken* since, by a change that concerns them.
    """
    while lanes := _take_woken(state):
        heap = [(rank(state, lane), lane) for lane in lanes]
        heapify(heap)
        while heap and (state.workers.idle or state.runs.preemptible or state.workers.reservations):
            ranked, lane = heappop(heap)
            if not lane.jobs:  # Its sweep has reached its --max-parallel meanwhile.
                continue
            # Each start changes its user's share, and with it the rank of that user's lanes.
            is_outdated = ranked != rank(state, lane)
            if (is_outdated or _serve(state, now, lane)) and lane.jobs:
                heappush(heap, (rank(state, lane), lane))
            # What a start or a reservation has woken must compete with the lanes still waiting.
            if state.workers.woken or any(woken is not lane for woken in state.lanes.woken):
                state.lanes.woken.update((waiting, None) for _, waiting in heap)
                break
            state.lanes.woken.pop(lane, None)


def _take_woken(state: State) -> list[Lane]:
    """The lanes that were woken, and those that a woken worker fits."""
    index = state.lanes
    lanes, index.woken = index.woken, {}
    # A busy worker matters only to the lanes that could preempt its job.
    offered = [
        w
        for w in state.workers.woken
        if state.workers.is_idle(w) or (state.runs.preemptible and w.on_gpu)
    ]
    state.workers.woken.clear()
    for shape in dict.fromkeys(worker.shape for worker in offered):
        lanes.update(index.by_shape[shape])
    if not index.by_target:
        return [lane for lane in lanes if lane.jobs]
    for worker in offered:
        lanes.update(index.by_target.get(worker.node, {}))
        # A multi-GPU job that is pinned to one worker also needs that worker's neighbours.
        for peer in state.workers.nodes[worker.node]:
            lanes.update(index.by_target.get(peer.name, {}))
    return [lane for lane in lanes if lane.jobs]


def rank(state: State, lane: Lane) -> tuple[int, int, int]:
    """The lane with the lowest rank is served first."""
    return -lane.needs.priority, state.runs.gpus_in_use[lane.needs.user], lane.first


def _serve(state: State, now: float, lane: Lane) -> bool:
    """Starts the lane's first job and returns True, or else does what it can to make room for it."""
    startable = placement.startable_count(state, lane)
    if not startable:
        state.workers.unreserve(lane)
        return False
    if state.workers.idle and (teams := placement.pick(state, lane)):
        attempts.open_attempt(state, now, state.jobs[lane.first], teams)
        return True
    if not all(placement.candidates(state, lane, node) for node in lane.reserved_nodes):
        state.workers.unreserve(lane)
    has_reserved = preemption.make_room(state, now, lane, startable)
    if lane.needs.is_group:
        # Only one of the two may choose the nodes, or each would undo the other's choice for ever.
        if not (has_reserved or (lane.vacating and lane.reserved_nodes)):
            _reserve_nodes(state, lane)
    elif lane.needs.gpus > 1 and not lane.reserved_nodes:
        _reserve_best_node(state, lane)
    return False


def _reserve_nodes(state: State, lane: Lane) -> None:
    """Reserves all the nodes that a group needs, or none. It prefers those with the most idle workers.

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
    state.workers.reserve(lane, placement.first_of_one_network(ordered, lane.needs.nodes))


def _reserve_best_node(state: State, lane: Lane) -> None:
    """Reserves the node with the most idle GPUs, so that small jobs cannot starve this lane."""
    best = ""
    most_idle = 0
    for node in placement.nodes_with_idle_workers(state, lane):
        holder = state.workers.reservations.get(node)
        if holder is None or placement.outranks(lane, holder):
            idle = sum(
                state.workers.is_idle(worker) for worker in placement.candidates(state, lane, node)
            )
            if idle > most_idle:
                best = node
                most_idle = idle
    if best:
        state.workers.reserve(lane, [best])
