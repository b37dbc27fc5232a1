"""Carries an attempt out: it prepares, runs and stores, and tells states.py what has happened."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from gpuq_host.logs import add_fields
from gpuq_sdk.errors import FencedError, StateError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_worker.attempt import endings, journal, states
from gpuq_worker.attempt.chores import Chores
from gpuq_worker.attempt.log_sender import LogSender
from gpuq_worker.attempt.metric_sender import MetricSender
from gpuq_worker.attempt.preparation import NotStarted, Preparation
from gpuq_worker.attempt.runner import Hooks, Runner, Task
from gpuq_worker.attempt.saving import Saving
from gpuq_worker.attempt.states import Effect
from gpuq_worker.attempt.store_trouble import StoreTrouble
from gpuq_worker.checkpoint.uploader import NoRoomError
from gpuq_worker.keeper.run import Exit
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import sync_disk
from gpuq_worker.prepare import launch as launches
from gpuq_worker.prepare import steps
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.resources import Resources
from gpuq_worker.runtime.container import ContainerRuntime
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command, ProcessRuntime
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

LAST_LOG_SECONDS = 1.0
# An upgrade leaves the worker unheard for a second or two, which a job must be able to spare.
HANDOVER_SECONDS = 10


class Attempt:
    """One attempt. Its state changes only in _handle(), and its folder outlives all its processes
    and threads.
    """

    def __init__(
        self,
        resources: Resources,
        fence: wire.Fence,
        launch: wire.Launch | None,
        assigned_revision: int = 0,
        record: EndingRecord | None = None,
    ) -> None:
        """`launch` is None for an attempt that has left its folder on disk. Its `record` is read
        from there, unless it is given.
        """
        self.fence, self._resources = fence, resources
        self._log_fields = {"job": fence.job_id, "attempt": fence.generation}
        self.state: states.State = states.Preparing() if launch else states.Storing()
        self.removed = asyncio.Event()
        """Set once its folder is gone."""
        self.files_cached = asyncio.Event()
        """Set once a later attempt of the job can find this one's saved files in the cache."""
        self.store_trouble = StoreTrouble("its saves are not being stored", self._on_store_trouble)
        self._log_trouble = StoreTrouble("its log is not being stored", self._on_store_trouble)
        self._group, self._killed = asyncio.TaskGroup(), asyncio.Event()
        self._chores = Chores(str(self), lambda: resources.report(urgent=False))
        self._downloads, self._log_uploads = (
            resources.remote(),
            resources.remote(self._log_trouble.note),
        )
        self._uploads = resources.remote(self.store_trouble.note)
        self._workspace = Workspace(resources, fence, launch or wire.Launch(), self._downloads)
        self._log = LogSender(self._workspace.log, fence, self._log_uploads)
        self._runner = Runner(
            self._workspace,
            assigned_revision,
            spawn=self._group.create_task,
            log_state=self._log.state,
            on_limit=lambda: self.stop(pb.OUTCOME_TIMED_OUT),
        )
        self._saving = Saving(self._workspace, self._uploads)
        self._saving.uploader.may_wait_for_room = self._may_wait_for_room
        self._cancelled = asyncio.Event()
        self._unstored: wire.Ending | None = None
        """The ending to report instead of the record's, if the result could not be stored."""
        self._sending: asyncio.Task[None] | None = None
        self._metrics: MetricSender | None = None
        self._measuring: asyncio.Task[None] | None = None
        self._uploading: asyncio.Task[None] | None = None
        self._is_new, self._record_is_saved = launch is not None, True
        self._exited_at = 0.0
        self._command: Command | None = None
        """The job's own command, once it is about to start."""
        self.keep: Callable[[Workspace, Mapping[str, str], EndingRecord], None] | None = None
        """If it is set when the attempt is dropped, it takes the folder over, which is then not deleted."""
        if self._is_new:
            self.record = journal.new(resources.node.boot_id)
        else:
            self.record = record or journal.recover(
                self._workspace.folder, resources.node.boot_id, resources.name
            )
            self._find_container()

    def __str__(self) -> str:
        return f"job {self.fence.job_id}, attempt {self.fence.generation}"

    @property
    def gone(self) -> bool:
        return isinstance(self.state, states.Gone)

    @property
    def is_dropped(self) -> bool:
        return self._killed.is_set()

    @property
    def has_unstored_files(self) -> bool:
        return self._unstored is not None or self.record.ending.has_unstored_files

    @property
    def uses_gpu(self) -> bool:
        return states.uses_gpu(self.state)

    def place(self) -> Place:
        """Where a user's commands run beside the job. Raises StateError if none can run now."""
        workspace, keeper, job = self._workspace, self._resources.keeper, f"job {self.fence.job_id}"
        # An installer that runs on the node is no way into a job that belongs in a container.
        is_outside = workspace.needs_container and isinstance(workspace.runtime, ProcessRuntime)
        if isinstance(self.state, states.Preparing) and (is_outside or not self._runner.is_running):
            raise StateError(f"{job} is being prepared; try again once it has started")
        if self.is_dropped or not self._runner.is_running:
            raise StateError(f"{job} has just ended; `gpuqctl status {self.fence.job_id}` says how")
        if not keeper.hosts_visits:
            raise StateError(
                f"{job} was started by a release without exec; a later job can be entered"
            )
        assert self._runner.tree is not None
        variables, ended = self._runner.variables, self._runner.tree
        return workspace.place(keeper, variables, ended)

    def report(self) -> wire.AttemptReport:
        report = states.report_of(self.state, self.fence)
        report.damaged.extend(self._workspace.damaged)
        report.notes.extend(map(endings.text, self._workspace.notes))
        report.ended_seconds = self._exited_at and max(time.time() - self._exited_at, 0)
        if self._workspace.spec.nodes:
            report.member.CopyFrom(self._workspace.rounds.said)
            report.member.exit_age_seconds = report.ended_seconds
        report.versions = self._workspace.versions
        if (silent_seconds := self._log.silent_seconds()) is not None:
            report.silent_seconds = silent_seconds
        self._saving.describe(report, endings.text)
        if self._metrics is not None:
            is_done = isinstance(self.state, states.Done)
            (report.notes if is_done else report.warnings).extend(self._metrics.notes(is_done))
        troubles = [self.store_trouble.text, *self._chores.failures.values(), report.trouble]
        troubles.append(self._log_trouble.text)
        report.trouble = endings.text(next(filter(None, troubles), ""))
        return report

    def update(self, assignment: wire.Assignment) -> None:
        self._runner.assignment = assignment
        self._runner.wake()
        self._log.set_followed(assignment.followed)
        self._workspace.rounds.hear(assignment.group)
        self._saving.exclude(assignment.exclude)
        if assignment.stop == wire.STOP_CANCEL:
            self._cancelled.set()
        if assignment.stop:
            self._handle(states.stop_request(assignment.stop))

    def stop(self, outcome: pb.Outcome.ValueType) -> None:
        self._handle(states.StopRequested(outcome))

    def give_notice(self) -> None:
        """Hands the job back, since the node is shutting down."""
        self._runner.has_notice = True
        self.stop(pb.OUTCOME_INTERRUPTED)

    def note_acknowledgement(self) -> None:
        if self._workspace.spec.no_overlap:
            self._runner.wake()

    def drop(self) -> None:
        """Discards the attempt, which the coordinator has recorded as ended or fenced off."""
        if not isinstance(self.state, states.Done | states.Discarding | states.Gone):
            log.warning("%s has been fenced off; discarding it", self, extra=self._log_fields)
        self._handle(states.Dropped(has_processes=self._runner.is_running))

    def prepare_handover(self) -> str:
        """Pauses the checkpoints. Returns what must happen before hand_over(), or else ""."""
        job, spec = f"job {self.fence.job_id}", self._workspace.spec
        if isinstance(self.state, states.Preparing):
            return f"{job} to start"
        if not (isinstance(self.state, states.Running) and self._runner.is_running):
            return f"{job} to end and be stored"
        if spec.nodes:
            return f"{job} to end, since it has --nodes"
        has_own_limit = spec.no_overlap or spec.lost_after_seconds
        if has_own_limit and self._runner.assignment.lost_after_seconds < HANDOVER_SECONDS:
            return f"{job} to end, since its --lost-after is too short for a pause"
        self._saving.checkpointer.is_paused = True
        return "" if self._saving.checkpointer.is_at_rest else f"a checkpoint of {job} to be stored"

    def call_off_handover(self) -> None:
        if self._command is not None:
            self._saving.checkpointer.is_paused = False

    def hand_over(self, state: RunningAttempt) -> None:
        assert self._command is not None
        state.assignment.CopyFrom(self._runner.assignment)
        state.assignment.launch.CopyFrom(self._workspace.launch)
        state.report.CopyFrom(self.report())
        state.program, state.limited_since = self._command.arguments[0], self._runner.limited_since
        state.cache_locks.extend(self._resources.cache.copy_locks())
        for name, value in self._runner.variables.items():
            state.variables[endings.text(name)] = os.fsencode(value)
        self._saving.hand_over(state)

    def take_over(self, state: RunningAttempt) -> None:
        """Goes on with a job that the release before this one has started. Call it before live()."""
        workspace, runner = self._workspace, self._runner
        self.state, self._command = states.Running(), Command([state.program], {})
        runner.assignment, runner.limited_since = state.assignment, state.limited_since
        runner.tree = self._resources.keeper.exit
        runner.variables = {name: os.fsdecode(value) for name, value in state.variables.items()}
        self._find_container()
        workspace.versions = state.report.versions
        workspace.notes.extend(state.report.notes)
        workspace.damaged.extend(state.report.damaged)
        for descriptor in state.cache_locks:
            workspace.uses.callback(os.close, descriptor)
        self._saving.take_over(state)
        self._log.take_over()

    def _find_container(self) -> None:
        workspace = self._workspace
        workspace.runtime = ContainerRuntime.left_in(workspace.folder) or workspace.runtime

    async def live(self) -> None:
        """Runs the attempt and cleans up after it.

        If this task is cancelled, as when the worker exits, the folder stays for the next process.
        """
        add_fields(**self._log_fields)
        work = asyncio.create_task(self._work_until_done())
        try:
            await self._killed.wait()
            await self._runner.wait_until_gone()
            self._handle(states.Cleared())
            if self.keep is None:
                await self._cache_files()
        finally:
            self._stop_transfers()
            work.cancel()
            await asyncio.wait([work])
        if self._saving.is_sending_bulk:
            await blocking(self._saving.stop_bulk)
        if self.keep is None:
            self._saving.discard_stray_folder()
        self._saving.close()
        self._find_container()  # It may have been created although that command failed.
        if isinstance(self._workspace.runtime, ContainerRuntime):
            await blocking(self._workspace.runtime.close)
        self._workspace.uses.close()
        if self.keep is None:
            self._workspace.layer_use.close()
            self._resources.folders.discard(self._workspace.folder)
        else:
            self.files_cached.set()
            keep, self.keep = self.keep, None
            keep(self._workspace, self._runner.variables if self._command else {}, self.record)
        if steps.is_slow(self._workspace.launch):
            await blocking(self._release_cache)
        self.removed.set()

    def _handle(self, event: states.Event) -> None:
        """The only place where the state changes."""
        self.state, effects = states.step(self.state, event)
        for effect in effects:
            match effect, self.state:
                case Effect.STOP, states.Stopping(outcome):
                    self._runner.stop(outcome)
                    self._downloads.stop.set()
                case Effect.KILL, _:
                    self._stop_transfers()
                    self._runner.kill()
                    self._killed.set()
                case Effect.REPORT_NOW | Effect.REPORT_SOON, _:
                    self._resources.report(urgent=effect is Effect.REPORT_NOW)

    async def _work_until_done(self) -> None:
        try:
            async with self._group:
                if self._command is not None:
                    await self._finish(await self._runner.take_over(self._job_hooks()))
                elif self._is_new:
                    await self._run()
                await self._store()
        except* (FencedError, StoppedError):
            self.drop()
        except* Exception:
            log.exception("%s failed inside the worker", self)
            await self._give_up()

    async def _give_up(self) -> None:
        """Kills the job and reports it lost, since a failed driver can no longer look after it."""
        self._runner.kill()
        await self._runner.wait_until_gone()
        self._handle(
            states.Stored(endings.lost(f"{self._resources.name} failed; its log says how"))
        )

    async def _run(self) -> None:
        record = self.record
        preparation = Preparation(self._workspace, self._runner, self._saving, self._downloads)
        if preparation.is_slow:
            self._send_log()
        try:
            await preparation.run()
        except NotStarted as early:
            record.ending.CopyFrom(early.ending)
            record.stored = True
            return

        if preparation.is_slow:
            self._group.create_task(blocking(self._downloads.end_downloads))
        self._command = launches.job_command(self._workspace)
        log.info("%s starts", self)
        await self._finish(await self._runner.run(self._command, self._job_hooks()))

    async def _finish(self, exit: Exit) -> None:
        """Records how the job has ended, and waits for the checkpoints that it has taken."""
        assert self._command is not None
        self._saving.return_folder()
        record, ending = self.record, await self._runner.ending_of(exit, self._command)
        record.ending.CopyFrom(endings.with_likely_cause(ending, self._workspace))
        self._exited_at = exit.at
        if self._workspace.spec.nodes:  # The other nodes must not wait for this one's upload.
            self._workspace.rounds.say(exit=record.ending)
        has_run = exit.started and not exit.cause
        has_files = has_run and not self._saving.is_untouched()
        if has_files or not self._log.is_empty or (self._metrics and self._metrics.is_needed):
            self._handle(states.Exited())
        record.stored = not (has_files and await self._saving.finish(record, exit))
        self._save_record()
        if self._uploading is not None:
            # The node may be about to vanish, so a newer save does not wait for an older one.
            overtakes = exit.asked and record.resumable and self._saving.has_newer_save
            self._saving.checkpointer.end_checkpoints(abandon=overtakes)
            await self._uploading

    def _job_hooks(self) -> Hooks:
        spec, checkpointer = self._workspace.spec, self._saving.checkpointer
        stop_signal = signal.Signals[f"SIG{spec.stop_signal or 'TERM'}"]
        may_wait = partial(self._runner.may_put_off, stop_signal)

        def on_start() -> None:
            checkpointer.started_at = time.time()
            self._handle(states.Started())
            self._send_metrics()

        def on_checkpoint() -> None:
            self._log.store_soon()
            if self._metrics is not None:
                self._metrics.store_soon()

        def beside() -> list[Task]:
            self._send_log()
            self._send_metrics()  # A job that was taken over at an upgrade has no on_start().
            self._uploading = self._group.create_task(checkpointer.upload_checkpoints())
            return [
                self._chores.run(
                    "no checkpoint can be taken",
                    lambda: checkpointer.take_checkpoints(on_checkpoint),
                ),
                self._chores.run("its folder cannot be searched", self._saving.watch_folder),
            ]

        return Hooks(
            limited=True,
            stop_signal=stop_signal,
            log_times=str(self._workspace.log_times) if spec.metrics else "",
            on_start=on_start,
            beside=beside,
            before_interruption=lambda: checkpointer.settle(spec.grace_seconds, may_wait),
            saved_state=checkpointer.saved_state,
        )

    def _send_log(self) -> None:
        if self._sending is None:
            self._sending = self._start_sending("its log cannot be sent", self._log.run)

    def _send_metrics(self) -> None:
        saving = self._saving
        started_at = saving.checkpointer.started_at
        if self._metrics is None and started_at and not self.fence.rank:
            self._metrics = MetricSender(
                self._workspace,
                saving.root,
                started_at,
                lambda: list(saving.checkpointer.written.event_files),
            )
            self._measuring = self._start_sending("its metrics cannot be sent", self._metrics.run)

    def _start_sending(self, complaint: str, chore: Callable[[], Task]) -> asyncio.Task[None]:
        async def send() -> None:
            try:
                await self._chores.run(complaint, chore)
            except FencedError:
                # Drop the attempt now: its other tasks may be waiting for transfers to stop.
                self.drop()

        return self._group.create_task(send())

    async def _store(self) -> None:
        record = self.record
        self._chores.stop_retrying()
        self._log.end()
        if not self._log.is_empty:
            self._send_log()
        if not record.stored:
            await self._store_result()
        if self._metrics is not None:
            await self._chores.run("its metrics cannot be read", self._metrics.read_the_rest)
        # This comes before the ending is reported, since the next attempt or job may start at once.
        # A restarted worker that found an outdated record would store the result again, without them.
        # A failed job's files stay in its folder for now, since that may be kept.
        has_failed = record.ending.outcome in (pb.OUTCOME_FAILED, pb.OUTCOME_TIMED_OUT)
        if self._record_is_saved and not (has_failed or self.has_unstored_files):
            await self._cache_files()
        if senders := [task for task in (self._sending, self._measuring) if task is not None]:
            # A job that must run again does not wait long for its log and its metrics.
            hurried = record.ending.outcome == pb.OUTCOME_LOST
            while (await asyncio.wait(senders, timeout=LAST_LOG_SECONDS))[1]:
                if hurried or (self._unstored and self._log_trouble.text):
                    break
            for task in senders:
                task.cancel()
        ending = self._unstored or record.ending
        self._handle(states.Stored(ending))
        outcome = pb.Outcome.Name(ending.outcome).removeprefix("OUTCOME_")
        log.info("%s ended: %s %s", self, outcome, ending.message)

    async def _store_result(self) -> None:
        record = self.record
        try:
            await self._store_when_there_is_room()
            record.stored = True
        except (FencedError, StoppedError):
            raise
        except Exception as error:
            # Whatever went wrong, the folder holds the only copy of the job's work.
            log.warning("the result of %s could not be stored: %r", self, error)
            name, job_id = self._resources.name, self.fence.job_id
            self._unstored = endings.output_failed(record.ending, job_id, name, str(error))
            self._workspace.notes += [self._unstored.message] if self._cancelled.is_set() else []
            await blocking(sync_disk, os.fsencode(self._workspace.folder))
            record.is_synced = True
        self._save_record()

    async def _store_when_there_is_room(self) -> None:
        may_repeat = True
        while True:
            try:
                return await blocking(self._saving.store_result, self.record)
            except StateError:
                # A BeginUpload that had timed out may have arrived late, and closed this upload.
                if not may_repeat:
                    raise
                may_repeat = False
            except NoRoomError:
                self.store_trouble.note_lasting(
                    f"the store has no room for them; free some, or run `gpuqctl cancel "
                    f"{self.fence.job_id}` and fetch them from the node"
                )
                with suppress(TimeoutError):
                    pause = self._saving.uploader.pause_when_full
                    await asyncio.wait_for(self._cancelled.wait(), pause)
                self.store_trouble.note("")
                if self._cancelled.is_set():
                    raise

    def _may_wait_for_room(self) -> bool:
        """A cancel must end a job whose files the store cannot take. They then stay on the node."""
        return not (self._cancelled.is_set() and self.store_trouble.text)

    async def _cache_files(self) -> None:
        workspace = self._workspace
        if (workspace.folder / pieces.INDEX).exists():
            keep = self._resources.saves.keep_files
            await blocking(keep, self.fence.job_id, workspace.folder, workspace.work)
        self.files_cached.set()

    def _stop_transfers(self) -> None:
        for remote in (self._downloads, self._uploads, self._log_uploads):
            remote.stop.set()

    def _on_store_trouble(self, trouble: StoreTrouble) -> None:
        log.warning(
            "%s: %s",
            self,
            trouble.text or "the store takes its uploads again",
            extra=self._log_fields,
        )
        self._resources.report(urgent=False)

    def _save_record(self) -> None:
        try:
            journal.save(self.record, self._workspace.folder)
            self._record_is_saved = True
        except OSError as error:
            self._record_is_saved = False
            log.warning("the ending of %s will not survive a restart: %s", self, error.strerror)

    def _release_cache(self) -> None:
        self._downloads.end_downloads()
        try:
            self._resources.cache.trim()
        except OSError as error:
            log.warning("could not trim the cache after %s: %s", self, error)
