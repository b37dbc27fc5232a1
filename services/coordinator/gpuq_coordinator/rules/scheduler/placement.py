"""Which workers a lane's first job may have, and which of them is best."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from gpuq_coordinator.rules.model import requirements, snapshots
from gpuq_coordinator.rules.model.lanes import Lane, Needs
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.members import members_of

T = TypeVar("T")
Team = list[Worker]
"""The workers that a job gets on one node. The first of them runs it."""
Skip = Callable[[Worker], bool]


def pick(state: State, lane: Lane) -> list[Team]:
    """Returns a team for each rank of the lane's first job, or none if too few workers are idle."""
    options = ((team[0], team) for team in idle_teams(state, lane))
    chosen = first_of_one_network(options, lane.needs.nodes)
    # A node keeps its rank, and a new one takes a rank that has become free.
    ranks = _last_ranks(state, lane)
    staying = {ranks[team[0].node]: team for team in chosen if team[0].node in ranks}
    new = (team for team in chosen if team[0].node not in ranks)
    return [staying.get(rank) or next(new) for rank in range(len(chosen))]


def idle_teams(state: State, lane: Lane, skip: Skip = lambda worker: False) -> Iterator[Team]:
    """The teams that the lane's first job could get now, the best first."""
    # One worker is found without a look at every node, which keeps most placements cheap.
    search = _idle_workers if lane.needs.is_one_worker else _idle_nodes
    return search(state, lane, skip)


def first_of_one_network(options: Iterable[tuple[Worker, T]], count: int) -> list[T]:
    """Takes the options, each with a worker of its node, until one network has `count`. Returns those."""
    by_network: dict[str, list[T]] = {}
    for worker, option in options:
        found = by_network.setdefault(worker.shape.network, [])
        found.append(option)
        if len(found) == count:
            return found
    return []


def startable_count(state: State, lane: Lane) -> int:
    """How many of the lane's jobs could start now if workers were free."""
    if (worker := state.workers.get(lane.needs.target)) is None:
        return len(lane.jobs)
    return 1 if first_in_line(state, worker) == lane.first else 0


def first_in_line(state: State, worker: Worker) -> int:
    """The earliest queued job pinned to this worker. One that can never run there blocks nobody."""
    line = state.queue.pinned.get(worker.name)
    passed = 0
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
        if state.jobs[job_id].target == worker.name and state.runs[job_id].is_out_of_touch:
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
    if len(able) < needs.team_size or (pinned is not None and pinned not in able):
        return []
    return able


def may_use(state: State, lane: Lane, worker: Worker) -> bool:
    """The worker fits, and is not being kept for a larger job that comes first."""
    if not worker.fits(lane.needs):
        return False
    holder = state.workers.reservations.get(worker.node)
    if holder is None or holder is lane or not worker.fits(holder.needs):
        return True
    if holder.needs.is_group:
        # A job on several nodes may wait with more idle workers here than it needs.
        own = (w for w in state.workers.nodes[worker.node] if w.fits(holder.needs))
        if sum(map(state.workers.is_idle, own)) >= holder.needs.team_size + lane.needs.team_size:
            return True
    return outranks(lane, holder)


def outranks(lane: Lane, other: Lane) -> bool:
    # Fair share is left out: it changes with every start, and a reservation must hold.
    return (-lane.needs.priority, lane.first) < (-other.needs.priority, other.first)


def _is_last_resort(state: State, lane: Lane, worker: Worker) -> bool:
    """Whether the node's fault ended the job's last attempt, another of its workers has just fallen
    silent, or the paths in the job's saves could not be made to lead to its folder there.
    """
    job = state.jobs[lane.first]
    if worker.node == job.faulty_node or worker.node in state.workers.doubted_nodes:
        return True
    if not (only_folder := worker.record.info.only_jobs_folder) or lane.needs.image:
        return False
    best = snapshots.restores_of(state, job)[:1]
    return any(snapshot.jobs_folder not in ("", only_folder) for _, snapshot in best)


