"""The last values of a job's metrics. They are kept in memory, and reach etcd about once a minute."""

from typing import NamedTuple

from gpuq_coordinator.rules.lifecycle import fencing
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.series import MAX_NAME, MAX_POINTS, MAX_SERIES
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import PutMetricsRequest

RECORD_SECONDS = 60


class Accepted(NamedTuple):
    """The job whose metrics were accepted, and whether etcd has them now."""

    job: JobRecord
    is_recorded: bool


def on_metrics(state: State, now: float, token: str, request: PutMetricsRequest) -> Accepted:
    job = fencing.check_fence(state, now, token, request.fence)
    _check(request)
    run = state.runs[job.id]
    # Earlier attempts may have logged other names, and the bound is on all of a job's.
    names = {*job.metrics, *run.metrics}
    for name in sorted(request.latest):
        if name in names or len(names) < MAX_SERIES:
            names.add(name)
            run.metrics[name] = request.latest[name]
    state.changes.observed.add(job.id)
    if is_due := request.is_last or now - run.metrics_recorded_at >= RECORD_SECONDS:
        job.metrics.update(run.metrics)
        run.metrics_recorded_at = now
        state.save(job)
    return Accepted(job, is_due)


def _check(request: PutMetricsRequest) -> None:
    series = request.points.series
    if request.fence.rank:
        raise InvalidArgumentError("only rank 0 tells a job's metrics")
    if (
        max(len(series), len(request.latest)) > MAX_SERIES
        or any(len(name) > MAX_NAME for name in (*request.latest, *(each.name for each in series)))
        or any(not 0 < len(each.steps) <= MAX_POINTS for each in series)
    ):
        raise LimitError(
            f"an attempt can have {MAX_SERIES} series of {MAX_POINTS:,} points, with names of "
            f"{MAX_NAME} characters"
        )
