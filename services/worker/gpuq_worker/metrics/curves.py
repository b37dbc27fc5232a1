"""An attempt's series, thinned as they grow so that their memory is bounded."""

from bisect import bisect_left
from collections import Counter

from gpuq_sdk.contract.series import MAX_NAME, MAX_POINTS, MAX_SERIES, Point, pack, thin
from gpuq_sdk.v1.series_pb2 import AttemptSeries

MAX_STEP = 2**53
# A series for each layer, such as grad_norm/7, must leave room for the loss.
MAX_IN_SECTION = 50


class Curve:
    """One series. It keeps every point until it is full, and is then thinned to make room."""

    def __init__(self, is_counted: bool) -> None:
        self.is_counted, self.is_thinned = is_counted, False
        self.went_back = False
        """A lower step has replaced points."""
        self.folder = b""
        """The folder of the event files that it comes from, if it does."""
        self._points: list[tuple[int, float, float]] = []
        self._last: tuple[int, float, float] | None = None
        self._source: object = None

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
                self.went_back = True
                del self._points[bisect_left(self._points, (step,)) :]
        self._last, self._source = (step, value, time), source

    def add_event(self, step: int, value: float, time: float, source: object) -> None:
        """A writer that is given no step writes 0 each time. Its points are numbered instead."""
        last = None if self._last is None else self._last[0]
        if step == 0 and last is not None and (self.is_counted or last == 0):
            self.is_counted, step = True, last + 1
        elif self.is_counted:
            self.is_counted, self._points, self._last = False, [], None
        self.add(step, value, time, source)

    @property
    def latest(self) -> float | None:
        return None if self._last is None else self._last[1]

    @property
    def last_time(self) -> float:
        return 0 if self._last is None else self._last[2]

    def points(self) -> list[Point]:
        return [Point(*each) for each in (*self._points, self._last) if each is not None]

    def _keep(self, point: tuple[int, float, float]) -> None:
        self._points.append(point)
        if len(self._points) == MAX_POINTS:
            self._points, self.is_thinned = thin(self._points, MAX_POINTS // 4), True


class Curves:
    """The series by name."""

    def __init__(self) -> None:
        self._curves: dict[str, Curve] = {}
        self._sections: Counter[str] = Counter()
        self.turned_away = ""
        """The first series for which there was no room."""

    def named(self, name: str, is_counted: bool = False) -> Curve | None:
        """Returns the series, which may be new, or None if there is no room for another."""
        name = name[-MAX_NAME:]
        if name not in self._curves:
            section = name.partition("/")[0]
            if len(self._curves) == MAX_SERIES or self._sections[section] == MAX_IN_SECTION:
                self.turned_away = self.turned_away or name
                return None
            self._sections[section] += 1
            self._curves[name] = Curve(is_counted)
        return self._curves[name]

    def latest(self) -> dict[str, float]:
        return {
            name: last
            for name, each in list(self._curves.items())
            if (last := each.latest) is not None
        }

    def last_time(self) -> float:
        return max((each.last_time for each in self._curves.values()), default=0)

    def rewound(self) -> list[str]:
        return [name for name, each in list(self._curves.items()) if each.went_back]

    def pack(self) -> AttemptSeries:
        return AttemptSeries(
            series=[
                pack(name, each.points(), each.is_counted, each.is_thinned)
                for name, each in self._curves.items()
                if each.latest is not None
            ]
        )
