"""An attempt's series, thinned as they grow so that their memory is bounded."""

from bisect import bisect_left

from gpuq_sdk.series import MAX_NAME, MAX_POINTS, MAX_SERIES, Point, pack
from gpuq_sdk.v1.series_pb2 import AttemptSeries

MAX_STEP = 2**53


class Curve:
    """One series. It keeps every point until it is full, then every second one, and so on."""

    __slots__ = ("_count", "_last", "_points", "_source", "_stride", "is_counted", "is_thinned")

    def __init__(self, is_counted: bool) -> None:
        self.is_counted, self.is_thinned = is_counted, False
        self._points: list[tuple[int, float, float]] = []
        self._last: tuple[int, float, float] | None = None
        self._source: object = None
        self._count, self._stride = 0, 1

    def add(self, step: int, value: float, time: float, source: object = None) -> None:
        """A step that is not new replaces the points from there on, unless another source gave those."""
        if abs(step) > MAX_STEP:
            return
        if self._last is not None:
            if step > self._last[0]:
                self._keep(self._last)
            elif source is not self._source:
                return
            elif step < self._last[0]:
                del self._points[bisect_left(self._points, (step,)) :]
                if not self._points:
                    self._count, self._stride = 0, 1
        self._last, self._source = (step, value, time), source

    @property
    def latest(self) -> float | None:
        return None if self._last is None else self._last[1]

    def points(self) -> list[Point]:
        return [Point(*each) for each in (*self._points, self._last) if each is not None]

    def _keep(self, point: tuple[int, float, float]) -> None:
        if self._count % self._stride == 0:
            self._points.append(point)
            if len(self._points) == MAX_POINTS:
                del self._points[1::2]
                self._stride, self.is_thinned = 2 * self._stride, True
        self._count += 1


class Curves:
    """The series by name."""

    def __init__(self) -> None:
        self._curves: dict[str, Curve] = {}
        self.is_full = False
        """A series has been turned away."""

    def named(self, name: str, is_counted: bool = False) -> Curve | None:
        """Returns the series, which may be new, or None if there is no room for another."""
        name = name[-MAX_NAME:]
        if name not in self._curves:
            if len(self._curves) == MAX_SERIES:
                self.is_full = True
                return None
            self._curves[name] = Curve(is_counted)
        return self._curves[name]

    def latest(self) -> dict[str, float]:
        return {
            name: last
            for name, each in list(self._curves.items())
            if (last := each.latest) is not None
        }

    def pack(self) -> AttemptSeries:
        return AttemptSeries(
            series=[
                pack(name, each.points(), each.is_counted, each.is_thinned)
                for name, each in self._curves.items()
                if each.latest is not None
            ]
        )
