"""Joins the series of a job's attempts, so that the steps that were done again appear once.

Where the job gave steps, a later attempt replaces the earlier points from its first step on. Where it
gave none, or has logged none since, an attempt's points count up to the save that the next one resumed
from. Readings are not work, so all of them stay.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_sdk.contract.series import Point, pack, points_of
from gpuq_sdk.v1.job_pb2 import Attempt
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.series_pb2 import AttemptSeries, Series

SAME_STEP_SECONDS = 0.02
MAX_RUN_SECONDS = 1e9


def join(job: JobRecord, stored: Mapping[int, AttemptSeries], names: Sequence[str]) -> list[Series]:
    """`stored` is by attempt. With no `names`, all series are returned, and the readings last."""
    parts: dict[tuple[bool, str], dict[int, Series]] = {}
    for number in sorted(stored):
        for series in stored[number].series:
            if not names or series.name in names:
                parts.setdefault((series.is_reading, series.name), {})[number] = series
    resumed = (each.number for each in job.attempts if each.resumed_from.attempt)
    logged = (n for n in stored if not all(series.is_reading for series in stored[n].series))
    kept = _kept_seconds(job, max([0, *resumed, *logged]))
    joined = (
        _join_readings(job, name, found) if is_reading else _join_one(job, name, found, kept)
        for (is_reading, name), found in sorted(parts.items())
    )
    return [series for series in joined if series is not None]


def count_before_save(times: Sequence[float], saved_at: float) -> int:
    """How many of the points at these times belong to the steps that a save holds.

    A job may print a step's line right after saving it. That line lies much nearer to the save than the
    line before does, which the line of the next step does not.
    """
    count = bisect_right(times, saved_at)
    if count == len(times):
        return count
    since_last = saved_at - times[count - 1] if count else math.inf
    return count + (times[count] - saved_at <= min(SAME_STEP_SECONDS, since_last / 2))


def _kept_seconds(job: JobRecord, last: int) -> dict[int, float]:
    """For each attempt that attempt `last` builds on, how many seconds of its run were kept."""
    kept = {}
    number = last
    seconds = math.inf
    while number:
        kept[number] = seconds
        point = job.attempts[number - 1].resumed_from
        number = point.attempt if point.attempt < number else 0
        seconds = point.run_seconds if point.HasField("run_seconds") else math.inf
    return kept


def _join_one(
    job: JobRecord, name: str, parts: dict[int, Series], kept: dict[int, float]
) -> Series | None:
    points: list[Point] = []
    for number, part in parts.items():
        new = points_of(part)
        if part.is_counted or number == max(parts):
            del new[count_before_save(part.times, kept[number]) if number in kept else 0 :]
        offset = points[-1].step if points and part.is_counted else 0
        while new and points and points[-1].step >= new[0].step + offset:
            points.pop()
        began = _began(job.attempts[number - 1])
        points += (
            Point(step + offset, value, began + max(0, min(MAX_RUN_SECONDS, time)), number)
            for step, value, time, _ in new
        )
    if not points:
        return None
    is_counted = all(each.is_counted for each in parts.values())
    return pack(name, points, is_counted, any(each.is_thinned for each in parts.values()))


def _join_readings(job: JobRecord, name: str, parts: dict[int, Series]) -> Series:
    first_began = _began(job.attempts[min(parts) - 1])
    points: dict[int, Point] = {}
    for number, part in parts.items():
        began = _began(job.attempts[number - 1])
        for seconds, value, _, _ in points_of(part):
            at = began + max(0, min(MAX_RUN_SECONDS, seconds))
            points[round(at - first_began)] = Point(round(at - first_began), value, at, number)
    is_thinned = any(each.is_thinned for each in parts.values())
    series = pack(name, [points[step] for step in sorted(points)], False, is_thinned)
    series.is_reading = True
    return series


def _began(attempt: Attempt) -> float:
    return seconds_of(attempt.program_started_at) or seconds_of(attempt.started_at)
