"""Adds up what attempts have used."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

from gpuq_coordinator.rules.model.records import held_until, seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import selection
from gpuq_sdk.contract.holdings import Holding, holdings
from gpuq_sdk.contract.members import teams_of
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import BlockRecord, JobRecord


class Present(NamedTuple):
    """What a tally needs of the state, copied at one moment."""

    now: float
    spans: list[range]
    matches: selection.Match
    unfinished: list[JobRecord]
    """Only those that have had an attempt."""


def present(state: State, now: float, selector: api.Selector) -> Present:
    spans = selection.id_ranges(state, selector, may_be_removed=True)
    anywhere = deepcopy(selector)
    anywhere.target = ""  # The tally looks at where each attempt ran, and not only the last.
    matches = selection.matcher(state, anywhere)
    ids = (i for span in spans for i in state.jobs.unfinished.irange(span.start, span.stop - 1))
    started = (job for job_id in ids if (job := state.jobs[job_id]).attempts and matches(job))
    copies = [deepcopy(job) for job in started]
    for job in copies:
        members = state.runs[job.id].members if job.id in state.runs else []
        for share, member in zip(job.attempts[-1].shares, members, strict=False):
            if member.released_at:
                share.seconds = member.released_at - seconds_of(job.attempts[-1].started_at)
    return Present(now, spans, matches, copies)


class Tally:
    """The rows of one request. Only the time from `since` until `now` counts."""

    def __init__(self, by: int, since: float, now: float, target: str = "") -> None:
        """With `target`, only the time on that worker or node counts."""
        self._target = target
        self._by = by
        self._since = since
        self._now = now
        self._rows: dict[int | str, api.UsageRow] = {}
        self.by_node: dict[str, api.UsageRow] = defaultdict(api.UsageRow)
        """What the jobs have used of each node."""

    def add_job(self, job: JobRecord) -> None:
        for holding in holdings(job.attempts, self._now):
            self._add_holding(job, holding)
        if self._by != api.GROUPING_NODE and not self._target and job.stored_bytes:
            self._row(job, "").stored_bytes += job.stored_bytes

    def add_block(self, block: BlockRecord) -> None:
        """For a tally by user or by node, which counts all of the block's time."""
        for row in block.by_node:
            _add(self.by_node[row.node], row)
        for row in block.by_node if self._by == api.GROUPING_NODE else block.by_user:
            empty = api.UsageRow(user=row.user, node=row.node)
            _add(self._rows.setdefault(row.node or row.user, empty), row)

    def rows(self) -> list[api.UsageRow]:
        return [row for _, row in sorted(self._rows.items())]

    def _add_holding(self, job: JobRecord, holding: Holding) -> None:
        attempt = holding.attempt
        share = holding.share
        if self._target and self._target not in (share.node, *teams_of(attempt)[holding.rank]):
            return
        held = self.counted(holding.start, holding.end)
        lost = sum(self.counted(*span) for span in holding.lost)
        waited = 0.0
        is_to_blame = attempt.HasField("unsaved_since") and holding.rank == attempt.first_rank
        if is_to_blame:
            since = held_until(attempt)
            is_over = attempt.HasField("waited_seconds")
            waited = self.counted(since, since + attempt.waited_seconds if is_over else self._now)
        if not (held or waited):
            return
        ended_at = seconds_of(attempt.finished_at) or self._now
        traffic = share.traffic_cost * held / (holding.end - holding.start) if held else 0
        for row in (self._row(job, share.node), self.by_node[share.node]):
            row.gpu_seconds += held * share.gpus
            row.lost_seconds += lost * share.gpus
            row.cost += held * share.price / 3600 + traffic
            row.traffic_cost += traffic
            row.lost_cost += lost * share.price / 3600
            row.restarts += is_to_blame and ended_at > self._since
            row.waiting_seconds += waited

    def _row(self, job: JobRecord, node: str) -> api.UsageRow:
        key: int | str
        if self._by == api.GROUPING_JOB:
            key = job.id
            row = api.UsageRow(job_id=job.id, name=job.name, user=job.user)
        elif self._by == api.GROUPING_NODE:
            key = node
            row = api.UsageRow(node=node)
        else:
            key = job.user
            row = api.UsageRow(user=job.user)
        return self._rows.setdefault(key, row)

    def counted(self, start: float, end: float) -> float:
        return max(min(end, self._now) - max(start, self._since), 0)


def summarize(finished: Sequence[JobRecord], removed: Sequence[JobRecord]) -> BlockRecord:
    jobs = [*finished, *removed]
    starts = (seconds_of(job.attempts[0].started_at) for job in jobs if job.attempts)
    last_end = max((job.finished_at for job in jobs), default=0)
    by_user, by_node = (Tally(by, 0, last_end) for by in (api.GROUPING_USER, api.GROUPING_NODE))
    for job in jobs:
        by_user.add_job(job)
        by_node.add_job(job)
    return BlockRecord(
        first_end=min((job.finished_at for job in finished), default=0),
        last_end=last_end,
        first_removed_end=min((job.finished_at for job in removed), default=0),
        first_start=min(starts, default=0),
        by_user=by_user.rows(),
        by_node=by_node.rows(),
    )


def _add(total: api.UsageRow, part: api.UsageRow) -> None:
    for field, value in part.ListFields():
        if not isinstance(value, str):
            setattr(total, field.name, getattr(total, field.name) + value)
