"""Carries an attempt out: it prepares, runs and stores, and tells states.py what has happened."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from gpuq_host.logs import add_fields
from gpuq_sdk.errors import FencedError, StateError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_worker.attempt import endings, journal, limits, states
from gpuq_worker.attempt.chores import Chores
from gpuq_worker.attempt.hooks import HOOKS
from gpuq_worker.attempt.hooks.base import Context, Keep
from gpuq_worker.attempt.preparation import NotStarted, prepare
from gpuq_worker.attempt.runner import Oversight, Runner
from gpuq_worker.attempt.states import Effect
from gpuq_worker.attempt.transfers import Transfers
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.keeper.run import Exit
from gpuq_worker.node.open_folder import OpenFolder
from gpuq_worker.prepare import launch as launches
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.resources import Resources
from gpuq_worker.resuming.evidence import Evidence
from gpuq_worker.runtime import container
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command

log = logging.getLogger(__name__)

# An upgrade leaves the worker unheard for a second or two, which a job must be able to spare.
HANDOVER_SECONDS = 10


class Attempt:
    """Its state changes only in _handle(), and its folder outlives all its processes and threads."""

    def __init__(
        self,
        resources: Resources,
        fence: wire.Fence,
        launch: wire.Launch | None,
        assigned_revision: int = 0,
        record: EndingRecord | None = None,
    ) -> None:
        """Without a `launch`, it stores what is left in its folder, by `record` or by the one there."""
        self.fence = fence
        self._resources = resources
        self.state: states.State = states.Preparing() if launch else states.Storing()
        self.removed = asyncio.Event()
        """Set once its folder is gone."""
        self._killed = asyncio.Event()
        self._run_job: Callable[[], Awaitable[None]] | None = self._run if launch else None
        transfers = Transfers(resources, fence)
        workspace = Workspace(resources, fence, launch or wire.Launch(), transfers.open())
        chores = Chores(str(self), partial(resources.report, urgent=False), self.drop)
        if launch:
            record = journal.new(resources.node.boot_id)
        self._runner = Runner(workspace, assigned_revision, chores.group.create_task)
        self.context = Context(
            workspace=workspace,
            setting=workspace.bare_setting(),
            folder=OpenFolder(workspace.work),
            runner=self._runner,
            rounds=Rounds(fence.rank, workspace.spec.nodes, partial(resources.report, urgent=True)),
            resumption=Resumption(fence.job_id, workspace.log.tell),
            evidence=Evidence(fence.generation),
            chores=chores,
            transfers=transfers,
            store_trouble=transfers.trouble("its saves are not being stored"),
            record=record
            or journal.recover(workspace.folder, resources.node.boot_id, resources.name),
            on_checkpoint=self._on_checkpoint,
            files_cached=asyncio.Event(),
            report=self.report,
        )
        self._hooks = [make(self.context) for make in HOOKS]

    def __str__(self) -> str:
        return f"job {self.fence.job_id}, attempt {self.fence.generation}"

    @property
    def gone(self) -> bool:
        return isinstance(self.state, states.Gone)

    @property
    def is_dropped(self) -> bool:
        return self._killed.is_set()

    @property
    def will_be_kept(self) -> bool:
        return self.context.keep is not None

    @property
    def uses_gpu(self) -> bool:
        return states.uses_gpu(self.state)

    def place(self) -> Place:
        """Where a user's commands run beside the job. Raises StateError if none can run now."""
        runner, job_id = self._runner, self.fence.job_id
        may_enter = runner.is_running and runner.command.may_be_entered
        if isinstance(self.state, states.Preparing) and not may_enter:
            raise StateError(f"job {job_id} is being prepared; try again once it has started")
        if self.is_dropped or not may_enter:
            raise StateError(f"job {job_id} has just ended; `gpuqctl status {job_id}` says how")
        assert runner.tree is not None
        return self.context.workspace.place(self._resources.keeper, runner.command, runner.tree)

    def report(self) -> wire.AttemptReport:
        context = self.context
        report = states.report_of(self.state, self.fence)
        report.damaged.extend(context.workspace.damaged)
        report.notes.extend(map(endings.text, context.workspace.log.notes))
        report.progress = endings.text("; ".join(context.workspace.progress.copy().values()))
        if context.started_at:
            report.running_seconds = time.time() - context.started_at
        for hook in self._hooks:
            hook.describe(report)
        for failure in list(context.chores.failures.values())[:1]:
            report.trouble = endings.text(context.store_trouble.text or failure)
        return report

    def update(self, assignment: wire.Assignment) -> None:
        self._runner.assignment = assignment
        self._runner.wake()
        for hook in self._hooks:
            hook.update(assignment)
        if assignment.stop:
            self._handle(states.stop_request(assignment.stop))

    def give_notice(self) -> None:
        """Hands the job back, since the node is shutting down."""
        self._runner.has_notice = True
        self._handle(states.StopRequested(pb.OUTCOME_INTERRUPTED))

    def drop(self, keep: Keep | None = None) -> None:
        """Discards the attempt, which the coordinator has recorded as ended or fenced off."""
        if not self.is_dropped:
            self.context.keep = keep
            if not isinstance(self.state, states.Done):
                fields = {"job": self.fence.job_id, "attempt": self.fence.generation}
                log.warning("%s has been fenced off; discarding it", self, extra=fields)
        self._handle(states.Dropped(has_processes=self._runner.is_running))

    def prepare_handover(self) -> str:
        """Pauses the hooks. Returns what must happen before hand_over(), or else ""."""
        job = f"job {self.fence.job_id}"
        runner = self._runner
        if isinstance(self.state, states.Preparing):
            return f"{job} to start"
        if not (isinstance(self.state, states.Running) and runner.is_running):
            return f"{job} to end and be stored"
        has_own_limit = runner.spec.no_overlap or runner.spec.lost_after_seconds
        if has_own_limit and runner.assignment.lost_after_seconds < HANDOVER_SECONDS:
            return f"{job} to end, since its --lost-after is too short for a pause"
        return next(filter(None, (hook.pause() for hook in self._hooks)), "")

    def call_off_handover(self) -> None:
        for hook in self._hooks:
            hook.resume()

    def hand_over(self, state: RunningAttempt) -> None:
        context, runner = self.context, self._runner
        assert context.folder.descriptor is not None
        state.assignment.CopyFrom(runner.assignment)
        state.assignment.launch.CopyFrom(context.workspace.launch)
        state.report.CopyFrom(self.report())
        state.program = runner.command.arguments[0]
        state.limited_since = runner.limited_since
        state.disk_free_bytes = runner.disk_free_at_start
        state.started_at = context.started_at
        state.folder = context.folder.descriptor
        state.paths.extend(context.setting.paths)
        state.cache_locks.extend(self._resources.cache.copy_locks())
        for name, value in runner.command.variables.items():
            state.variables[endings.text(name)] = os.fsencode(value)
        for hook in self._hooks:
            hook.hand_over(state)

    def take_over(self, state: RunningAttempt) -> None:
        """Goes on with a job that the release before this one has started. Call it before live()."""
        context, runner, workspace = self.context, self._runner, self.context.workspace
        self.state = states.Running()
        self._run_job = self._go_on
        context.started_at = state.started_at
        context.folder.descriptor = state.folder
        context.setting = replace(
            context.setting,
            paths=list(state.paths) or context.setting.paths,
            runtime=container.left_in(workspace.folder),
        )
        variables = {name: os.fsdecode(value) for name, value in state.variables.items()}
        runner.command = Command([state.program], variables, context.setting.runtime)
        runner.assignment = state.assignment
        runner.limited_since = state.limited_since
        runner.disk_free_at_start = state.disk_free_bytes
        runner.tree = self._resources.keeper.exit
        workspace.log.notes.extend(state.report.notes)
        workspace.damaged.extend(state.report.damaged)
        for descriptor in state.cache_locks:
            workspace.uses.callback(os.close, descriptor)
        for hook in self._hooks:
            hook.take_over(state)

    async def live(self) -> None:
        """Runs the attempt and cleans up after it. If this is cancelled, the folder stays on disk."""
        add_fields(job=self.fence.job_id, attempt=self.fence.generation)
        work = asyncio.create_task(self._work_until_done())
        try:
            await self._killed.wait()
            await self._runner.wait_until_gone()
            self._handle(states.Cleared())
            for hook in self._hooks:
                await hook.killed()
        finally:
            self.context.transfers.stop()
            work.cancel()
            await asyncio.wait([work])
        for hook in self._hooks:
            await hook.close()
        self.removed.set()

    def _handle(self, event: states.Event) -> None:
        self.state, effects = states.step(self.state, event)
        for effect in effects:
            match effect, self.state:
                case Effect.STOP, states.Stopping(outcome):
                    self._runner.stop(outcome)
                    self.context.workspace.remote.stop.set()
                case Effect.KILL, _:
                    self.context.transfers.stop()
                    self._runner.kill()
                    self._killed.set()
                case Effect.REPORT_NOW | Effect.REPORT_SOON, _:
                    self._resources.report(urgent=effect is Effect.REPORT_NOW)

    async def _work_until_done(self) -> None:
        try:
            async with self.context.chores.group:
                if self._run_job is not None:
                    await self._run_job()
                await self._store()
        except* (FencedError, StoppedError):
            self.drop()
        except* Exception:
            # A driver that has failed can no longer look after the job.
            log.exception("%s failed inside the worker", self)
            self._runner.kill()
            await self._runner.wait_until_gone()
            why = f"{self._resources.name} failed; its log says how"
            self._handle(states.Stored(endings.lost(why)))

    async def _run(self) -> None:
        context = self.context
        try:
            await prepare(context, self._hooks, self._limits())
        except NotStarted as early:
            context.record.ending.CopyFrom(early.ending)
            context.record.stored = True
            return
        command = launches.job_command(context.workspace, context.setting)
        self._runner.disk_free_at_start = self._resources.node.disk_free()
        log.info("%s starts", self)
        await self._finish(await self._runner.run(command, self._oversight()), command)

    async def _go_on(self) -> None:
        for hook in self._hooks:
            hook.started()
        await self._finish(await self._runner.take_over(self._oversight()), self._runner.command)

    async def _finish(self, exit: Exit, command: Command) -> None:
        context = self.context
        context.folder.bring_home()
        ending = await self._runner.ending_of(exit, command)
        context.record.ending.CopyFrom(endings.with_likely_cause(ending, context.workspace))
        has_uploads = [hook.exited(exit) for hook in self._hooks]
        if any(has_uploads):
            self._handle(states.Exited())
        for hook in self._hooks:
            await hook.complete_record(exit)
        context.save_record()

    async def _store(self) -> None:
        context = self.context
        context.chores.stop_retrying()
        for hook in self._hooks:
            await hook.store()
        for hook in self._hooks:
            await hook.flush()
        ending = context.unstored or context.record.ending
        self._handle(states.Stored(ending))
        outcome = pb.Outcome.Name(ending.outcome).removeprefix("OUTCOME_")
        log.info("%s ended: %s %s", self, outcome, ending.message)

    def _limits(self) -> Oversight:
        return Oversight(
            on_limit=partial(self._handle, states.StopRequested(pb.OUTCOME_TIMED_OUT)),
            is_timed=True,
            limits=limits.of_job(
                self._runner.spec,
                self.context.rounds,
                [hook.activity for hook in self._hooks],
                [hook.work for hook in self._hooks],
            ),
        )

    def _oversight(self) -> Oversight:
        workspace = self.context.workspace
        return replace(
            self._limits(),
            stop_signal=self._runner.stop_signal,
            log_times=str(workspace.log.times) if workspace.spec.metrics else "",
            on_start=self._on_start,
            beside=lambda: [task for hook in self._hooks for task in hook.beside()],
            before_interruption=self._before_stop,
        )

    def _on_start(self) -> None:
        self.context.started_at = time.time()
        self._handle(states.Started())
        for hook in self._hooks:
            hook.started()

    def _on_checkpoint(self) -> None:
        for hook in self._hooks:
            hook.checkpoint_taken()

    async def _before_stop(self) -> None:
        for hook in self._hooks:
            await hook.before_stop()
        for hook in self._hooks:
            hook.before_signal()
