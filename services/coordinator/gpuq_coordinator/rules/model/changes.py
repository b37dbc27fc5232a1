"""What a batch of rules has changed, for the engine to commit and then to act on."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gpuq_coordinator.rules.model.records import Key


class Measure(Enum):
    """What the metrics count or time."""

    WAIT = auto()
    DISPATCH = auto()
    JOB_ENDED = auto()
    REQUEUE = auto()
    REFUSAL = auto()
    CHECKPOINT = auto()
    UPLOADED_BYTES = auto()
    COMMIT = auto()


@dataclass
class Changes:
    """All that has changed since the last commit."""

    records: dict[Key, None] = field(default_factory=dict)
    """The records to write or delete, in the order in which they first changed."""
    dispatch: set[str] = field(default_factory=set)
    """Workers that must be sent their assignments."""
    hang_up: set[str] = field(default_factory=set)
    """Workers whose streams must be closed."""
    observed: set[int] = field(default_factory=set)
    """Jobs whose watchers must look again, although no record changed."""
    jobs_to_collect: set[int] = field(default_factory=set)
    users_to_collect: set[str] = field(default_factory=set)
    """Jobs and users whose areas of the store may hold garbage now."""
    measured: list[tuple[Measure, float, str]] = field(default_factory=list)
    """The measurements, each with its amount, and a label if its metric has one."""
