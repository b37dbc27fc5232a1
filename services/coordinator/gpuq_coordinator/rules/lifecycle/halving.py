"""--stop-worst: asynchronous successive halving, over the series that the runs log anyway.

Runs are compared at equal *marks*, which are steps that lie a fixed ratio apart. Once a run has
completed, its length is known, and the marks at a ninth and at a third of it are the *rungs*. A run goes
on past a rung only if it is in the best quarter of those that have come so far.

Until then nobody knows how early it is. So a run is stopped only after ten minutes, and only if it is
also behind where the best run was at a third of its steps.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from difflib import get_close_matches
from statistics import median

from gpuq_coordinator.rules.lifecycle import attempts
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Run
from gpuq_sdk.contract.units import format_number
from gpuq_sdk.v1.job_pb2 import REASON_STOPPED_EARLY, JobSpec
from gpuq_sdk.v1.records_pb2 import JobRecord, Standing, SubmissionRecord
from gpuq_sdk.v1.series_pb2 import Series
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL

FACTOR = 3
MARKS = sorted({round(FACTOR ** (index / 4)) for index in range(4 * 33)})
KEPT_SHARE = 1 / 4
MIN_RUNS = 3
MAX_COMPARED = 100
BLIND_SECONDS = 600
# A run's value at a mark is the median from this share of the mark on, which evens out a noisy loss.
WINDOW = 0.8
NANS_AFTER_RECOVERY = 3
# A run that has come this far is left to finish, even if others have overtaken it since.
LAST_SHARE = 2 / 3


def metric_of(spec: JobSpec) -> str:
    return spec.stop_worst.removeprefix("-")


def lacking_metric(spec: JobSpec, job: JobRecord, run: Run) -> str:
    """Says so if a run logs metrics, or has run for a while, and the one to compare is not among them."""
    name = metric_of(spec)
    if not name or name in job.metrics or name in run.metrics:
        return ""
    known = sorted({*job.metrics, *run.metrics})
    if not (known or run.readings):
        return ""
    logged = ", ".join(get_close_matches(name, known, 1) or known[:5]) or "no metric"
    return f"--stop-worst has nothing to compare: it has not logged {name} so far, but {logged}"


def judge(state: State, now: float, job: JobRecord, series: Series, *, has_ended: bool) -> None:
    record = state.submission(job).record
    sign = -1 if record.spec.stop_worst.startswith("-") else 1
    steps = [step - series.steps[0] + 1 for step in series.steps]
    values = [sign * value for value in series.values]
    state.runs[job.id].steps = steps[-1] if len(steps) >= FACTOR else 0
    # A value that is logged seldom stands for the steps until the next.
    reach = 2 * steps[-1] - steps[-2] - 1 if len(steps) > 1 else steps[-1]
    reached = [mark for mark in _marks_for(record) if mark <= reach]
    own = {mark: value for mark in reached if (value := _value_at(steps, values, mark)) is not None}
    _enter(state, record, job.id, own)
    if has_ended or job.was_stopped_early or job.stop or state.runs[job.id].released:
        return
    why = ""
    if _has_diverged(record, values, steps[-1], series.times[-1] - series.times[0]):
        why = f"its {series.name} is {format_number(series.values[-1])}"
    elif own and record.count > 1:
        mark = max(own)
        if place := _losing_place(record, job.id, mark, own[mark], steps[-1], series):
            at = f"{format_number(sign * own[mark])} at step {mark + series.steps[0] - 1:,}"
            why = f"its {series.name} was {at}, which is {place}, {'highest' if sign < 0 else 'lowest'} first"
    if why:
        job.was_stopped_early = True
        job.reason = REASON_STOPPED_EARLY
        why = f"stopped early, since {why}; `gpuqctl retry {job.id}` goes on with it"
        attempts.request_stop(state, now, job, STOP_CANCEL, why)


def _marks_for(record: SubmissionRecord) -> list[int]:
    if not record.full_steps:
        return MARKS
    wanted = (record.full_steps / FACTOR**2, record.full_steps / FACTOR)
    return sorted({min(MARKS, key=lambda mark: abs(math.log(mark / step))) for step in wanted})


def _value_at(steps: list[int], values: list[float], mark: int) -> float | None:
    end = bisect_right(steps, mark)
    window = values[min(bisect_right(steps, WINDOW * mark), end - 1) : end]
    finite = [value for value in window if math.isfinite(value)]
    # A standing holds 32-bit floats, and equal values must stay equal.
    return Standing(values={0: median(finite)}).values[0] if finite else None


def _enter(state: State, record: SubmissionRecord, job_id: int, own: Mapping[int, float]) -> None:
    for mark, value in own.items():
        standing = record.standings[mark].values
        if job_id not in standing and len(standing) < MAX_COMPARED:
            standing[job_id] = value
            state.touch(Table.SUBMISSIONS, record.id)


def _has_diverged(record: SubmissionRecord, values: list[float], step: int, seconds: float) -> bool:
    """Mixed precision can give a NaN now and then, so a run that has come back from one gets longer."""
    is_finite = [math.isfinite(value) for value in values]
    if not any(is_finite):
        # Scripts print NaN or infinity for what they have yet to measure, but then all runs do.
        is_alone = any(mark <= step and each.values for mark, each in record.standings.items())
        return is_alone or (math.isnan(values[-1]) and seconds >= BLIND_SECONDS)
    trailing = is_finite[::-1].index(True)
    has_recovered = not all(is_finite[is_finite.index(True) : len(values) - trailing])
    return trailing >= (NANS_AFTER_RECOVERY if has_recovered else 1)


def _losing_place(
    record: SubmissionRecord, job_id: int, mark: int, value: float, step: int, series: Series
) -> str:
    """Such as "place 5 of 9 runs", if the run is to be stopped for its value at this mark."""
    field = {**record.standings[mark].values, job_id: value}
    better = sum(other < value for other in field.values())
    if len(field) < MIN_RUNS or better < math.ceil(len(field) * KEPT_SHARE):
        return ""
    if record.full_steps:
        is_lost = step < LAST_SHARE * record.full_steps
    else:
        earlier = max((each for each in record.standings if each <= mark / FACTOR), default=0)
        then = record.standings[earlier].values.values() if earlier else ()
        best_then = min(then, default=math.inf)
        is_lost = series.times[-1] - series.times[0] >= BLIND_SECONDS and value > best_then
    return f"place {better + 1} of {len(field)} runs" if is_lost else ""
