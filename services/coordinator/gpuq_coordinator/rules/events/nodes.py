"""What admins do to whole nodes: upgrade them, and remove them."""

from gpuq_coordinator.rules.lifecycle import nodes, rentals
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import roster
from gpuq_sdk.contract.limits import MAX_REQUEST_ID
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import fleet_service_pb2 as api


def on_upgrade(state: State, now: float, request: api.UpgradeWorkersRequest) -> None:
    """The request is not stored. After a fail-over, the client asks again."""
    if not request.request_id:
        raise InvalidArgumentError("give the request a random id")
    target = request.target
    for worker in roster.known_workers(state, target) if target else state.workers.values():
        if not worker.lost and worker.shape.is_outdated:
            worker.upgrade_request = request.request_id[:MAX_REQUEST_ID]
            state.dispatch(worker.name)


def on_remove(state: State, now: float, request: api.RemoveNodeRequest) -> list[fleet_pb2.Worker]:
    """Takes the next step in removing a node, and returns the workers that it still has."""
    name, why = request.node, "an admin removed it"
    if rental := state.rentals.get(name):
        rentals.drain(state, now, rental, why, request.now)
        return _described(state, now, name)
    members = roster.known_workers(state, name)
    if name not in state.workers.nodes:
        raise InvalidArgumentError(f"{name} is a worker; name its node, {members[0].node}")
    members = state.workers.nodes[name]
    tokens = [state.tokens.get(worker.record.token) for worker in members if not worker.lost]
    if any(token is not None and token.configured for token in tokens):
        raise StateError(f"{name} is the cluster's own machine; run `gpuqctl up --workers 0` there")
    if all(worker.lost for worker in members):
        infos = nodes.remove_workers(state, now, members, f"{name} was removed")
        nodes.record_departure(state, now, fleet_pb2.Node(name=name, workers=infos, message=why))
        return []
    nodes.drain(state, name)
    if request.now:
        nodes.move_jobs(state, now, state.workers.nodes[name], f"{name} was removed")
    # One dismissed worker stops its whole node, so none is dismissed while another has a job.
    if nodes.is_empty(state, name):
        for worker in state.workers.nodes[name]:
            worker.dismissed = True
            state.dispatch(worker.name)
    return _described(state, now, name)


def _described(state: State, now: float, node: str) -> list[fleet_pb2.Worker]:
    return [roster.describe_worker(state, now, each) for each in state.workers.nodes.get(node, ())]
