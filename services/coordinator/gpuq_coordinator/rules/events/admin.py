"""What admins do to the fleet: drains, class rosters, tokens, upgrades and removals."""

from gpuq_coordinator.rules.events import receivers
from gpuq_coordinator.rules.lifecycle import jobs, liveness, nodes
from gpuq_coordinator.rules.lifecycle.endings import quarantine
from gpuq_coordinator.rules.model.records import Table, set_time
from gpuq_coordinator.rules.model.specs import check_seconds
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.tokens import MAX_SIGNED_OUT
from gpuq_coordinator.rules.views import roster, secrets
from gpuq_sdk.contract.limits import MAX_REQUEST_ID, check_name
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, StateError
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import TokenRecord

REMOVED = "an admin removed it"


def on_set_drain(state: State, now: float, request: api.SetDrainRequest) -> list[fleet_pb2.Worker]:
    members = roster.known_workers(state, request.target)
    if not request.drained and request.target in state.workers:
        node = members[0].node
        if node != request.target and node in state.targets and state.targets[node].drained:
            raise StateError(f"all of {node} is drained; run `gpuqctl undrain {node}`")
    nodes.target(state, request.target).drained = request.drained
    for worker in members:
        if not request.drained:
            if worker.name in state.targets:
                nodes.target(state, worker.name).drained = False
            quarantine.lift(state, worker)
        state.workers.apply_targets(worker)
    if request.drained and request.now:
        nodes.move_jobs(state, now, members, f"{request.target} was drained")
    return [roster.describe_worker(state, now, worker) for worker in members]


def on_forget(state: State, now: float, target: str) -> list[fleet_pb2.Worker]:
    gone = [w for w in roster.known_workers(state, target) if w.lost or not w.connected]
    if not gone:
        raise StateError(f"{target} is still connected; stop gpuq-worker there first")
    described = [roster.describe_worker(state, now, worker) for worker in gone]
    node = gone[0].node
    infos = nodes.remove_workers(state, now, gone, f"{target} was forgotten")
    if node not in state.workers.nodes and not state.supplier.owns(node):
        departed = fleet_pb2.Node(name=node, workers=infos, message="an admin had it forgotten")
        nodes.record_departure(state, now, departed)
    return described


def on_edit_class(
    state: State, now: float, request: api.EditClassRequest
) -> list[fleet_pb2.Worker]:
    name = check_name("class", request.name).lower()
    if not request.targets:
        raise InvalidArgumentError("name at least one worker or node")
    members = {target: roster.known_workers(state, target) for target in request.targets}
    for target, its_workers in members.items():
        # An entry for a whole node replaces the earlier entries for its workers.
        for worker in its_workers:
            if worker.name in state.targets:
                nodes.target(state, worker.name).classes.pop(name, None)
        nodes.target(state, target).classes[name] = not request.remove
        for worker in its_workers:
            state.workers.apply_targets(worker)
    return [roster.describe_worker(state, now, w) for each in members.values() for w in each]


def on_create_token(
    state: State, now: float, request: api.CreateTokenRequest, secret_hash: bytes
) -> fleet_pb2.Token:
    check_name("token", request.name)
    check_seconds("--expires", request.expires_in_seconds)
    if request.role not in (fleet_pb2.ROLE_ADMIN, fleet_pb2.ROLE_USER, fleet_pb2.ROLE_WORKER):
        raise InvalidArgumentError("give the token a role: admin, user or worker")
    request_id = request.request_id[:MAX_REQUEST_ID]
    earlier = state.tokens.get(request.name)
    # A repeat of the same request may replace the token: its answer was lost, and so is the secret.
    if earlier is not None and not (request_id and earlier.request_id == request_id):
        raise AlreadyExistsError(
            f"a token is named {request.name} already; choose another name, or run "
            f"`gpuqctl token revoke {request.name}` first"
        )
    record = TokenRecord(
        token=fleet_pb2.Token(name=request.name, role=request.role),
        hash=secret_hash,
        request_id=request_id,
    )
    if request.expires_in_seconds:
        set_time(record.token.expires_at, now + request.expires_in_seconds)
    _store_token(state, now, record)
    return record.token


