"""Interrupts preemptible jobs for a higher priority: as few as will do, the cheapest first."""

from gpuq_coordinator.rules.lifecycle import attempts
from gpuq_coordinator.rules.model.lanes import Lane
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler import placement
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_INTERRUPT


def make_room(state: State, now: float, lane: Lane, startable: int) -> bool:
    """Returns whether it has reserved nodes for the lane.

    `startable` is how many of the lane's jobs could start if workers were free.
    """
    if not any(priority < lane.needs.priority for priority in state.runs.preemptible):
        return False
    # Which lane a preemption serves is not stored in etcd. So after a restart, wait for any job
    # that is stopping on a worker that has not returned: it may be making room for this lane.
    for job_id in set().union(*state.runs.preemptible.values()):
        leads = (member.lead for member in state.runs[job_id].unfinished)
        if state.jobs[job_id].stop and any(w.grace_until > now and not w.connected for w in leads):
            return False
    if not lane.needs.is_one_worker:
        return _vacate_nodes(state, now, lane)
    if len(lane.vacating) < startable:
        _vacate_workers(state, now, lane, startable)
    return False


def _vacate_workers(state: State, now: float, lane: Lane, startable: int) -> None:
    target = lane.needs.target
    pool = state.workers.of_target(target) if target else state.workers.present
    able = [w for w in pool if w.on_gpu and w.usable and placement.may_use(state, lane, w)]
    for job, workers in _victims(state, lane, able):
        for worker in workers:
            if len(lane.vacating) >= startable:
                return
            _claim(state, now, lane, job, worker)


def _vacate_nodes(state: State, now: float, lane: Lane) -> bool:
    plans = []
    nodes = lane.reserved_nodes if lane.vacating else placement.nodes_for(state, lane.needs)
    for node in nodes:
        holder = state.workers.reservations.get(node)
        if holder is not None and holder is not lane and placement.outranks(holder, lane):
            continue
        able = placement.candidates(state, lane, node)
        if (plan := _plan(state, lane, able)) is not None:
            plans.append((sum(not job.stop for job, _ in plan), node, plan, able[0]))
    plans.sort(key=lambda option: option[:2])
    cheapest_first = ((worker, (node, plan)) for _, node, plan, worker in plans)
    if chosen := placement.first_of_one_network(cheapest_first, lane.needs.nodes):
        state.workers.reserve(lane, (node for node, _ in chosen))
        for job, workers in (victim for _, plan in chosen for victim in plan):
            for worker in workers:
                _claim(state, now, lane, job, worker)
    return bool(chosen)


def _plan(
    state: State, lane: Lane, candidates: list[Worker]
) -> list[tuple[JobRecord, list[Worker]]] | None:
    """The jobs to stop so that enough of one node's candidates are free, or None if that cannot be done."""
    free = [w for w in candidates if not w.on_gpu or w.vacated_for is lane]
    pinned = state.workers.get(lane.needs.target)
    victims = _victims(state, lane, candidates)
    victims.sort(key=lambda victim: pinned not in victim[1])
    plan = []
    for job, workers in victims:
        if len(free) >= lane.needs.team_size and pinned not in workers:
            break
        plan.append((job, workers))
        free += workers
    if len(free) < lane.needs.team_size or (pinned is not None and pinned not in free):
        return None
    # If a later victim has freed several GPUs, an earlier one may no longer be needed.
    spare = len(free) - lane.needs.team_size
    for job, workers in plan[::-1]:
        if len(workers) <= spare and pinned not in workers:
            plan.remove((job, workers))
            spare -= len(workers)
    return plan


def _victims(state: State, lane: Lane, pool: list[Worker]) -> list[tuple[JobRecord, list[Worker]]]:
    """The jobs on these workers that may give way, each with its workers.

    Jobs that are stopping anyway come first, then those of the lowest priority, then those that
    saved last.
    """
    found: dict[int, list[Worker]] = {}
    for worker in pool:
        if len(worker.on_gpu) != 1 or (worker.vacated_for is not None and worker.vacated_for.jobs):
            continue
        job = state.jobs[next(iter(worker.on_gpu))]
        yields = state.spec(job).preemptible and job.priority < lane.needs.priority
        # A job that is ahead in the same worker's line would only start there again.
        in_line = job.target == lane.needs.target in state.workers and job.id < lane.first
        if (job.stop or yields) and not in_line:
            found.setdefault(job.id, []).append(worker)
    victims = [(state.jobs[job_id], workers) for job_id, workers in found.items()]
    return sorted(victims, key=lambda v: (not v[0].stop, v[0].priority, -v[0].saved_at, -v[0].id))


def _claim(state: State, now: float, lane: Lane, job: JobRecord, worker: Worker) -> None:
    if job.id in worker.on_gpu:
        state.workers.vacate(worker, lane)
        why = f"preempted for job {lane.first}, of priority {lane.needs.priority}"
        attempts.request_stop(state, now, job, STOP_INTERRUPT, why)
