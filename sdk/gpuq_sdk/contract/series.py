"""The bounds of a job's series, and their thinning, which workers and the coordinator share."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

from gpuq_sdk.v1 import series_pb2

MAX_SERIES = 100
MAX_POINTS = 1000
MAX_NAME = 100
READINGS = {"gpu/utilization": "%", "gpu/memory": "GiB", "node/ram": "GiB", "node/cpu": "cores"}
"""The series that gpuq measures for every job, with their units."""


class Point(NamedTuple):
    """One logged value."""

    step: int
    value: float
    time: float
    attempt: int = 0


P = TypeVar("P", Point, tuple[int, float, float])


def points_of(series: series_pb2.Series) -> list[Point]:
    attempts = series.attempts or [0] * len(series.steps)
    return list(map(Point, series.steps, series.values, series.times, attempts))


def thin(points: Sequence[P], buckets: int) -> list[P]:
    """Of each of so many stretches of steps, keeps the lowest, the highest and one that is not finite.

    The first and the last point stay too. So however often a series is thinned, its extremes are true.
    """
    first, span = points[0][0], points[-1][0] - points[0][0] + 1
    kept = {first: points[0], points[-1][0]: points[-1]}
    for _, stretch in groupby(points, lambda point: (point[0] - first) * buckets // span):
        inside = list(stretch)
        finite = [each for each in inside if math.isfinite(each[1])]
        chosen = (
            [min(finite, key=itemgetter(1)), max(finite[::-1], key=itemgetter(1))] if finite else []
        )
        if len(finite) < len(inside):
            chosen.append(next(each for each in inside if not math.isfinite(each[1])))
        kept.update((each[0], each) for each in chosen)
    return [kept[step] for step in sorted(kept)]


def pack(name: str, points: list[Point], is_counted: bool, is_thinned: bool) -> series_pb2.Series:
    if len(points) > MAX_POINTS:
        points, is_thinned = thin(points, (MAX_POINTS - 2) // 3), True
    steps, values, times, attempts = zip(*points, strict=True)
    return series_pb2.Series(
        name=name,
        steps=steps,
        values=values,
        times=times,
        attempts=attempts if any(attempts) else (),
        is_counted=is_counted,
        is_thinned=is_thinned,
    )
