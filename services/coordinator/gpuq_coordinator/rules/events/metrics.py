"""The metrics that a running job's worker sends."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuq_coordinator.rules.lifecycle import fencing, halving
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.contract.series import MAX_NAME, MAX_POINTS, MAX_SERIES, READINGS
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.series_pb2 import Series
from gpuq_sdk.v1.worker_service_pb2 import PutMetricsRequest

RECORD_SECONDS = 60


class Accepted(NamedTuple):
    """What is left to do with metrics that have been accepted."""

    job: JobRecord
    """As much of the job as the joining of its series needs."""
    is_recorded: bool
    """etcd has them now."""
    wants_joined: bool
    """on_joined() is to be given the job's series."""


def on_metrics(state: State, now: float, token: str, request: PutMetricsRequest) -> Accepted:
    """Keeps the last values in memory. The job's own reach etcd about once a minute."""
    job = fencing.check_fence(state, now, token, request.fence)
    _check(request)
    run = state.runs[job.id]
    # Earlier attempts may have logged other names, and the bound is on all of a job's.
    names = {*job.metrics, *run.metrics}
    for name in sorted(request.latest):
        if name in names or len(names) < MAX_SERIES:
            names.add(name)
            run.metrics[name] = request.latest[name]
    run.readings.update(request.readings)
    state.changes.observed.add(job.id)
    is_due = request.is_last or now - run.metrics_recorded_at >= RECORD_SECONDS
    if is_due := is_due and bool(request.latest):
        job.metrics.update(run.metrics)
        run.metrics_recorded_at = now
        state.save(job)
    copy = describe.attempts_of(state, now, job.id)
    copy.attempts[-1].resumed_from.CopyFrom(request.resumed_from)
    has_earlier_values = bool(job.metrics.keys() - run.metrics.keys())
    is_settling = has_earlier_values and (request.is_last or not run.has_settled_metrics)
    is_racing = bool(state.spec(job).stop_worst) and request.HasField("points")
    return Accepted(copy, is_due, is_settling or is_racing)


def on_joined(
    state: State, now: float, token: str, request: PutMetricsRequest, joined: Sequence[Series]
) -> None:
    """An earlier attempt's last value may be of work that was lost. The joined series have none such."""
    job = fencing.check_fence(state, now, token, request.fence)
    run = state.runs[job.id]
    run.has_settled_metrics = True
    own = {series.name: series for series in joined if not series.is_reading}
    for name in sorted(job.metrics.keys() - run.metrics.keys()):
        if name in own:
            job.metrics[name] = own[name].values[-1]
        else:
            del job.metrics[name]
        state.save(job)
    if series := own.get(halving.metric_of(state.spec(job))):
        halving.judge(state, now, job, series, has_ended=request.is_last)


def _check(request: PutMetricsRequest) -> None:
    series = request.points.series
    if request.fence.rank:
        raise InvalidArgumentError("only rank 0 tells a job's metrics")
    if (
        max(len(series) - len(READINGS), len(request.latest)) > MAX_SERIES
        or not READINGS.keys() >= request.readings.keys()
        or any(len(name) > MAX_NAME for name in (*request.latest, *(each.name for each in series)))
        or any(not 0 < len(e.steps) == len(e.values) == len(e.times) <= MAX_POINTS for e in series)
    ):
        raise LimitError(
            f"an attempt can have {MAX_SERIES} series of {MAX_POINTS:,} points, with names of "
            f"{MAX_NAME} characters"
        )
