"""What the client returns about results and cost."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1 import series_pb2

GROUPINGS = {"user": api.GROUPING_USER, "node": api.GROUPING_NODE, "job": api.GROUPING_JOB}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Series:
    """The points of one metric of one job, as lists of equal length in the order of their steps."""

    job: int
    name: str
    steps: list[int]
    values: list[float]
    times: list[datetime]
    attempts: list[int]
    thinned: bool
    """The job logged more points than these."""

    @classmethod
    def of(cls, job_id: int, series: series_pb2.Series) -> "Series":
        times = [datetime.fromtimestamp(each, UTC) for each in series.times]
        points = (list(series.steps), list(series.values), times, list(series.attempts))
        return cls(job_id, series.name, *points, series.is_thinned)


@dataclass(frozen=True)
class Usage:
    """What a user, a node or a job has used, or what a pool has paid for and no job has used."""

    user: str | None
    node: str | None
    job: int | None
    name: str | None
    pool: str | None
    unused: str | None
    """In a pool's row, "start-up" or "idle"."""
    gpu_seconds: float
    lost_seconds: float
    """The part of `gpu_seconds` that was lost."""
    cost: float
    lost_cost: float
    restarts: int
    waiting_seconds: float
    """How long jobs waited for a GPU before those restarts."""
    stored_bytes: int = 0
    """What the jobs' checkpoints and results take in the store now."""
    traffic_cost: float = 0
    """The part of `cost` that traffic came to."""

    @classmethod
    def of(cls, row: api.UsageRow) -> "Usage":
        return cls(
            user=row.user or None,
            node=row.node or None,
            job=row.job_id or None,
            name=row.name or None,
            pool=row.pool or None,
            unused=row.unused or None,
            gpu_seconds=round(row.gpu_seconds, 3),
            lost_seconds=round(row.lost_seconds, 3),
            cost=row.cost,
            lost_cost=row.lost_cost,
            restarts=row.restarts,
            waiting_seconds=round(row.waiting_seconds, 3),
            stored_bytes=row.stored_bytes,
            traffic_cost=row.traffic_cost,
        )


def grouping(by: str) -> api.Grouping.ValueType:
    if by not in GROUPINGS:
        raise InvalidArgumentError(
            f"usage cannot be added up by {by[:40]!r}; use user, node or job"
        )
    return GROUPINGS[by]


def csv_header(params: list[str]) -> str:
    columns = ["job", "name", "metric", "step", "value", "time", "attempt"]
    return _lines([[*columns, *(f"param_{name}" for name in params)]])


def csv_rows(job: Job, series: Series, params: list[str]) -> str:
    """A row for each point, with the job's name and its values of these parameters."""
    front = [job.id, _cell(job.name), _cell(series.name)]
    back = [_cell(job.params.get(name, "")) for name in params]
    points = zip(series.steps, series.values, to_json(series.times), series.attempts, strict=True)
    # A spreadsheet would take -inf for a formula too.
    return _lines([*front, step, _cell(str(value)), *rest, *back] for step, value, *rest in points)


def _lines(rows: Iterable[list[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def _cell(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text
