"""Stores and deletes users' secrets."""

from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import secrets
from gpuq_sdk.contract.limits import MAX_NAME, MAX_SECRET
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import InvalidArgumentError, LimitError, NotFoundError
from gpuq_sdk.v1.job_service_pb2 import SetSecretRequest
from gpuq_sdk.v1.records_pb2 import SecretRecord

MAX_SECRETS = 100


def on_set(state: State, now: float, caller: Caller, request: SetSecretRequest) -> None:
    name = request.name
    value = request.value
    key = f"{caller.name}/{request.name}"
    secrets.check_key(state)
    specs.check_variable_name(name)
    if not value or "\0" in value:
        raise InvalidArgumentError("the secret is empty or holds a NUL byte; give it as text")
    if len(name) > MAX_NAME or len(value.encode()) > MAX_SECRET:
        raise LimitError(
            f"a secret can have {format_size(MAX_SECRET)}, and its name {MAX_NAME} characters; "
            "send a larger file with --input"
        )
    if key not in state.secrets and len(secrets.of_user(state, caller.name)) >= MAX_SECRETS:
        raise LimitError(
            f"a user can store {MAX_SECRETS} secrets; first run `gpuqctl secret rm NAME`"
        )
    state.secrets[key] = SecretRecord(user=caller.name, name=name, value=value, set_at=now)
    state.touch(Table.SECRETS, key)


def on_remove(state: State, now: float, caller: Caller, name: str) -> None:
    if (key := f"{caller.name}/{name}") not in state.secrets:
        raise NotFoundError(
            f"you have no secret named {name[:40]}; `gpuqctl secret list` lists them"
        )
    state.delete(Table.SECRETS, key)
