"""The stages at which a hook is called, and what the hooks of one attempt share."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.job_pb2 import OUTCOME_LOST
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_sdk.v1.worker_service_pb2 import Assignment, AttemptReport, Ending
from gpuq_worker.attempt import journal
from gpuq_worker.attempt.chores import Chores
from gpuq_worker.attempt.runner import Runner, Task
from gpuq_worker.attempt.transfers import StoreTrouble, Transfers
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.keeper.run import Exit
from gpuq_worker.metrics.curves import Curves
from gpuq_worker.node.open_folder import OpenFolder
from gpuq_worker.prepare import steps
from gpuq_worker.prepare.workspace import Setting, Workspace
from gpuq_worker.resuming.evidence import Evidence
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

T = TypeVar("T")
Keep = Callable[[Workspace, Setting, Mapping[str, str], EndingRecord], None]
"""Takes over an attempt's folder, with the variables that its job had."""


class UnfitGpu(Exception):
    """The job's software cannot use this node's GPU, so its command is not started."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.message)
        self.ending = ending


@dataclass
class Context:
    """The driver makes it once."""

    workspace: Workspace
    setting: Setting
    """As far as the preparation has come."""
    folder: OpenFolder
    runner: Runner
    rounds: Rounds
    resumption: Resumption
    evidence: Evidence
    chores: Chores
    transfers: Transfers
    store_trouble: StoreTrouble
    record: EndingRecord
    on_checkpoint: Callable[[], None]
    """Has every hook told of a new capture."""
    files_cached: asyncio.Event
    """Set once a later attempt of the job can find this one's saved files in the cache."""
    report: Callable[[], AttemptReport]
    """The attempt's report as it stands, for what another hook knows."""
    readings: Curves = field(default_factory=Curves)
    """What the job's processes have used, as series. Only the event loop touches them."""
    started_at: float = 0
    """When the job's command started, by the wall clock; 0 until it has."""
    is_record_saved: bool = True
    discards_files: bool = False
    """Nothing more of what the job has written is to be stored."""
    unstored: Ending | None = None
    """The ending to report instead of the record's, if the result could not be stored."""
    visitors: int = 0
    """How many connections into the job are open."""
    keep: Keep | None = None
    """What takes the folder over when the attempt is dropped. Otherwise that is deleted."""

    @cached_property
    def is_slow(self) -> bool:
        """Whether the preparation downloads, installs or runs something, and not only writes a script."""
        return steps.is_slow(self.workspace.launch) or bool(self.workspace.spec.setup)

    async def take(self, step: Callable[[], T]) -> T:
        """Takes a blocking step of the preparation, unless the attempt has been stopped."""
        self.workspace.remote.check()
        # Handing a quick step to a thread would take longer than the step.
        return await blocking(step) if self.is_slow else step()

    def save_record(self) -> None:
        try:
            journal.save(self.record, self.workspace.folder)
            self.is_record_saved = True
        except OSError as error:
            self.is_record_saved = False
            log.warning("the job's ending will not survive a restart: %s", error.strerror)

    @property
    def has_unstored_files(self) -> bool:
        return self.unstored is not None or self.record.ending.has_unstored_files

    @property
    def is_hurried(self) -> bool:
        """A job that must run again does not wait long for its log and its metrics."""
        return self.record.ending.outcome == OUTCOME_LOST


class Hook:
    """The stages are listed in their order, and do nothing unless a hook says so.

    A job that does not start goes straight to store(), and so does one that a restarted worker finds.
    An attempt that is dropped goes from any stage to close().
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    async def begin(self) -> None:
        """The attempt's folder has been made, and nothing has been downloaded yet."""

    async def before_setup(self) -> None:
        """The job has a --setup, which runs next."""

    async def prepared(self) -> None:
        """Nothing but the job's own command is left to run."""

    async def starting(self) -> None:
        """Every hook is prepared."""

    def started(self) -> None:
        """The job's command runs, or has been taken over at an upgrade."""

    def beside(self) -> list[Task]:
        """The tasks to run for as long as the command does. A very short command gets none."""
        return []

    def checkpoint_taken(self) -> None:
        """A capture awaits its upload."""

    async def before_stop(self) -> None:
        """The job is about to get its stop signal, and will run again."""

    def before_signal(self) -> None:
        """Every hook is ready for the stop signal."""

    def exited(self, exit: Exit) -> bool:
        """The record has the job's ending. Returns whether this hook has anything left to upload."""
        return False

    async def complete_record(self, exit: Exit) -> None:
        """Adds to the record what a restarted worker needs. The record is saved afterwards."""

    async def store(self) -> None:
        """Uploads what is left. The job's files are still in its folder."""

    async def flush(self) -> None:
        """The ending is reported once this has returned."""

    async def killed(self) -> None:
        """The attempt has been dropped, and its processes are gone. Its threads may still run."""

    async def close(self) -> None:
        """Its tasks have ended too."""

    # The following can be called at any stage.

    def update(self, assignment: Assignment) -> None:
        """The coordinator has sent the assignment again, perhaps with changes."""

    def describe(self, report: AttemptReport) -> None:
        """Adds to the attempt's report. A later hook's `trouble` replaces an earlier one's."""

    async def activity(self) -> object:
        """Something that changes whenever the job shows life, for its --silence-limit."""
        return None

    async def work(self) -> object:
        """Something that changes while the job is busy in any other way, for its --idle-limit."""
        return None

    def pause(self) -> str:
        """The worker is about to be upgraded. Returns what it must wait for, or else ""."""
        return ""

    def resume(self) -> None:
        """The upgrade has been called off."""

    def hand_over(self, state: RunningAttempt) -> None:
        """Adds what take_over() will need in the next release."""

    def take_over(self, state: RunningAttempt) -> None:
        """Called in place of the stages before started()."""
