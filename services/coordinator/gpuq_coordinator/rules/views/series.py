"""Joins the series of a job's attempts, so that the steps that were done again appear once.

Where the job gave steps, a later attempt replaces the earlier points from its first step on. Where it
gave none, an attempt's points count up to the save that the next one resumed from.
"""

import math
from collections.abc import Mapping, Sequence

from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_sdk.contract.series import Point, pack, points_of
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.series_pb2 import AttemptSeries, Series

# A line that is printed right beside a save belongs to the step that was saved.
SAME_STEP_SECONDS = 0.02
MAX_RUN_SECONDS = 1e9


def join(job: JobRecord, stored: Mapping[int, AttemptSeries], names: Sequence[str]) -> list[Series]:
    """`stored` is by attempt. With no `names`, all series are returned."""
    parts: dict[str, dict[int, Series]] = {}
    for number in sorted(stored):
        for series in stored[number].series:
            if not names or series.name in names:
                parts.setdefault(series.name, {})[number] = series
    kept = _kept_seconds(job, max(stored, default=0))
    joined = (_join_one(job, name, parts[name], kept) for name in sorted(parts))
    return [series for series in joined if series is not None]


def _kept_seconds(job: JobRecord, last: int) -> dict[int, float]:
    """For each attempt that attempt `last` builds on, how many seconds of its run were kept."""
    kept = {}
    number = last
    seconds = math.inf
    while number:
        kept[number] = seconds
        point = job.attempts[number - 1].resumed_from
        number = point.attempt
        seconds = (
            point.run_seconds + SAME_STEP_SECONDS if point.HasField("run_seconds") else math.inf
        )
    return kept


def _join_one(
    job: JobRecord, name: str, parts: dict[int, Series], kept: dict[int, float]
) -> Series | None:
    points: list[Point] = []
    for number, part in parts.items():
        attempt = job.attempts[number - 1]
        new = points_of(part)
        offset = 0
        if part.is_counted:
            new = [each for each in new if each.time <= kept.get(number, -math.inf)]
            offset = points[-1].step if points else 0
        while new and points and points[-1].step >= new[0].step + offset:
            points.pop()
        began = seconds_of(attempt.program_started_at) or seconds_of(attempt.started_at)
        points += (
            Point(step + offset, value, began + max(0, min(MAX_RUN_SECONDS, time)), number)
            for step, value, time, _ in new
        )
    if not points:
        return None
    is_counted = all(each.is_counted for each in parts.values())
    return pack(name, points, is_counted, any(each.is_thinned for each in parts.values()))
