"""What admins do to the fleet: drains, class rosters and tokens."""

from gpuq_coordinator.rules import attempts, fleet, reasons, suspects, views, workers
from gpuq_coordinator.rules.specs import check_seconds
from gpuq_coordinator.rules.state import State, Table, Worker, seconds_of, set_time
from gpuq_sdk.contract import MAX_REQUEST_ID, check_name
from gpuq_sdk.errors import (
    AlreadyExistsError,
    AuthenticationError,
    InvalidArgumentError,
    NotFoundError,
    StateError,
)
from gpuq_sdk.units import format_ids
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import TargetRecord, TokenRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_INTERRUPT


def known_workers(state: State, target: str) -> list[Worker]:
    found = state.workers_of(target)
    if not found:
        hint = reasons.nearest(target, [*state.workers, *state.nodes])
        raise NotFoundError(
            f"no worker or node is named {target[:128]}{hint}; `gpuqctl workers` lists them"
        )
    return sorted(found, key=lambda worker: worker.name)


def set_drain(state: State, now: float, request: api.SetDrainRequest) -> list[fleet_pb2.Worker]:
    members = known_workers(state, request.target)
    if not request.drained and request.target in state.workers:
        node = members[0].node
        if node != request.target and node in state.targets and state.targets[node].drained:
            raise StateError(f"all of {node} is drained; run `gpuqctl undrain {node}`")
    _target(state, request.target).drained = request.drained
    for worker in members:
        if not request.drained:
            if worker.name in state.targets:
                _target(state, worker.name).drained = False
            suspects.restore(state, worker)
        fleet.reindex(state, worker)
    for worker in members if request.drained and request.now else ():
        for job_id in sorted(worker.using):
            why = f"{request.target} was drained"
            attempts.request_stop(state, now, state.jobs[job_id], STOP_INTERRUPT, why)
    return [views.describe_worker(state, now, worker) for worker in members]


def forget(state: State, now: float, target: str) -> list[fleet_pb2.Worker]:
    gone = [
        worker for worker in known_workers(state, target) if worker.lost or not worker.connected
    ]
    if not gone:
        raise StateError(f"{target} is still connected; stop gpuq-worker there first")
    described = [views.describe_worker(state, now, worker) for worker in gone]
    for worker in gone:
        workers.evict(state, now, worker, f"{worker.name} was forgotten")
        fleet.remove_worker(state, worker)
        state.touch(Table.WORKERS, worker.name)
        for name in (worker.name, worker.node):
            if name in state.targets and not state.workers_of(name):
                del state.targets[name]
                state.touch(Table.TARGETS, name)
    return described


def edit_class(state: State, now: float, request: api.EditClassRequest) -> list[fleet_pb2.Worker]:
    name = check_name("class", request.name).lower()
    if not request.targets:
        raise InvalidArgumentError("name at least one worker or node")
    members = {target: known_workers(state, target) for target in request.targets}
    for target, its_workers in members.items():
        # A word about the whole node overrides earlier words about its workers.
        for worker in its_workers:
            if worker.name in state.targets:
                _target(state, worker.name).classes.pop(name, None)
        _target(state, target).classes[name] = not request.remove
        for worker in its_workers:
            fleet.reindex(state, worker)
    return [views.describe_worker(state, now, w) for each in members.values() for w in each]


def _target(state: State, name: str) -> TargetRecord:
    state.touch(Table.TARGETS, name)
    return state.targets.setdefault(name, TargetRecord(name=name))


def create_token(
    state: State, now: float, request: api.CreateTokenRequest, secret_hash: bytes
) -> fleet_pb2.Token:
    check_name("token", request.name)
    check_seconds("--expires", request.expires_in_seconds)
    if request.role not in (fleet_pb2.ROLE_ADMIN, fleet_pb2.ROLE_USER, fleet_pb2.ROLE_WORKER):
        raise InvalidArgumentError("give the token a role: admin, user or worker")
    request_id, earlier = request.request_id[:MAX_REQUEST_ID], state.tokens.get(request.name)
    # If the answer to this same request was lost, nobody has that token's secret.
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


def configure_token(
    state: State, now: float, name: str, role: fleet_pb2.Role.ValueType, secret_hash: bytes
) -> None:
    """Makes the token that the coordinator's settings name, in place of any of that name."""
    if name not in state.tokens or state.tokens[name].hash != secret_hash:
        token = fleet_pb2.Token(name=name, role=role)
        _store_token(state, now, TokenRecord(token=token, hash=secret_hash, configured=True))


def _store_token(state: State, now: float, record: TokenRecord) -> None:
    name = record.token.name
    if name in state.tokens:
        del state.token_by_hash[state.tokens[name].hash]
    set_time(record.token.created_at, now)
    state.tokens[name] = state.token_by_hash[record.hash] = record
    state.touch(Table.TOKENS, name)


def revoke_token(state: State, now: float, request: api.RevokeTokenRequest) -> None:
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
    del state.tokens[request.name], state.token_by_hash[record.hash]
    state.touch(Table.TOKENS, request.name)
    for worker in its_workers:
        workers.evict(state, now, worker, f"the token of {worker.name} was revoked")


def authenticate(state: State, now: float, secret_hash: bytes) -> fleet_pb2.Token:
    record = state.token_by_hash.get(secret_hash)
    remedy = "an admin can make a new one with `gpuqctl token create`"
    if record is None:
        raise AuthenticationError(f"the token is missing, unknown or revoked; {remedy}")
    token = record.token
    if token.HasField("expires_at") and seconds_of(token.expires_at) <= now:
        raise AuthenticationError(f"the token {token.name} has expired; {remedy}")
    return token
