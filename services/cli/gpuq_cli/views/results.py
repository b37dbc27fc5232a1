"""Shows results to people: a sweep as a sorted table, series as small plots, and usage."""

import math
import shutil
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from difflib import get_close_matches
from itertools import pairwise
from operator import itemgetter

from gpuq_cli.views import jobs as job_views
from gpuq_cli.views import output
from gpuq_sdk.contract.series import READINGS
from gpuq_sdk.contract.units import format_dollars, format_duration, format_number, format_size
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.models.jobs import Job, JobState
from gpuq_sdk.models.results import Series, Usage

BARS = "▁▂▃▄▅▆▇█"
NOT_FINITE = "!"
MAX_NAMED = 20
LOG_SCALE_FROM = 30
WHERE_FROM = "metrics come from TensorBoard event files, and from `submit --metric NAME=REGEX`"


def no_such_metric(name: str, known: set[str]) -> NotFoundError:
    if not known:
        return NotFoundError(f"these jobs have no metrics; {WHERE_FROM}")
    near = get_close_matches(name, known, 1)
    listed = ", ".join(sorted(known)[:MAX_NAMED]) + (", ..." if len(known) > MAX_NAMED else "")
    hint = f"did you mean {near[0]}?" if near else f"they have {listed}"
    return NotFoundError(f"these jobs have no metric {name[:100]!r}; {hint}")


def value_of(job: Job, name: str) -> float | str | None:
    """The last value of the metric with this name, or else the parameter's value."""
    if name in job.metrics or name not in job.params:
        return job.metrics.get(name, job.readings.get(name))
    with suppress(ValueError):
        return float(job.params[name])
    return job.params[name]


def sort_jobs(jobs: list[Job], name: str, descending: bool) -> list[Job]:
    """By a metric, completed runs come first, then unfinished ones, then those that broke off.

    Jobs whose value is NaN or infinite come after all of these either way, and those with none last.
    """
    groups: dict[tuple[int, int], list[tuple[float | str, Job]]] = defaultdict(list)
    for job in jobs:
        value = value_of(job, name)
        if isinstance(value, str):
            groups[1, 0].append((value, job))
        elif value is not None and math.isfinite(value):
            progress = 0 if job.state is JobState.COMPLETED else 1 + job.state.final
            groups[0, progress if name in job.metrics else 0].append((value, job))
        else:
            groups[3 if value is None else 2, 0].append((0, job))
    ordered = (sorted(groups[key], key=itemgetter(0), reverse=descending) for key in sorted(groups))
    return [job for group in ordered for _, job in group]


def sweep_table(jobs: list[Job], first: str) -> None:
    """A column for each parameter and metric. The metric `first` is never left out to save room."""
    params = sorted({name for job in jobs for name in job.params})
    names = {name for job in jobs for name in job.metrics} | ({first} & READINGS.keys())
    metrics = sorted(names, key=lambda name: (name != first, name))
    output.table(
        ("ID", "NAME", "STATE", "TRY", "TIME", *params, *metrics),
        (
            (
                *(job.id, job.name, job_views.state(job), job.attempt, job_views.time_taken(job)),
                *(job.params.get(name) for name in params),
                *(_last(job, name) for name in metrics),
            )
            for job in jobs
        ),
        spare=max(len(metrics) - 1, 0),
    )


def _last(job: Job, name: str) -> str:
    value = job.metrics.get(name, job.readings.get(name))
    return "" if value is None else format_number(value)