def on_configured_token(
    state: State, now: float, name: str, role: fleet_pb2.Role.ValueType, secret_hash: bytes
) -> None:
    """Stores a token from the coordinator's settings, replacing any token of the same name."""
    if name not in state.tokens or state.tokens[name].hash != secret_hash:
        token = fleet_pb2.Token(name=name, role=role)
        _store_token(state, now, TokenRecord(token=token, hash=secret_hash, configured=True))


def on_sign_out(state: State, now: float, name: str, expires_at: float) -> None:
    """Ends the browser's sign-in whose cookie expires at this time."""
    if (record := state.tokens.get(name)) is not None:
        ended = sorted(each for each in {*record.signed_out, expires_at} if each > now)
        record.signed_out[:] = ended[-MAX_SIGNED_OUT:]
        state.touch(Table.TOKENS, name)


def _store_token(state: State, now: float, record: TokenRecord) -> None:
    set_time(record.token.created_at, now)
    state.tokens.put(record)
    state.touch(Table.TOKENS, record.token.name)
    if record.token.role == fleet_pb2.ROLE_ADMIN:
        jobs.update_needs_of(state, now, record.token.name)


def on_revoke_token(state: State, now: float, request: api.RevokeTokenRequest) -> None:
    record = state.tokens.get(request.name)
    if record is None:
        raise NotFoundError(
            f"no token is named {request.name[:128]}; `gpuqctl token list` lists them"
        )
    if record.configured:
        raise StateError(
            f"the token {request.name} comes from the coordinator's settings; to replace it, "
            "change its file and restart the coordinator"
        )
    its_workers = [w for w in state.workers.values() if w.record.token == request.name]
    running = [job_id for worker in its_workers for job_id in worker.holding]
    if running and not request.force:
        raise StateError(
            f"workers of {request.name} hold {format_ids(running)}; drain them first, or "
            "add --force to requeue the jobs"
        )
    state.tokens.remove(request.name)
    state.touch(Table.TOKENS, request.name)
    # The name may be given to someone else.
    receivers.on_remove(state, now, request.name)
    for secret in secrets.of_user(state, request.name):
        state.delete(Table.SECRETS, f"{secret.user}/{secret.name}")
    if record.token.role == fleet_pb2.ROLE_ADMIN:
        jobs.update_needs_of(state, now, request.name)
    for worker in its_workers:
        liveness.evict(state, now, worker, f"the token of {worker.name} was revoked")


def on_upgrade(state: State, now: float, request: api.UpgradeWorkersRequest) -> None:
    """The request is not stored. After a fail-over, the client asks again."""
    if not request.request_id:
        raise InvalidArgumentError("give the request a random id")
    target = request.target
    for worker in roster.known_workers(state, target) if target else state.workers.values():
        if not worker.lost and worker.shape.is_outdated:
            worker.upgrade_request = request.request_id[:MAX_REQUEST_ID]
            state.dispatch(worker.name)


def on_remove_node(
    state: State, now: float, request: api.RemoveNodeRequest
) -> list[fleet_pb2.Worker]:
    """Takes the next step in removing a node, and returns the workers that it still has."""
    name = request.node
    members = roster.known_workers(state, name)
    if name not in state.workers.nodes:
        raise InvalidArgumentError(f"{name} is a worker; name its node, {members[0].node}")
    members = state.workers.nodes[name]
    tokens = [state.tokens.get(worker.record.token) for worker in members if not worker.lost]
    if any(token is not None and token.configured for token in tokens):
        raise StateError(f"{name} is the cluster's own machine; run `gpuqctl up --workers 0` there")
    if all(worker.lost for worker in members):
        infos = nodes.remove_workers(state, now, members, f"{name} was removed")
        nodes.record_departure(
            state, now, fleet_pb2.Node(name=name, workers=infos, message=REMOVED)
        )
        return []
    nodes.drain(state, name)
    if request.now:
        nodes.move_jobs(state, now, state.workers.nodes[name], f"{name} was removed")
    # One dismissed worker stops its whole node, so none is dismissed while another has a job.
    if nodes.is_empty(state, name):
        for worker in state.workers.nodes[name]:
            worker.dismissed = True
            state.dispatch(worker.name)
    return roster.describe_node(state, now, name)
