"""The index that keeps the cost of a placement from growing with the number of waiting jobs.

Ready jobs with equal needs share a *lane*, and workers with equal offers share a *shape*. Only a
lane's first job is ever a candidate, and only for the shapes that fit it.
"""

from bisect import insort
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedList

from gpuq_sdk.contract.machines import cuda

# Drivers and firmware keep some memory back: an "80 GB" H100 reports 81,559 MiB.
MEMORY_SLACK = 0.93
_ANY_GPU = cuda.Needs()


class WorkerShape(NamedTuple):
    """What a worker offers.

    The fields are in the order of preference, so the best shape sorts first: one with a GPU, with
    no review, one that is not rented, and then the smallest.
    """

    cpu_only: bool
    reviewed: bool
    is_rented: bool
    vram: int
    ram: int
    classes: tuple[str, ...]
    allowed_users: tuple[str, ...]
    is_mig: bool = False
    """Whether the GPU is a MIG slice. CUDA cannot use two slices in one job."""
    runs_containers: bool = False
    image: str = ""
    """The full name of the image that the node itself runs in."""
    network: str = ""
    admins_only: bool = False
    untrusted_class: str = ""
    """If its host is a stranger, the class that a job with secrets must ask for to run on it."""
    is_outdated: bool = False
    """It runs another release than the coordinator. It finishes its job, and takes no other."""
    cuda_version: cuda.Version = ()
    capability: float = 0
    refuses_unlucky: bool = False
    """It can be interrupted, and its pool rents steadier machines for jobs that keep losing theirs."""
    disk: int = 0
    """The size of its disk, or 0 if that is not known."""
    required_class: str = ""
    """If any, it takes only the jobs that ask for this class."""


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
    image: str = ""
    nodes: int = 1
    is_admins: bool = True
    has_secrets: bool = False
    software: cuda.Needs = _ANY_GPU
    is_unlucky: bool = False
    input_bytes: int = 0

    @property
    def is_group(self) -> bool:
        return self.nodes > 1

    @property
    def is_one_worker(self) -> bool:
        return self.gpus <= 1 and not self.is_group

    @property
    def team_size(self) -> int:
        """How many workers the job takes on each of its nodes."""
        return max(self.gpus, 1)

    def met_by(self, shape: WorkerShape) -> bool:
        return (
            not (shape.cpu_only and self.gpus)
            and not (shape.is_mig and self.gpus > 1)
            and shape.vram >= self.vram * MEMORY_SLACK
            and shape.ram >= self.ram * MEMORY_SLACK
            and (not self.classes or all(name in shape.classes for name in self.classes))
            and not shape.is_outdated
            and (bool(shape.network) or not self.is_group)
            and (shape.runs_containers or self.image in ("", shape.image))
            and (not shape.allowed_users or self.user in shape.allowed_users)
            and (self.is_admins or not shape.admins_only)
            and self.may_go_to(shape.untrusted_class)
            and self.software.met_by(shape.cuda_version, shape.capability)
            and not (self.is_unlucky and shape.refuses_unlucky)
            and self.has_room_on(shape)
            and (not shape.required_class or shape.required_class in self.classes)
        )

    def has_room_on(self, shape: WorkerShape) -> bool:
        return not shape.disk or self.input_bytes <= shape.disk

    def may_go_to(self, untrusted_class: str) -> bool:
        return not (self.has_secrets and untrusted_class) or untrusted_class in self.classes


@dataclass(eq=False, slots=True)
class Lane:
    """The ready jobs that have the same needs, in the order of their turns."""

    needs: Needs
    jobs: SortedList[int]
    first: int = 0
    """The first of `jobs`, which every pass of the scheduler reads."""
    shapes: list[WorkerShape] = field(default_factory=list)
    """The shapes that fit, best first. A pinned lane has none, and is found by its target."""
    reserved_nodes: tuple[str, ...] = ()
    vacating: set[str] = field(default_factory=set)
    """The workers whose jobs are being preempted for this lane."""


class Lanes:
    """All lanes, and the ways in which the scheduler finds them. A lane exists only while it has a job."""

    def __init__(self) -> None:
        self.by_needs: dict[Needs, Lane] = {}
        self.by_job: dict[int, Lane] = {}
        self.by_shape: dict[WorkerShape, dict[Lane, None]] = {}
        self.by_target: dict[str, dict[Lane, None]] = {}
        self.woken: dict[Lane, None] = {}
        """Lanes whose first job may have become placeable since the last pass."""
        self.turns: dict[int, float] = {}
        """The ready jobs whose place in line is not their id."""

    def turn_of(self, job_id: int) -> float:
        return self.turns.get(job_id, job_id)

    def add(self, job_id: int, needs: Needs) -> None:
        lane = self.by_needs.get(needs) or self._open(needs)
        lane.jobs.add(job_id)
        lane.first = lane.jobs[0]
        self.by_job[job_id] = lane
        self.woken[lane] = None

    def remove(self, job_id: int) -> Lane | None:
        lane = self.by_job.pop(job_id, None)
        if lane is not None:
            lane.jobs.remove(job_id)
            if lane.jobs:
                lane.first = lane.jobs[0]
                self.woken[lane] = None
            else:
                self._close(lane)
        return lane

    def wake_all(self) -> None:
        self.woken.update(dict.fromkeys(self.by_needs.values()))

    def add_shape(self, shape: WorkerShape) -> None:
        if shape in self.by_shape:
            return
        self.by_shape[shape] = {}
        for needs, lane in self.by_needs.items():
            if not needs.target and needs.met_by(shape):
                self.by_shape[shape][lane] = None
                insort(lane.shapes, shape)

    def remove_shape(self, shape: WorkerShape) -> None:
        for lane in self.by_shape.pop(shape):
            lane.shapes.remove(shape)

    def _open(self, needs: Needs) -> Lane:
        lane = self.by_needs[needs] = Lane(needs, SortedList(key=self.turn_of))
        if needs.target:
            self.by_target.setdefault(needs.target, {})[lane] = None
        else:
            lane.shapes = sorted(shape for shape in self.by_shape if needs.met_by(shape))
        for shape in lane.shapes:
            self.by_shape[shape][lane] = None
        return lane

    def _close(self, lane: Lane) -> None:
        needs = lane.needs
        del self.by_needs[needs]
        self.woken.pop(lane, None)
        for shape in lane.shapes:
            del self.by_shape[shape][lane]
        if needs.target:
            del self.by_target[needs.target][lane]
            if not self.by_target[needs.target]:
                del self.by_target[needs.target]
