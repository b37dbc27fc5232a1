"""Gives idle workers to waiting jobs: by priority, then fair share, then submit order."""

from heapq import heapify, heappop, heappush

from gpuq_coordinator.rules import attempts, fleet, placement, preemption
from gpuq_coordinator.rules.lanes import Lane
from gpuq_coordinator.rules.state import State


def schedule(state: State, now: float) -> None:
    """After a pass nothing can start, so the next need only look at what has woken since."""
    while lanes := _take_woken(state):
        heap = [(rank(state, lane), lane) for lane in lanes]
        heapify(heap)
        while heap and (state.idle or state.preemptible or state.reservations):
            ranked, lane = heappop(heap)
            if not lane.jobs:  # Its sweep has reached its --max-parallel meanwhile.
                continue
            # Each start changes its user's share, and with it the rank of that user's lanes.
            again = ranked != rank(state, lane) or _serve(state, now, lane)
            if again and lane.jobs:
                heappush(heap, (rank(state, lane), lane))
            # What a start or a reservation has woken must compete with the lanes still waiting.
            if state.woken or any(woken is not lane for woken in state.lanes.woken):
                state.lanes.woken.update((waiting, None) for _, waiting in heap)
                break
            state.lanes.woken.pop(lane, None)


def _take_woken(state: State) -> list[Lane]:
    index = state.lanes
    lanes, index.woken = index.woken, {}
    # A busy worker matters only to the lanes that could preempt its job.
    offered = [w for w in state.woken if state.is_idle(w) or (state.preemptible and w.using)]
    state.woken.clear()
    for kind in dict.fromkeys(worker.kind for worker in offered):
        lanes.update(index.by_kind[kind])
    for worker in offered if index.by_target else ():
        lanes.update(index.by_target.get(worker.node, {}))
        # A multi-GPU job that is pinned to one worker also needs that worker's neighbours.
        for peer in state.nodes[worker.node]:
            lanes.update(index.by_target.get(peer.name, {}))
    return [lane for lane in lanes if lane.jobs]


def rank(state: State, lane: Lane) -> tuple[int, int, int]:
    return -lane.needs.priority, state.gpus_in_use[lane.needs.user], lane.jobs[0]


def _serve(state: State, now: float, lane: Lane) -> bool:
    """Starts the lane's first job, or else does what it can to make room for it."""
    room = placement.room(state, lane)
    if room <= 0:
        fleet.unreserve(state, lane)
        return False
    if team := placement.pick(state, lane) if state.idle else None:
        attempts.open_attempt(state, now, state.jobs[lane.jobs[0]], team)
        return True
    if lane.reserved_node and not placement.crew(state, lane, lane.reserved_node):
        fleet.unreserve(state, lane)
    preemption.make_room(state, now, lane, room)
    if lane.needs.gpus > 1 and not lane.reserved_node:
        _reserve_best_node(state, lane)
    return False


def _reserve_best_node(state: State, lane: Lane) -> None:
    """Keeps the node that is nearest to having enough idle GPUs, so small jobs cannot starve it."""
    best, most_idle = "", 0
    for node in placement.idle_nodes(state, lane):
        holder = state.reservations.get(node)
        if holder is None or placement.outranks(lane, holder):
            idle = sum(state.is_idle(worker) for worker in placement.crew(state, lane, node))
            if idle > most_idle:
                best, most_idle = node, idle
    if best:
        fleet.reserve(state, lane, best)
