"""Workers and tokens as callers see them."""

from collections.abc import Iterable

from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.views import reasons
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import fleet_service_pb2 as api

MAX_PAGE = 1000


def describe_worker(state: State, now: float, worker: Worker) -> fleet_pb2.Worker:
    view = fleet_pb2.Worker(
        info=worker.record.info,
        readings=worker.readings,
        has_left=worker.lost and worker.record.left,
        job_id=max(worker.on_gpu, default=0),
        pinned_jobs=len(state.queue.pinned.get(worker.name, ())),
        node_pinned_jobs=len(state.queue.pinned.get(worker.node, ())),
    )
    view.info.classes[:] = worker.shape.classes
    view.state, view.message = worker_state(now, worker)
    if view.state == fleet_pb2.WORKER_STATE_IDLE and worker.next_job and not view.message:
        wanted = snapshots.to_fetch(state, state.jobs[worker.next_job])
        is_ready = all(each.digest in worker.cached for each in wanted)
        view.message = f"{'has' if is_ready else 'is fetching'} the files of job {worker.next_job}"
    set_time(view.heartbeat_at, worker.heard_at)
    if upgrade := _upgrade_of(worker):
        view.upgrade.CopyFrom(upgrade)
    return view


def describe_node(state: State, now: float, node: str) -> list[fleet_pb2.Worker]:
    return [describe_worker(state, now, each) for each in state.workers.nodes.get(node, ())]


def _upgrade_of(worker: Worker) -> fleet_pb2.Upgrade | None:
    request = worker.upgrade_request
    if worker.lost:
        return None
    if request and (why := worker.why_not_upgradable):
        return fleet_pb2.Upgrade(request_id=request, message=why, failed=True)
    if request and (worker.upgrade is None or worker.upgrade.failed):
        return fleet_pb2.Upgrade(request_id=request, message="being asked to upgrade")
    return worker.upgrade


def worker_state(now: float, worker: Worker) -> tuple[fleet_pb2.WorkerState.ValueType, str]:
    if worker.lost:
        silence = f"silent for {format_duration(now - worker.heard_at)}"
        return fleet_pb2.WORKER_STATE_LOST, "shut down" if worker.record.left else silence
    if worker.drained or worker.leaving:
        if worker.holding or worker.discarding:
            return fleet_pb2.WORKER_STATE_DRAINING, ""
        return fleet_pb2.WORKER_STATE_DRAINED, ""
    if worker.unhealthy:
        return fleet_pb2.WORKER_STATE_UNHEALTHY, worker.unhealthy
    if worker.on_gpu:
        return fleet_pb2.WORKER_STATE_BUSY, "" if worker.connected else "not connected"
    if not worker.connected:
        return fleet_pb2.WORKER_STATE_UNHEALTHY, "not connected"
    if worker.quarantined_until:
        pause = format_duration(worker.quarantined_until - now)
        return (
            fleet_pb2.WORKER_STATE_UNHEALTHY,
            f"set aside for {pause}: {worker.quarantine_reason}",
        )
    if worker.discarding:
        return fleet_pb2.WORKER_STATE_BUSY, "ending a copy that was fenced off"
    if worker.occupied:
        return fleet_pb2.WORKER_STATE_OCCUPIED, worker.occupied
    return fleet_pb2.WORKER_STATE_IDLE, "its heartbeat is late" if worker.late else ""


def known_workers(state: State, target: str) -> list[Worker]:
    """The workers that a worker's or a node's name stands for. It raises if there are none."""
    found = state.workers.of_target(target)
    if not found:
        hint = reasons.nearest(target, [*state.workers, *state.workers.nodes])
        raise NotFoundError(
            f"no worker or node is named {target[:128]}{hint}; `gpuqctl workers` lists them"
        )
    return sorted(found, key=lambda worker: worker.name)


def list_workers(
    state: State, now: float, request: api.ListWorkersRequest
) -> api.ListWorkersResponse:
    found = known_workers(state, request.target) if request.target else state.workers.values()
    names, token = _page((worker.name for worker in found), request.page_token, request.page_size)
    workers = [describe_worker(state, now, state.workers[name]) for name in names]
    return api.ListWorkersResponse(workers=workers, next_page_token=token)


def list_tokens(state: State, now: float, request: api.ListTokensRequest) -> api.ListTokensResponse:
    names, token = _page(state.tokens, request.page_token, request.page_size)
    tokens = [state.tokens[name].token for name in names]
    return api.ListTokensResponse(tokens=tokens, next_page_token=token)


def list_nodes(state: State, now: float, after: str) -> api.ListNodesResponse:
    names, token = _page(state.workers.nodes, after, MAX_PAGE)
    response = api.ListNodesResponse(next_page_token=token)
    for name in names:
        workers = sorted(state.workers.nodes[name], key=lambda worker: worker.name)
        response.nodes.add(name=name, workers=[worker.record.info for worker in workers])
    return response


def _page(names: Iterable[str], after: str, size: int) -> tuple[list[str], str]:
    """The names that sort after the last page's token, and the token for the next page."""
    rest = sorted(name for name in names if name > after)
    size = min(size or MAX_PAGE, MAX_PAGE)
    return rest[:size], rest[size - 1] if len(rest) > size else ""
