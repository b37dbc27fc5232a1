"""The states of an attempt on its worker, and the one pure function that moves between them.

    Preparing -> Running -> Storing -> Done -> Gone
        |           |          ^
        +-------> Stopping ----+          any state -> Discarding -> Gone

A dropped attempt without processes goes straight to Gone, and one with nothing to upload skips Storing.

Only two events stop a job's processes: StopRequested and Dropped. There is no event for trouble with
the coordinator or the store. Outside these states, the keeper kills a --no-overlap job that is cut
off, and the driver kills a job if the driver itself fails.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire


@dataclass(frozen=True)
class Preparing:
    """The job's files are being fetched, and its environment is being built."""

    phase: ClassVar = wire.PHASE_PREPARING


@dataclass(frozen=True)
class Running:
    """The job's own command has started."""

    phase: ClassVar = wire.PHASE_RUNNING


@dataclass(frozen=True)
class Stopping:
    """The job has been asked to end, and may still save."""

    phase: ClassVar = wire.PHASE_STOPPING
    outcome: pb.Outcome.ValueType


@dataclass(frozen=True)
class Storing:
    """Its processes are gone and the GPU is free, while its result and its log are uploaded."""

    phase: ClassVar = wire.PHASE_UPLOADING


@dataclass(frozen=True)
class Done:
    """The attempt reports its ending until the coordinator drops it."""

    phase: ClassVar = wire.PHASE_DONE
    ending: wire.Ending


@dataclass(frozen=True)
class Discarding:
    """It has been fenced off, and keeps the GPU until its last process has died."""

    phase: ClassVar = wire.PHASE_DISCARDING


@dataclass(frozen=True)
class Gone:
    """It is no longer reported."""

    phase: ClassVar = wire.PHASE_UNSPECIFIED


State = Preparing | Running | Stopping | Storing | Done | Discarding | Gone


@dataclass(frozen=True)
class Started:
    """The job's own command has started."""


@dataclass(frozen=True)
class StopRequested:
    """The coordinator, a signal to the worker, or one of the job's own limits asks the job to end."""

    outcome: pb.Outcome.ValueType


@dataclass(frozen=True)
class Exited:
    """All its processes are gone, and there is something left to upload."""


@dataclass(frozen=True)
class Stored:
    """Nothing is left to upload."""

    ending: wire.Ending


@dataclass(frozen=True)
class Dropped:
    """The coordinator has recorded the attempt's ending, or has fenced the attempt off."""

    has_processes: bool


@dataclass(frozen=True)
class Cleared:
    """The processes of a dropped attempt are gone."""


Event = Started | StopRequested | Exited | Stored | Dropped | Cleared


class Effect(Enum):
    """What the driver must do, in the order given."""

    STOP = auto()
    """Call off the downloads, and stop the command with its grace period."""
    KILL = auto()
    """Call off all transfers, kill the processes, and delete the folder once they are gone."""
    REPORT_NOW = auto()
    REPORT_SOON = auto()
    """The report may wait a moment, to travel with the next change."""


def step(state: State, event: Event) -> tuple[State, list[Effect]]:
    """Returns the next state and its effects. A late or repeated event changes nothing."""
    match state, event:
        case Preparing(), Started():
            return Running(), [Effect.REPORT_SOON]
        case Preparing() | Running(), StopRequested(outcome):
            return Stopping(outcome), [Effect.STOP, Effect.REPORT_NOW]
        case Stopping(earlier), StopRequested(pb.OUTCOME_CANCELLED) if (
            earlier != pb.OUTCOME_CANCELLED
        ):
            return Stopping(pb.OUTCOME_CANCELLED), [Effect.STOP]
        case Preparing() | Running() | Stopping(), Exited():
            return Storing(), [Effect.REPORT_NOW]
        case Preparing() | Running() | Stopping() | Storing(), Stored(ending):
            return Done(ending), [Effect.REPORT_NOW]
        case Done(), Dropped():
            return Gone(), [Effect.KILL, Effect.REPORT_SOON]
        case Preparing() | Running() | Stopping() | Storing(), Dropped(has_processes):
            return Discarding() if has_processes else Gone(), [Effect.KILL, Effect.REPORT_NOW]
        case Discarding(), Cleared():
            return Gone(), [Effect.REPORT_NOW]
    return state, []


def uses_gpu(state: State) -> bool:
    return isinstance(state, Preparing | Running | Stopping | Discarding)


def stop_request(stop: wire.Stop.ValueType) -> StopRequested:
    """Any request but a cancel is an interruption, even one that this release does not know."""
    is_cancel = stop == wire.STOP_CANCEL
    return StopRequested(pb.OUTCOME_CANCELLED if is_cancel else pb.OUTCOME_INTERRUPTED)


def report_of(state: State, fence: wire.Fence) -> wire.AttemptReport:
    ending = state.ending if isinstance(state, Done) else None
    return wire.AttemptReport(fence=fence, phase=state.phase, ending=ending)