def plots(jobs: list[Job], found: list[Series]) -> None:
    """A table for each metric, with a line for each job. Its plots share their scales."""
    by_id = {job.id: job for job in jobs}
    by_name = defaultdict(list)
    for series in found:
        by_name[series.name].append(series)
    width = min(max(shutil.get_terminal_size().columns - 56, 16), 60)
    # The job's own series come last, where they stay on the screen.
    for index, name in enumerate(sorted(by_name, key=lambda name: (name not in READINGS, name))):
        group = by_name[name]
        steps = min(each.steps[0] for each in group), max(each.steps[-1] for each in group)
        columns = [_columns(each, *steps, width) for each in group]
        drawn = [v for each in columns for v in each if v is not None and math.isfinite(v)] or [0.0]
        # One run that has diverged would make all others look flat.
        if is_log := 0 < LOG_SCALE_FROM * min(drawn) < max(drawn):
            columns = [[math.log(v) if v and v > 0 else v for v in each] for each in columns]
            drawn = [*map(math.log, drawn)]
        if index:
            output.say("")
        title = f"{name}, steps {steps[0]:,} to {steps[1]:,}"
        if name in by_id[group[0].job].readings:
            title = f"{name}, in {READINGS[name]}, over {format_duration(steps[1])}"
        output.say(title + ", on a log scale" * is_log)
        rows = []
        for series, means in zip(group, columns, strict=True):
            job = by_id[series.job]
            finite = [*filter(math.isfinite, series.values)] or [math.nan]
            numbers = map(format_number, (series.values[-1], min(finite), max(finite)))
            plot = "".join(_bar(mean, min(drawn), max(drawn)) for mean in means)
            rows.append((job.id, job_views.params(job) or job.name, *numbers, plot))
        output.table(("ID", "RUN", "LAST", "MIN", "MAX", "PLOT"), rows)


def _columns(series: Series, first: int, last: int, width: int) -> list[float | None]:
    """The mean in each column, or the value before if it has no point. None is outside the series."""
    width = min(width, last - first + 1)
    edges = [first + (last - first + 1) * column / width for column in range(width + 1)]
    cuts = [bisect_left(series.steps, edge) for edge in edges]
    means: list[float | None] = []
    for start, end in pairwise(cuts):
        if start < end:
            means.append(sum(value / (end - start) for value in series.values[start:end]))
        else:
            means.append(series.values[start - 1] if 0 < start < len(series.values) else None)
    return means


def _bar(value: float | None, low: float, high: float) -> str:
    if value is None or not math.isfinite(value):
        return " " if value is None else NOT_FINITE
    share = (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0
    return BARS[round(share * (len(BARS) - 1))]


def usage_table(rows: list[Usage], by: str) -> None:
    lines = []
    for row in rows:
        label = f"pool {row.pool}, {row.unused}" if row.pool else row.job or row.user or row.node
        lines.append([label, row.name, row.job and row.user, *_sums([row])])
    if len(rows) > 1:
        lines.append(["total", "", "", *_sums(rows)])
    sums = ("GPU TIME", "COST", "TRAFFIC", "RESTARTS", "LOST", "LOST COST", "WAITED", "STORED")
    output.table((by.upper(), "NAME", "USER", *sums), ([c or "" for c in line] for line in lines))


def _sums(rows: list[Usage]) -> list[object]:
    held = sum(row.gpu_seconds for row in rows)
    cost = sum(row.cost for row in rows)
    traffic = sum(row.traffic_cost for row in rows)
    lost = sum(row.lost_seconds for row in rows)
    lost_cost = sum(row.lost_cost for row in rows)
    waited = sum(row.waiting_seconds for row in rows)
    stored = sum(row.stored_bytes for row in rows)
    return [
        _hours(held),
        cost and format_dollars(cost),
        format_dollars(traffic) if traffic >= 0.001 else "",
        sum(row.restarts for row in rows),
        lost and f"{_hours(lost)} ({lost / held:.0%})",
        lost_cost and format_dollars(lost_cost),
        waited and format_duration(waited),
        stored and format_size(stored),
    ]


def _hours(seconds: float) -> str:
    """GPU time is priced by the hour, so it is never given in days."""
    return f"{seconds / 3600:,.1f}h" if seconds >= 3600 else format_duration(seconds)
