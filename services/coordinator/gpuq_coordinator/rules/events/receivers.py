"""Users' receivers of notifications, and the messages that leave their queues."""

from copy import deepcopy
from dataclasses import dataclass, field

from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import secrets
from gpuq_sdk.errors import LimitError, NotFoundError
from gpuq_sdk.v1.job_service_pb2 import Receiver
from gpuq_sdk.v1.records_pb2 import NoticeRecord, SecretRecord
from gpuq_sdk.v1.snapshot_service_pb2 import Reach

MAX_RECEIVERS = 10


@dataclass(frozen=True)
class Mailbox:
    """A copy of one receiver, and of what waits for it."""

    key: str
    user: str
    receiver: Receiver
    url: str = field(repr=False)
    """Empty if the coordinator lacks the key that it was stored under."""
    reach: Reach
    waiting: dict[str, NoticeRecord]


def on_add(state: State, now: float, user: str, url: str, receiver: Receiver) -> Receiver:
    secrets.check_key(state)
    own = state.receivers.below(user).values()
    same = next((each.receiver.id for each in own if each.value == url), 0)
    if not same and len(own) >= MAX_RECEIVERS:
        raise LimitError(
            f"a user can have {MAX_RECEIVERS} receivers; first run `gpuqctl notify rm ID`"
        )
    receiver.id = same or max((each.receiver.id for each in own), default=0) + 1
    name = f"receiver-{receiver.id}"
    record = SecretRecord(user=user, name=name, value=url, set_at=now, receiver=receiver)
    state.receivers[f"{user}/{name}"] = record
    state.touch(Table.RECEIVERS, f"{user}/{name}")
    return receiver


def on_remove(state: State, now: float, user: str, named: str = "") -> None:
    """Without a name, it removes all of the user's."""
    for each in mailboxes_of(state, now, user, named):
        state.delete(Table.RECEIVERS, each.key)
        on_delivered(state, now, list(each.waiting))


def on_delivered(state: State, now: float, keys: list[str]) -> None:
    for key in keys:
        state.delete(Table.OUTBOX, key)


def mailboxes_of(state: State, now: float, user: str, named: str = "") -> list[Mailbox]:
    """`named` is one receiver's id or URL."""
    own = sorted(state.receivers.below(user).items(), key=lambda item: item[1].receiver.id)
    keys = [key for key, each in own if named in ("", each.value, str(each.receiver.id))]
    if named and not keys:
        raise NotFoundError("you have no such receiver; `gpuqctl notify list` has their ids")
    return [found for key in keys if (found := mailbox(state, now, key))]


def mailbox(state: State, now: float, key: str) -> Mailbox | None:
    if (record := state.receivers.get(key)) is None:
        return None
    waiting = deepcopy(state.outbox.below(key))
    receiver = deepcopy(record.receiver)
    receiver.waiting = len(waiting)
    return Mailbox(
        key, record.user, receiver, record.value, secrets.reach_of(state, record.user), waiting
    )
