"""The index that keeps a placement's cost independent of the queue's length.

Ready jobs with equal needs share a lane, and workers with equal offers share a kind. Only a lane's
first job is ever a candidate, and only for the kinds that fit it.
"""

from bisect import insort
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedList

# Drivers and firmware keep some memory back: an "80 GB" H100 reports 81,559 MiB.
MEMORY_SLACK = 0.93


class Kind(NamedTuple):
    """What a worker offers. Kinds sort by preference: a GPU, no review, the newest release, the smallest."""

    cpu_only: bool
    reviewed: bool
    lacks: tuple[str, ...]
    """The features that its release does not have."""
    vram: int
    ram: int
    classes: tuple[str, ...]
    allowed_users: tuple[str, ...]
    is_mig: bool = False
    """It is a slice of a GPU, and CUDA cannot use two of those in one job."""


class Needs(NamedTuple):
    """What the jobs of a lane have in common."""

    gpus: int
    vram: int
    ram: int
    disk: int
    classes: tuple[str, ...]
    target: str
    user: str
    priority: int
    rejected_by: tuple[str, ...]
    features: frozenset[str] = frozenset()

    def met_by(self, kind: Kind) -> bool:
        return (
            not (kind.cpu_only and self.gpus)
            and not (kind.is_mig and self.gpus > 1)
            and kind.vram >= self.vram * MEMORY_SLACK
            and kind.ram >= self.ram * MEMORY_SLACK
            and (not self.classes or all(name in kind.classes for name in self.classes))
            and self.features.isdisjoint(kind.lacks)
            and (not kind.allowed_users or self.user in kind.allowed_users)
        )


@dataclass(eq=False, slots=True)
class Lane:
    needs: Needs
    jobs: SortedList[int] = field(default_factory=SortedList)
    kinds: list[Kind] = field(default_factory=list)
    """Those that fit, best first. A pinned lane is found by its target instead."""
    reserved_node: str = ""
    claims: set[str] = field(default_factory=set)
    """Workers that are being vacated for this lane."""


class Lanes:
    def __init__(self) -> None:
        self.by_needs: dict[Needs, Lane] = {}
        self.by_job: dict[int, Lane] = {}
        self.by_kind: dict[Kind, dict[Lane, None]] = {}
        self.by_target: dict[str, dict[Lane, None]] = {}
        self.woken: dict[Lane, None] = {}
        """Lanes whose first job may have become placeable since the last pass."""

    def add(self, job_id: int, needs: Needs) -> None:
        lane = self.by_needs.get(needs) or self._open(needs)
        lane.jobs.add(job_id)
        self.by_job[job_id] = lane
        self.woken[lane] = None

    def remove(self, job_id: int) -> Lane | None:
        lane = self.by_job.pop(job_id, None)
        if lane is not None:
            lane.jobs.remove(job_id)
            if lane.jobs:
                self.woken[lane] = None
            else:
                self._close(lane)
        return lane

    def add_kind(self, kind: Kind) -> None:
        if kind in self.by_kind:
            return
        self.by_kind[kind] = {}
        for needs, lane in self.by_needs.items():
            if not needs.target and needs.met_by(kind):
                self.by_kind[kind][lane] = None
                insort(lane.kinds, kind)

    def remove_kind(self, kind: Kind) -> None:
        for lane in self.by_kind.pop(kind):
            lane.kinds.remove(kind)

    def _open(self, needs: Needs) -> Lane:
        lane = self.by_needs[needs] = Lane(needs)
        if needs.target:
            self.by_target.setdefault(needs.target, {})[lane] = None
        else:
            lane.kinds = sorted(kind for kind in self.by_kind if needs.met_by(kind))
        for kind in lane.kinds:
            self.by_kind[kind][lane] = None
        return lane

    def _close(self, lane: Lane) -> None:
        needs = lane.needs
        del self.by_needs[needs]
        self.woken.pop(lane, None)
        for kind in lane.kinds:
            del self.by_kind[kind][lane]
        if needs.target:
            del self.by_target[needs.target][lane]
            if not self.by_target[needs.target]:
                del self.by_target[needs.target]
