"""Which workers a lane's first job may have, and which of them is best."""

from collections.abc import Iterable, Iterator

from gpuq_coordinator.rules import jobs, outputs
from gpuq_coordinator.rules.lanes import Lane, Needs
from gpuq_coordinator.rules.state import State, Worker


def pick(state: State, lane: Lane) -> list[Worker]:
    """The idle workers that the first job should start on, the one that runs it first."""
    needs = lane.needs
    if needs.gpus > 1:
        return _pick_team(state, lane)
    if needs.target:
        idle = [w for w in state.workers_of(needs.target) if _is_free_for(state, lane, w)]
        return [min(idle, key=lambda worker: worker.kind)] if idle else []
    job = state.jobs[lane.jobs[0]]
    fallback: list[Worker] = []
    for worker in _by_preference(state, lane):
        if _is_free_for(state, lane, worker):
            if worker.node != job.faulty_node:
                return [worker]
            fallback = fallback or [worker]
    return fallback


def room(state: State, lane: Lane) -> int:
    """How many of the lane's jobs could start now if workers were free."""
    needs, count = lane.needs, len(lane.jobs)
    if needs.target in state.workers:
        count = int(first_in_line(state, state.workers[needs.target]) == lane.jobs[0])
    return count


def first_in_line(state: State, worker: Worker) -> int:
    """The earliest queued job pinned to this worker. One that can never run there blocks nobody."""
    line, passed = state.lines.get(worker.name), 0
    while line and (job_id := next(line.irange(passed + 1), 0)):
        needs = jobs.needs_of(state, state.jobs[job_id])
        peers = sum(peer.suits(needs) for peer in state.nodes[worker.node])
        if worker.fits(needs) and peers >= needs.gpus:
            return min([job_id, *_on_their_way(state, worker)])
        # A sweep's other jobs fit no better, so pass it in one step.
        record = state.submission(state.jobs[job_id]).record
        passed = job_id if needs.rejected_by or needs.classes else record.id + record.count - 1
    return 0


def _on_their_way(state: State, worker: Worker) -> Iterator[int]:
    """Jobs moved to this worker from one that is out of touch, which are about to be requeued."""
    for job_id in state.moved:
        if state.jobs[job_id].target == worker.name and not state.runs[job_id].workers[0].connected:
            yield job_id


def nodes_for(state: State, needs: Needs) -> Iterable[str]:
    if needs.target:
        return [worker.node for worker in state.workers_of(needs.target)[:1]]
    return state.nodes


def crew(state: State, lane: Lane, node: str) -> list[Worker]:
    """The workers of a node that the lane could use once free, or none if they are too few."""
    needs = lane.needs
    able = [w for w in state.nodes.get(node, ()) if w.usable and may_use(state, lane, w)]
    pinned = state.workers.get(needs.target)
    if len(able) < needs.gpus or (pinned is not None and pinned not in able):
        return []
    return able


def may_use(state: State, lane: Lane, worker: Worker) -> bool:
    """The worker fits, and is not being kept for a multi-GPU job that comes first."""
    if not worker.fits(lane.needs):
        return False
    holder = state.reservations.get(worker.node)
    if holder is None or holder is lane or not worker.fits(holder.needs):
        return True
    return outranks(lane, holder)


def outranks(lane: Lane, other: Lane) -> bool:
    # Fair share is left out: it changes with every start, and a reservation must hold.
    return (-lane.needs.priority, lane.jobs[0]) < (-other.needs.priority, other.jobs[0])


def _is_free_for(state: State, lane: Lane, worker: Worker) -> bool:
    return state.is_idle(worker) and may_use(state, lane, worker)


def _holders(state: State, lane: Lane) -> set[Worker]:
    """The workers that have the first job's largest input."""
    if not state.holders:
        return set()
    inputs = outputs.inputs_of(state, state.jobs[lane.jobs[0]]).values()
    largest = max((snapshot for _, snapshot in inputs), key=lambda s: s.bytes, default=None)
    return state.holders.get(largest.digest, set()) if largest is not None else set()


def _by_preference(state: State, lane: Lane) -> Iterator[Worker]:
    kinds = [kind for kind in lane.kinds if kind in state.idle]
    if not kinds:
        return
    # A cached input is worth a larger GPU, but not going without one, or through a review.
    near = [
        worker
        for worker in _holders(state, lane)
        if state.is_idle(worker) and worker.kind[:2] == kinds[0][:2]
    ]
    yield from sorted(near, key=lambda worker: (worker.kind, worker.name))
    for kind in kinds:
        yield from state.idle[kind]


def idle_nodes(state: State, lane: Lane) -> Iterable[str]:
    """The nodes on which some worker that fits is idle."""
    if lane.needs.target:
        return nodes_for(state, lane.needs)
    return dict.fromkeys(w.node for kind in lane.kinds for w in state.idle.get(kind, ()))


def _pick_team(state: State, lane: Lane) -> list[Worker]:
    needs, holders = lane.needs, _holders(state, lane)
    faulty = state.jobs[lane.jobs[0]].faulty_node
    options = []
    for node in idle_nodes(state, lane):
        idle = [worker for worker in crew(state, lane, node) if state.is_idle(worker)]
        idle.sort(key=lambda w: (w.name != needs.target, w.kind, w.record.info.gpu.index))
        if len(idle) < needs.gpus or (
            needs.target in state.workers and idle[0].name != needs.target
        ):
            continue
        team = idle[: needs.gpus]
        # Among equals, fill the fullest node, which keeps whole nodes free for larger jobs.
        rank = (node == faulty, holders.isdisjoint(idle), team[-1].kind, len(idle), node)
        options.append((rank, team))
    if not options:
        return []
    team = min(options, key=lambda option: option[0])[1]
    # The first worker's owner reviews the job, so one who wants to must be the first.
    return sorted(team, key=lambda worker: not worker.record.info.approval_timeout_seconds)
