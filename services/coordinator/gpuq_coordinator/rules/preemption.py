"""Interrupts preemptible jobs for a higher priority: as few as will do, the cheapest first."""

from gpuq_coordinator.rules import attempts, fleet, placement
from gpuq_coordinator.rules.lanes import Lane
from gpuq_coordinator.rules.state import State, Worker
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_INTERRUPT


def make_room(state: State, now: float, lane: Lane, room: int) -> None:
    if not any(priority < lane.needs.priority for priority in state.preemptible):
        return
    # Claims are not stored, so after a restart the room may be in the making on a worker yet to return.
    for job_id in set().union(*state.preemptible.values()):
        lead = state.runs[job_id].workers[0]
        if state.jobs[job_id].stop and lead.spared_until > now and not lead.connected:
            return
    if lane.needs.gpus > 1:
        _vacate_node(state, now, lane)
    elif len(lane.claims) < room:
        _vacate_workers(state, now, lane, room)


def _vacate_workers(state: State, now: float, lane: Lane, room: int) -> None:
    target = lane.needs.target
    pool = state.workers_of(target) if target else state.present
    able = [w for w in pool if w.using and w.usable and placement.may_use(state, lane, w)]
    for job, workers in _victims(state, lane, able):
        for worker in workers:
            if len(lane.claims) >= room:
                return
            _claim(state, now, lane, job, worker)


def _vacate_node(state: State, now: float, lane: Lane) -> None:
    plans = []
    nodes = [lane.reserved_node] if lane.claims else placement.nodes_for(state, lane.needs)
    for node in nodes:
        holder = state.reservations.get(node)
        if holder not in (None, lane) and holder is not None and placement.outranks(holder, lane):
            continue
        if (plan := _plan(state, lane, placement.crew(state, lane, node))) is not None:
            plans.append((sum(not job.stop for job, _ in plan), node, plan))
    if plans:
        _, node, plan = min(plans, key=lambda option: option[:2])
        fleet.reserve(state, lane, node)
        for job, workers in plan:
            for worker in workers:
                _claim(state, now, lane, job, worker)


def _plan(
    state: State, lane: Lane, crew: list[Worker]
) -> list[tuple[JobRecord, list[Worker]]] | None:
    """The jobs to stop so that enough of this crew is free, or None if that cannot be done."""
    free = [w for w in crew if not w.using or w.claimed_by is lane]
    pinned = state.workers.get(lane.needs.target)
    victims = _victims(state, lane, crew)
    victims.sort(key=lambda victim: pinned not in victim[1])
    plan = []
    for job, workers in victims:
        if len(free) >= lane.needs.gpus and pinned not in workers:
            break
        plan.append((job, workers))
        free += workers
    if len(free) < lane.needs.gpus or (pinned is not None and pinned not in free):
        return None
    # A large victim taken late can make a small one taken early needless.
    spare = len(free) - lane.needs.gpus
    for job, workers in plan[::-1]:
        if len(workers) <= spare and pinned not in workers:
            plan.remove((job, workers))
            spare -= len(workers)
    return plan


def _victims(state: State, lane: Lane, pool: list[Worker]) -> list[tuple[JobRecord, list[Worker]]]:
    """Jobs that are stopping anyway come first; then the lowest priority, the freshest save."""
    found: dict[int, list[Worker]] = {}
    for worker in pool:
        if len(worker.using) != 1 or (worker.claimed_by is not None and worker.claimed_by.jobs):
            continue
        job = state.jobs[next(iter(worker.using))]
        yields = state.spec(job).preemptible and job.priority < lane.needs.priority
        # Requeued, it would be ahead in the same worker's line, and take its place back.
        in_line = job.target == lane.needs.target in state.workers and job.id < lane.jobs[0]
        if (job.stop or yields) and not in_line:
            found.setdefault(job.id, []).append(worker)
    victims = [(state.jobs[job_id], workers) for job_id, workers in found.items()]
    return sorted(victims, key=lambda v: (not v[0].stop, v[0].priority, -v[0].saved_at, -v[0].id))


def _claim(state: State, now: float, lane: Lane, job: JobRecord, worker: Worker) -> None:
    if job.id in worker.using:
        worker.claimed_by = lane
        lane.claims.add(worker.name)
        why = f"preempted for job {lane.jobs[0]}, of priority {lane.needs.priority}"
        attempts.request_stop(state, now, job, STOP_INTERRUPT, why)
