"""Runs an attempt's commands one after another, and stops the one that runs when that is due."""

import asyncio
import errno
import math
import re
import signal
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.worker_service_pb2 import STOP_PEER_FAILED, Assignment, Ending
from gpuq_worker.attempt import endings
from gpuq_worker.attempt.limits import Limit
from gpuq_worker.keeper import tree as trees
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.container import DID_NOT_START
from gpuq_worker.keeper.run import Exit, Order
from gpuq_worker.node.cache import disk_use
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.runtime.process import Command
from gpuq_worker.threads import blocking

# With --no-overlap, the keeper kills the job at this share of its --lost-after.
OVERLAP_MARGIN = 0.85
# A command's helper tasks start after this delay, so a very short command needs none.
UNWATCHED_SECONDS = 0.02
# When another node has failed, nothing can be saved. The job gets only the time to say why it ends.
GRACE_AFTER_PEER = 1.0
# After a notice, the stop signal of a job without a handler is put off by this many quiet periods.
WAIT_AFTER_NOTICE = 1.2
_NO_SHELL = re.compile(rb"executable file .*not found|exec format error", re.I)
_NEEDS_CUDA = re.compile(rb"unsatisfied condition: cuda>=(\d\d\.\d)")

Task = Coroutine[Any, Any, None]


async def _nothing() -> None:
    """Stands for a step that a command does not need."""


@dataclass(frozen=True)
class Oversight:
    """What goes on around one command."""

    on_limit: Callable[[], None] | None = None
    """If it is given, `limits` apply. It must call Runner.stop()."""
    is_timed: bool = False
    """The command counts towards the time limit."""
    limits: Sequence[Limit] = ()
    stop_signal: int = signal.SIGTERM
    log_times: str = ""
    on_start: Callable[[], None] = lambda: None
    beside: Callable[[], list[Task]] = list
    """Makes the tasks that run for as long as the command does."""
    before_interruption: Callable[[], Task] = _nothing