def _bytes_held(state: State, lane: Lane) -> dict[Worker, int]:
    """How many of the bytes that the first job must download each worker's node has already."""
    job = state.jobs[lane.first]
    holders = state.workers.holders
    successor = state.workers.sent_ahead.get(job.id)
    if not holders and successor is None:
        return {}
    wanted = snapshots.to_fetch(state, job)
    held = Counter[Worker]()
    for snapshot in wanted:
        held.update(dict.fromkeys(holders.get(snapshot.digest, ()), snapshot.bytes))
    if job.checkpoints and snapshots.restores_of(state, job):
        # Another of the job's snapshots is taken to lack only what the best one had to upload.
        best = wanted[0]
        others = snapshots.snapshots_of(job)
        older = set().union(*(holders.get(each.digest, ()) for each in others))
        unchanged = max(best.bytes - best.uploaded_bytes, 0)
        held.update(dict.fromkeys(older - holders.get(best.digest, set()), unchanged))
    if successor is not None:
        # It reports a snapshot only once it has all of it, and reports no environment. So it comes
        # before every node but one that has everything.
        held[successor] = max(held[successor], sum(each.bytes for each in wanted) - 1, 1)
    return held


def _by_preference(state: State, lane: Lane) -> Iterator[Worker]:
    if lane.needs.target:
        idle = list(filter(state.workers.is_idle, state.workers.of_target(lane.needs.target)))
        held = _bytes_held(state, lane) if len(idle) > 1 else {}
        yield from sorted(idle, key=lambda worker: (-held.get(worker, 0), worker.shape))
        return
    shapes = [shape for shape in lane.shapes if shape in state.workers.idle]
    if not shapes:
        return
    # Cached bytes can justify a larger GPU, but not a worker without a GPU, with a review or for rent.
    best = shapes[0]
    held = _bytes_held(state, lane)
    near = [
        worker
        for worker, size in held.items()
        if size
        and state.workers.is_idle(worker)
        and (worker.shape.cpu_only, worker.shape.reviewed) == (best.cpu_only, best.reviewed)
        and worker.shape.is_rented == best.is_rented
    ]
    # Among equals, the job's own successor comes first, and another job's last.
    yield from sorted(
        near,
        key=lambda w: (-held[w], w.next_job != lane.first, bool(w.next_job), w.shape, w.name),
    )
    for shape in shapes:
        yield from state.workers.idle[shape]


def nodes_with_idle_workers(state: State, lane: Lane) -> Iterable[str]:
    if lane.needs.target:
        return nodes_for(state, lane.needs)
    return dict.fromkeys(w.node for shape in lane.shapes for w in state.workers.idle.get(shape, ()))


def _idle_workers(state: State, lane: Lane, skip: Skip) -> Iterator[Team]:
    last_resorts = []
    for worker in _by_preference(state, lane):
        if not state.workers.is_idle(worker) or not may_use(state, lane, worker) or skip(worker):
            continue
        if not lane.needs.target and _is_last_resort(state, lane, worker):
            last_resorts.append([worker])
        else:
            yield [worker]
    yield from last_resorts


def _idle_nodes(state: State, lane: Lane, skip: Skip) -> Iterator[Team]:
    needs = lane.needs
    held = _bytes_held(state, lane)
    # The nodes of a group's last attempt have most of its checkpoint, though no report can say so.
    familiar = _last_ranks(state, lane).keys() - {state.jobs[lane.first].faulty_node}
    options = []
    for node in nodes_with_idle_workers(state, lane):
        able = candidates(state, lane, node)
        idle = [worker for worker in able if state.workers.is_idle(worker) and not skip(worker)]
        idle.sort(key=lambda w: (w.name != needs.target, w.shape, w.record.info.gpu.index))
        if len(idle) < needs.team_size:
            continue
        if needs.target in state.workers and idle[0].name != needs.target:
            continue
        team = idle[: needs.team_size]
        preference = (
            needs.is_group and node not in familiar,
            _is_last_resort(state, lane, team[0]),
            team[-1].shape.reviewed,
            team[-1].shape.is_rented,
            -max(held.get(worker, 0) for worker in idle),
            team[-1].shape,
            len(idle),  # Filling the fullest node keeps whole nodes free for larger jobs.
            node,
        )
        # Only the first worker's owner reviews the job, so a worker that requires approval goes first.
        options.append((preference, sorted(team, key=lambda worker: not worker.shape.reviewed)))
    return (team for _, team in sorted(options, key=lambda option: option[0]))


def _last_ranks(state: State, lane: Lane) -> dict[str, int]:
    """The rank that each node had in the last attempt of the lane's first job."""
    attempts = state.jobs[lane.first].attempts
    leads = (
        [state.workers.get(each.worker) for each in members_of(attempts[-1])] if attempts else []
    )
    return {lead.node: rank for rank, lead in enumerate(leads) if lead is not None}
