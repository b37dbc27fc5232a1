"""Queues a message for receivers. It is stored in the same commit as the change that it tells of."""

from collections.abc import Iterable

from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.events import is_wanted
from gpuq_sdk.v1.records_pb2 import NoticeRecord

MAX_WAITING = 200
MAX_TEXT = 1000


def tell(state: State, now: float, user: str, notice: NoticeRecord) -> None:
    _queue(state, now, state.receivers.below(user), notice)


def tell_admins(state: State, now: float, event: str, title: str, body: str) -> None:
    keys = [key for key, record in state.receivers.items() if state.is_admin(record.user)]
    _queue(state, now, keys, NoticeRecord(event=event, title=title, body=body))


def _queue(state: State, now: float, receivers: Iterable[str], notice: NoticeRecord) -> None:
    """Ids are times, so a new leader repeats none, and a receiver's messages stay in order."""
    state.last_notice = max(state.last_notice + 1, int(now * 1e6))
    notice.id = f"{state.last_notice:014x}"
    notice.body = notice.body[:MAX_TEXT]
    for key in receivers:
        receiver = state.receivers[key].receiver
        if not is_wanted(notice.event, receiver.events):
            continue
        if len(waiting := state.outbox.below(key)) >= MAX_WAITING:
            state.delete(Table.OUTBOX, min(waiting))
            receiver.dropped += 1
            state.touch(Table.RECEIVERS, key)
        state.outbox[f"{key}/{notice.id}"] = notice
        state.touch(Table.OUTBOX, f"{key}/{notice.id}")
