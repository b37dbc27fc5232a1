"""Users' stored secrets, as their owners see them and as submits take them."""

from dataclasses import dataclass, field

from gpuq_coordinator.rules.model.records import Caller, set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.v1.job_service_pb2 import ListSecretsResponse
from gpuq_sdk.v1.records_pb2 import SecretRecord
from gpuq_sdk.v1.snapshot_service_pb2 import Reach

NO_KEY = "the coordinator has no key to encrypt secrets with"
NO_KEY_REMEDY = (
    "an admin can write one with `openssl rand -hex 24 > FILE`, and restart it with "
    "--secret-key-file FILE"
)
KEY_REMEDY = (
    "add the old key as a line of its --secret-key-file (GPUQ_HOME/cluster/secrets/key for `gpuqctl "
    "up`) and restart it, or give the values again with `gpuqctl rerun` and `gpuqctl secret set`"
)


@dataclass(frozen=True)
class Account:
    """What the coordinator may use to reach one user's data."""

    user: str
    secrets: dict[str, str] = field(repr=False)
    reach: Reach


def of_user(state: State, user: str) -> list[SecretRecord]:
    return [each for _, each in sorted(state.secrets.items()) if each.user == user]


def list_secrets(state: State, now: float, caller: Caller) -> ListSecretsResponse:
    response = ListSecretsResponse()
    for record in of_user(state, caller.name):
        shown = response.secrets.add(name=record.name, locked=record.HasField("sealed"))
        set_time(shown.set_at, record.set_at)
    return response


def value_of(state: State, user: str, name: str) -> str:
    if (record := state.secrets.get(f"{user}/{name}")) is None:
        raise InvalidArgumentError(
            f"the secret {name[:40]} is neither set here nor stored; export it, put it in an "
            f"--env-file, or store it with `gpuqctl secret set {name[:40]}`"
        )
    if record.HasField("sealed"):
        raise StateError(f"the coordinator lacks the key to the stored secret {name}; {KEY_REMEDY}")
    return record.value


def account_of(state: State, now: float, user: str) -> Account:
    names = [each.name for each in of_user(state, user) if each.name.startswith(("AWS_", "HF_"))]
    values = {name: value_of(state, user, name) for name in names}
    return Account(user, values, reach_of(state, user))


def reach_of(state: State, user: str) -> Reach:
    return Reach(is_unlimited=state.is_admin(user), hosts=state.settings.allowed_hosts)


def check_key(state: State) -> None:
    if not state.settings.has_secret_key:
        raise StateError(f"{NO_KEY}; {NO_KEY_REMEDY}")
