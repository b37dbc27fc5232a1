"""The bounds of a job's series, and their thinning, which workers and the coordinator share."""

from typing import NamedTuple

from gpuq_sdk.v1 import series_pb2

MAX_SERIES = 100
MAX_POINTS = 1000
MAX_NAME = 100


class Point(NamedTuple):
    """One logged value."""

    step: int
    value: float
    time: float
    attempt: int = 0


def points_of(series: series_pb2.Series) -> list[Point]:
    attempts = series.attempts or [0] * len(series.steps)
    return list(map(Point, series.steps, series.values, series.times, attempts))


def pack(name: str, points: list[Point], is_counted: bool, is_thinned: bool) -> series_pb2.Series:
    """Of more than MAX_POINTS, this keeps that many, at even distances in steps."""
    if len(points) > MAX_POINTS:
        first, span = points[0].step, max(points[-1].step - points[0].step, 1)
        # Each stretch keeps its first point. The last point has a stretch to itself.
        kept = {(each.step - first) * (MAX_POINTS - 1) // span: each for each in reversed(points)}
        points, is_thinned = list(reversed(kept.values())), True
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
