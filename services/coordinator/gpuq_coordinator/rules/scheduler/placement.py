"""Which workers a lane's first job may have, and which of them is best."""

from collections.abc import Iterable, Iterator

from gpuq_coordinator.rules.model import requirements, snapshots
from gpuq_coordinator.rules.model.lanes import Lane, Needs
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker


def pick(state: State, lane: Lane) -> list[Worker]:
    """Returns the idle workers for the lane's first job. The first of them is to run the job."""
    needs = lane.needs
    if needs.gpus > 1:
        return _pick_team(state, lane)
    if needs.target:
        idle = [w for w in state.workers.of_target(needs.target) if _is_free_for(state, lane, w)]
        return [min(idle, key=lambda worker: worker.shape)] if idle else []
    job = state.jobs[lane.jobs[0]]
    fallback: list[Worker] = []
    for worker in _by_preference(state, lane):
        if _is_free_for(state, lane, worker):
            if worker.node != job.faulty_node:
                return [worker]
            fallback = fallback or [worker]
    return fallback


def startable_count(state: State, lane: Lane) -> int:
    """How many of the lane's jobs could start now if workers were free."""
    if (worker := state.workers.get(lane.needs.target)) is None:
        return len(lane.jobs)
    return 1 if first_in_line(state, worker) == lane.jobs[0] else 0


def first_in_line(state: State, worker: Worker) -> int:
    """The earliest queued job pinned to this worker. One that can never run there blocks nobody."""
    line, passed = state.queue.pinned.get(worker.name), 0
    while line and (job_id := next(line.irange(passed + 1), 0)):
        needs = requirements.needs_of(state, state.jobs[job_id])
        peers = sum(peer.suits(needs) for peer in state.workers.nodes[worker.node])
        if worker.fits(needs) and peers >= needs.gpus:
            return min([job_id, *_on_their_way(state, worker)])
        # A sweep's other jobs fit no better, so pass it in one step.
        record = state.submission(state.jobs[job_id]).record
        passed = job_id if needs.rejected_by or needs.classes else record.id + record.count - 1
    return 0


def _on_their_way(state: State, worker: Worker) -> Iterator[int]:
    """Jobs moved to this worker from one that is out of touch, which are about to be requeued."""
    for job_id in state.runs.moved:
        if state.jobs[job_id].target == worker.name and not state.runs[job_id].workers[0].connected:
            yield job_id


def nodes_for(state: State, needs: Needs) -> Iterable[str]:
    if needs.target:
        return [worker.node for worker in state.workers.of_target(needs.target)[:1]]
    return state.workers.nodes


def candidates(state: State, lane: Lane, node: str) -> list[Worker]:
    """The workers of a node that the lane could use once free, or none if they are too few."""
    needs = lane.needs
    able = [w for w in state.workers.nodes.get(node, ()) if w.usable and may_use(state, lane, w)]
    pinned = state.workers.get(needs.target)
    if len(able) < needs.gpus or (pinned is not None and pinned not in able):
        return []
    return able


def may_use(state: State, lane: Lane, worker: Worker) -> bool:
    """The worker fits, and is not being kept for a multi-GPU job that comes first."""
    if not worker.fits(lane.needs):
        return False
    holder = state.workers.reservations.get(worker.node)
    if holder is None or holder is lane or not worker.fits(holder.needs):
        return True
    return outranks(lane, holder)


def outranks(lane: Lane, other: Lane) -> bool:
    # Fair share is left out: it changes with every start, and a reservation must hold.
    return (-lane.needs.priority, lane.jobs[0]) < (-other.needs.priority, other.jobs[0])


def _is_free_for(state: State, lane: Lane, worker: Worker) -> bool:
    return state.workers.is_idle(worker) and may_use(state, lane, worker)


def _holders(state: State, lane: Lane) -> set[Worker]:
    """The workers that have the first job's largest input."""
    if not state.workers.holders:
        return set()
    inputs = snapshots.inputs_of(state, state.jobs[lane.jobs[0]]).values()
    largest = max((snapshot for _, snapshot in inputs), key=lambda s: s.bytes, default=None)
    return state.workers.holders.get(largest.digest, set()) if largest is not None else set()


def _by_preference(state: State, lane: Lane) -> Iterator[Worker]:
    shapes = [shape for shape in lane.shapes if shape in state.workers.idle]
    if not shapes:
        return
    # A cached input can justify a larger GPU, but not a worker without a GPU or with a review.
    best = shapes[0]
    near = [
        worker
        for worker in _holders(state, lane)
        if state.workers.is_idle(worker)
        and (worker.shape.cpu_only, worker.shape.reviewed) == (best.cpu_only, best.reviewed)
    ]
    yield from sorted(near, key=lambda worker: (worker.shape, worker.name))
    for shape in shapes:
        yield from state.workers.idle[shape]


def idle_nodes(state: State, lane: Lane) -> Iterable[str]:
    """The nodes on which some worker that fits is idle."""
    if lane.needs.target:
        return nodes_for(state, lane.needs)
    return dict.fromkeys(w.node for shape in lane.shapes for w in state.workers.idle.get(shape, ()))


def _pick_team(state: State, lane: Lane) -> list[Worker]:
    needs, holders = lane.needs, _holders(state, lane)
    faulty = state.jobs[lane.jobs[0]].faulty_node
    options = []
    for node in idle_nodes(state, lane):
        idle = [worker for worker in candidates(state, lane, node) if state.workers.is_idle(worker)]
        idle.sort(key=lambda w: (w.name != needs.target, w.shape, w.record.info.gpu.index))
        if len(idle) < needs.gpus or (
            needs.target in state.workers and idle[0].name != needs.target
        ):
            continue
        team = idle[: needs.gpus]
        # Among equals, fill the fullest node, which keeps whole nodes free for larger jobs.
        rank = (node == faulty, holders.isdisjoint(idle), team[-1].shape, len(idle), node)
        options.append((rank, team))
    if not options:
        return []
    team = min(options, key=lambda option: option[0])[1]
    # Only the first worker's owner reviews the job, so a worker that requires approval goes first.
    return sorted(team, key=lambda worker: not worker.record.info.approval_timeout_seconds)
