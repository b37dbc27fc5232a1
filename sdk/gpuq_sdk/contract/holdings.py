"""Which of a job's GPU time was lost. `status`, `usage` and the timeline all count it from here."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from gpuq_sdk.v1.job_pb2 import OUTCOME_REJECTED, Attempt, Share


class Holding(NamedTuple):
    """What an attempt held on one node. The time before `useful_from` and after `useful_until` was lost."""

    attempt: Attempt
    rank: int
    share: Share
    start: float
    useful_from: float
    """Before this, it prepared a restart."""
    useful_until: float
    """After this, its work was not saved."""
    end: float

    @property
    def lost(self) -> list[tuple[float, float]]:
        spans = ((self.start, self.useful_from), (self.useful_until, self.end))
        return [(since, until) for since, until in spans if since < until]


def holdings(attempts: Iterable[Attempt], now: float) -> Iterator[Holding]:
    is_restart = False
    for attempt in attempts:
        if attempt.outcome == OUTCOME_REJECTED:
            continue
        start = _seconds(attempt.started_at)
        useful_from = max(_seconds(attempt.program_started_at), start) if is_restart else start
        for rank, share in enumerate(attempt.shares):
            end = start + share.seconds if share.seconds else _seconds(attempt.finished_at) or now
            useful_until = min(_seconds(attempt.unsaved_since) or end, end)
            yield Holding(attempt, rank, share, start, useful_from, useful_until, end)
        is_restart = attempt.HasField("unsaved_since")


def cost_of(attempt: Attempt) -> float:
    """What a closed attempt has cost, with its traffic."""
    return sum(each.price * each.seconds / 3600 + each.traffic_cost for each in attempt.shares)


def _seconds(stamp: Timestamp) -> float:
    return stamp.seconds + stamp.nanos / 1e9