class Runner:
    """Has at most one command running. Once it has been stopped or killed, it starts no other."""

    def __init__(
        self,
        workspace: Workspace,
        assigned_revision: int,
        spawn: Callable[[Task], asyncio.Task[None]],
    ) -> None:
        """`spawn` starts a task that the attempt owns."""
        self._workspace = workspace
        self._resources = workspace.resources
        self._spawn = spawn
        self._assigned_revision = assigned_revision
        self.spec = workspace.spec
        self.assignment = Assignment()
        self.stop_outcome = pb.OUTCOME_UNSPECIFIED
        """Why the attempt has been asked to end, if it has."""
        self._passed_limit: Limit | None = None
        self.has_notice = False
        """The node is shutting down, and may have little time."""
        self.tree: asyncio.Future[Exit] | None = None
        """The last command, done once all its processes are gone."""
        self.command = Command([], {})
        """The last command."""
        self.disk_free_at_start = 0
        self._killed = False
        self._lapsed_at = -math.inf
        self.limited_since = math.inf
        self._changed = asyncio.Event()

    @property
    def is_running(self) -> bool:
        return self.tree is not None and not self.tree.done()

    @property
    def stop_signal(self) -> int:
        return signal.Signals[f"SIG{self.spec.stop_signal or 'TERM'}"]

    def wake(self) -> None:
        """Call when the assignment has changed."""
        self._changed.set()

    def note_acknowledgement(self) -> None:
        """Call before an acknowledged beat renews the deadline."""
        if self.spec.no_overlap:
            if self._deadline() < now():
                self._lapsed_at = now()
            self.wake()

    def stop(self, outcome: pb.Outcome.ValueType) -> None:
        self.stop_outcome = outcome
        self.wake()

    def kill(self) -> None:
        self._killed = True
        if self.is_running:
            self._resources.keeper.stop(grace=0)
        self.wake()

    async def wait_until_gone(self) -> None:
        if self.tree is not None:
            await asyncio.wait([self.tree])

    async def run(self, command: Command, oversight: Oversight) -> Exit:
        keeper = self._resources.keeper
        if self._killed:  # Another command may have the keeper for hours.
            return Exit(asked=True)
        if not self._workspace.is_ahead:
            self._resources.stop_warming()
        async with keeper.turn:
            while not (self._may_start() or self.stop_outcome or self._killed):
                await self._pause(None)
            await keeper.ready.wait()
            if self.stop_outcome or self._killed:
                return Exit(asked=True)
            try:
                order = self._order(command, oversight)
            except OSError as error:
                return Exit(errno=error.errno or errno.EIO)
            self.command = command
            self.tree = keeper.run(order, oversight.on_start)
            if oversight.is_timed:
                self.limited_since = min(self.limited_since, now())
            return await self._watch(self.tree, oversight)

    async def take_over(self, oversight: Oversight) -> Exit:
        """Like run(), for the command in `tree`, which was started before the worker's upgrade."""
        assert self.tree is not None
        async with self._resources.keeper.turn:
            await self._resources.keeper.ready.wait()
            return await self._watch(self.tree, oversight)

    async def _watch(self, tree: asyncio.Future[Exit], oversight: Oversight) -> Exit:
        await asyncio.wait([tree], timeout=UNWATCHED_SECONDS)
        if tree.done():
            return tree.result()
        tasks = [*oversight.beside(), self._steer(oversight)]
        tasks += (self._enforce(limit, oversight) for limit in oversight.limits)
        helpers = [self._spawn(task) for task in tasks]
        try:
            return await asyncio.shield(tree)
        finally:
            for helper in helpers:
                helper.cancel()

    def may_put_off(self, quiet_periods: float) -> bool:
        """Whether the stop signal can wait for a save to settle, which it has done for so long.

        After a notice, a job that catches the signal gets it at once. Any other would only die of it.
        """
        if not (self.has_notice or self.assignment.group.is_urgent):
            return True
        has_handler = trees.has_handler(self.processes(), self.stop_signal)
        return not has_handler and quiet_periods < WAIT_AFTER_NOTICE

    def processes(self) -> list[trees.Process]:
        """Those of the command that runs."""
        return trees.descendants(self.command.runtime.first_process() or self._resources.keeper.pid)

    async def ending_of(self, exit: Exit, command: Command) -> Ending:
        """Returns the command's ending. A failure on a faulty node counts as LOST, not FAILED."""
        resources = self._resources
        fault = ""
        filled = 0
        if exit.status != 0 and not exit.asked:
            gpus = self._workspace.launch.gpus
            printed = self._workspace.log.tail() if exit.errno == DID_NOT_START else b""
            if gpus and (image := _NEEDS_CUDA.search(printed)):
                needs = pb.GpuNeeds(cuda_version=image[1].decode())
                if self.spec.cuda == "" and not cuda.is_met(needs, gpus[0]):
                    return endings.unfit_gpu(resources.name, needs, gpus[0])
            fault = await resources.health.check_node() or await resources.health.prove(gpus)
            if exit.disk_was_full and not fault:
                fault = "its disk was full"
            if exit.disk_was_full or resources.health.is_disk_full:
                filled = await blocking(self._room_taken)
                fault = "" if filled else fault
            if exit.errno == DID_NOT_START and not _NO_SHELL.search(printed):
                fault = fault or "it could not start the job's container; the log says why"
        ending = endings.of_exit(
            exit, self.stop_outcome, command.arguments[0], resources.name, fault
        )
        if filled and ending.outcome == pb.OUTCOME_FAILED:
            ending.MergeFrom(endings.filled_disk(resources.name, filled))
        if self._passed_limit and ending.outcome == pb.OUTCOME_TIMED_OUT:
            ending.MergeFrom(self._passed_limit.ending)
        return ending

    def _room_taken(self) -> int:
        """The bytes that the job has written, if they are most of the room that it had. Otherwise 0.

        A node that had hardly any room is at fault itself.
        """
        workspace, free = self._workspace, self.disk_free_at_start
        size = disk_use(workspace.work, since=time.time() - (now() - self.limited_since))
        return size if free >= self._resources.cache.margin and 2 * size >= free else 0

    def _order(self, command: Command, oversight: Oversight) -> Order:
        workspace = self._workspace
        gpus = [f"gpu-{gpu.uuid}" for gpu in workspace.launch.gpus]
        locks = [] if workspace.is_ahead else gpus or [f"cpu-{self._resources.name}"]
        return replace(
            workspace.order(command, self._assigned_revision, locks),
            grace=self.spec.grace_seconds,
            stop_signal=oversight.stop_signal,
            deadline=self._deadline(),
            log_times=oversight.log_times,
            log_reserve=str(self._resources.attempts.with_name("log-reserve")),
        )

    async def _steer(self, oversight: Oversight) -> None:
        """Passes on deadlines, and stops the command when it is asked to or runs out of time."""
        keeper = self._resources.keeper
        while not self.stop_outcome:
            self._renew_deadline()
            left = self.limited_since + (self.assignment.time_limit_seconds or math.inf) - now()
            if left <= 0 and oversight.on_limit:
                oversight.on_limit()
            await self._pause(left if 0 < left < math.inf else None)
        settling = asyncio.create_task(oversight.before_interruption())
        settling.add_done_callback(lambda _: self.wake())
        told = False
        try:
            while True:
                is_futile = self.assignment.stop == STOP_PEER_FAILED
                if not told and (
                    settling.done() or is_futile or self.stop_outcome == pb.OUTCOME_CANCELLED
                ):
                    grace = self.spec.grace_seconds
                    keeper.stop(min(grace, GRACE_AFTER_PEER) if is_futile else grace)
                    told = True
                self._renew_deadline()
                await self._pause(None)
        finally:
            settling.cancel()
            await asyncio.wait([settling])

    async def _enforce(self, limit: Limit, oversight: Oversight) -> None:
        await limit.wait_until_passed()
        if not self.stop_outcome and oversight.on_limit:
            self._passed_limit = limit
            oversight.on_limit()

    def _may_start(self) -> bool:
        """A --no-overlap job needs time left, or a short --lost-after could pass before it has started.

        After its deadline has lapsed, it may have been given up. That news can follow the first
        acknowledgement, so it waits for that of a later beat.
        """
        has_time = self._deadline() - now() >= self.assignment.lost_after_seconds / 2
        return has_time and self._resources.acknowledged_at >= self._lapsed_at

    def _renew_deadline(self) -> None:
        if self.spec.no_overlap:
            self._resources.keeper.set_deadline(self._deadline())

    def _deadline(self) -> float:
        """When the keeper must kill a --no-overlap job.

        It is counted from the sending of the last acknowledged beat, so it comes before the moment at
        which the coordinator may start the job elsewhere.
        """
        if not self.spec.no_overlap:
            return math.inf
        return self._resources.acknowledged_at + OVERLAP_MARGIN * self.assignment.lost_after_seconds

    async def _pause(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        self._changed.clear()
