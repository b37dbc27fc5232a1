"""One attempt on this worker: prepare, run, store, and wait to be acknowledged."""

import asyncio
import concurrent.futures
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpuq_sdk import features
from gpuq_sdk.errors import FencedError, GpuqError, StateError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_worker import endings, journal
from gpuq_worker.keeper.run import Exit, Order
from gpuq_worker.logs import LogSender
from gpuq_worker.prepare import launch as launches
from gpuq_worker.prepare import restore, steps
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.runtime.process import Command, ProcessRuntime
from gpuq_worker.runtime.runner import Hooks, Runner, Task
from gpuq_worker.saving import Saving
from gpuq_worker.site import Site
from gpuq_worker.store_trouble import StoreTrouble
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

LAST_LOG_SECONDS = 1.0
ALIVE_SECONDS = 0.2


class _EndedEarly(Exception):
    """A command of the preparation ended in a way that ends the attempt."""

    def __init__(self, ending: wire.Ending) -> None:
        self.ending = ending


class Attempt:
    def __init__(
        self, site: Site, fence: wire.Fence, launch: wire.Launch | None, rank: int = 0
    ) -> None:
        """Without a launch, it is one that an earlier process of this worker left on disk."""
        self.fence, self._site, self._launch, self._rank = fence, site, launch, rank
        self.phase = wire.PHASE_PREPARING if launch else wire.PHASE_UPLOADING
        self.gone = False
        """It need not be reported any more."""
        self.removed = asyncio.Event()
        self._loop, self._group = asyncio.get_running_loop(), asyncio.TaskGroup()
        self.store_trouble = StoreTrouble(self._on_store_trouble)
        self._downloads, self._log_uploads = site.remote(), site.remote()
        self._uploads = site.remote(self.store_trouble.note)
        self._workspace = Workspace(site, fence, launch or wire.Launch(), self._downloads)
        self._log = LogSender(self._workspace.log, fence, self._log_uploads)
        self._runner = Runner(
            site,
            ProcessRuntime(),
            self._workspace.spec,
            self._group.create_task,
            self._log.state,
            lambda: self._set_phase(wire.PHASE_STOPPING),
        )
        self._saving = Saving(self._workspace, self._uploads)
        self._record = journal.new(site.node.boot_id)
        self._sending: asyncio.Task[None] | None = None
        self._uploading: asyncio.Task[None] | None = None
        self._dropped = asyncio.Event()
        if launch is None:
            self._record = journal.recover(self._workspace.folder, site.node.boot_id, site.name)

    def __str__(self) -> str:
        return f"job {self.fence.job_id}, attempt {self.fence.generation}"

    @property
    def uses_gpu(self) -> bool:
        return not self.gone and self.phase not in (wire.PHASE_UPLOADING, wire.PHASE_DONE)

    def report(self) -> wire.AttemptReport:
        report = wire.AttemptReport(
            fence=self.fence,
            phase=self.phase,
            ending=self._record.ending if self.phase == wire.PHASE_DONE else None,
            damaged=self._workspace.damaged,
            notes=map(endings.text, self._workspace.notes),
            silent_seconds=self._log.silent_seconds(),
            versions=self._workspace.versions,
        )
        self._saving.describe(report, endings.text)
        report.trouble = endings.text(self.store_trouble.text) or report.trouble
        return report

    def update(self, assignment: wire.Assignment) -> None:
        self._runner.assignment = assignment
        self._runner.wake()
        self._log.set_followed(assignment.followed)
        if assignment.stop:
            # Whatever else a newer coordinator may ask for, handing the job back loses nothing.
            cancelled = assignment.stop == wire.STOP_CANCEL
            self.stop(pb.OUTCOME_CANCELLED if cancelled else pb.OUTCOME_INTERRUPTED)

    def stop(self, outcome: pb.Outcome.ValueType) -> None:
        self._runner.stop(outcome)
        self._downloads.stop.set()

    def note_acknowledgement(self) -> None:
        if self._workspace.spec.no_overlap:
            self._runner.wake()

    def drop(self) -> None:
        """The coordinator has recorded its ending, or has fenced it off."""
        if self._dropped.is_set():
            return
        if self.phase != wire.PHASE_DONE:
            log.warning("%s has been fenced off; discarding it", self)
        self._dropped.set()
        self._stop_transfers()
        self._runner.kill()
        if self._runner.is_running:
            self._set_phase(wire.PHASE_DISCARDING)
        else:
            self._vanish()

    async def live(self) -> None:
        """Cancelled, as when the worker exits, it leaves its folder for the next process."""
        work = asyncio.create_task(self._work_until_done())
        try:
            await self._dropped.wait()
            await self._runner.wait_until_gone()
            self._vanish()
        finally:
            self._stop_transfers()
            work.cancel()
            await asyncio.wait([work])
        self._saving.close()
        self._workspace.uses.close()
        self._site.folders.discard(self._workspace.folder)
        if steps.is_slow(self._workspace.launch):
            await blocking(self._release_cache)
        self.removed.set()

    async def _work_until_done(self) -> None:
        try:
            async with self._group:
                if self._launch is not None:
                    await self._run()
                await self._store()
        except* (FencedError, StoppedError):
            self.drop()
        except* Exception:
            log.exception("%s failed inside the worker", self)
            await self._give_up()

    def _stop_transfers(self) -> None:
        for remote in (self._downloads, self._uploads, self._log_uploads):
            remote.stop.set()

    def _on_store_trouble(self) -> None:
        log.warning("%s: %s", self, self.store_trouble.text or "its saves are being stored again")
        self._site.on_change(False)

    def _send_log(self) -> None:
        async def send() -> None:
            try:
                await self._log.run()
            except FencedError:
                self.drop()

        self._sending = self._sending or self._group.create_task(send())

    async def _give_up(self) -> None:
        self._runner.kill()
        await self._runner.wait_until_gone()
        self._record.ending.CopyFrom(endings.lost(f"{self._site.name} failed; its log says how"))
        self._set_phase(wire.PHASE_DONE)

    async def _run(self) -> None:
        record = self._record
        if (ending := await self._prepare()) is not None:
            record.ending.CopyFrom(ending)
            record.stored = True
            return

        command = launches.job_command(self._workspace)
        log.info("%s starts", self)
        exit = await self._runner.run(command, self._order(), self._job_hooks())
        ending = await self._ending_of(exit, command)
        record.ending.CopyFrom(endings.with_likely_cause(ending, self._workspace))
        record.stored = (
            not exit.started or bool(exit.cause) or not await self._saving.finish(record)
        )
        if not (record.stored and self._log.is_empty):
            self._set_phase(wire.PHASE_UPLOADING)
        if not (record.stored or ending.node_fault):
            with suppress(OSError, GpuqError):  # Storing the result fails too, and says why.
                record.resumable = await self._saving.checkpointer.is_resumable(exit)
        self._save_record()
        if self._uploading is not None:
            # The node may be about to vanish, so a newer save does not wait for an older one.
            overtakes = exit.asked and record.resumable and self._saving.has_newer_save
            self._saving.checkpointer.end_checkpoints(abandon=overtakes)
            await self._uploading

    async def _prepare(self) -> wire.Ending | None:
        """Returns how the attempt ends, if its command cannot be started."""
        workspace = self._workspace
        slow = steps.is_slow(workspace.launch) or bool(workspace.spec.setup)

        async def do(step: Callable[[], None]) -> None:
            self._downloads.check()
            if slow:
                await blocking(step)
            else:
                step()  # Handing it to a thread would take longer.

        try:
            if slow:
                self._send_log()
            for step in steps.plan(workspace.launch, self._run_installer):
                await do(partial(step, workspace))
            setup_first = bool(workspace.restored and workspace.restored.waiting)
            if setup_first:
                await self._run_setup()
                await do(partial(restore.finish_restore, workspace))
            await do(partial(launches.announce_resume, workspace))
            await do(self._saving.watch_restored)
            if workspace.spec.setup and not setup_first:
                await self._run_setup()
            await do(partial(self._saving.start, features.SAVED_PATHS in self._site.features))
        except _EndedEarly as ended:
            return ended.ending
        except StoppedError:
            return wire.Ending(outcome=self._runner.stop_outcome)
        except FencedError:
            raise
        except (GpuqError, OSError) as error:
            return endings.of_preparation(
                error, self._site.name, has_run=bool(workspace.launch.versions)
            )
        return None

    def _run_installer(self, command: Command, alive: Callable[[], None]) -> bool:
        """Called from the preparation's thread."""

        async def run() -> bool:
            exit = await self._runner.run(command, self._order(), Hooks())
            if exit.asked or exit.cause or exit.errno:
                raise _EndedEarly(endings.before_start(await self._ending_of(exit, command)))
            return exit.status == 0

        running = asyncio.run_coroutine_threadsafe(run(), self._loop)
        while not concurrent.futures.wait([running], ALIVE_SECONDS).done:
            with suppress(StoppedError):  # The runner stops it, and its folder must outlast it.
                alive()
        return running.result()

    async def _run_setup(self) -> None:
        command = launches.setup_command(self._workspace)
        exit = await self._runner.run(command, self._order(), Hooks(limited=True))
        ending = await self._ending_of(exit, command)
        if ending.outcome != pb.OUTCOME_COMPLETED:
            raise _EndedEarly(endings.of_setup(ending))

    def _job_hooks(self) -> Hooks:
        spec, checkpointer = self._workspace.spec, self._saving.checkpointer

        def beside() -> list[Task]:
            self._send_log()
            self._uploading = self._group.create_task(checkpointer.upload_checkpoints())
            return [
                checkpointer.take_checkpoints(self._log.store_soon),
                checkpointer.watch_folder(),
            ]

        return Hooks(
            limited=True,
            stop_signal=signal.Signals[f"SIG{spec.stop_signal or 'TERM'}"],
            on_start=lambda: self._set_phase(wire.PHASE_RUNNING),
            beside=beside,
            before_interruption=lambda: checkpointer.settle(spec.grace_seconds),
            saved_state=checkpointer.saved_state,
        )

    async def _ending_of(self, exit: Exit, command: Command) -> wire.Ending:
        site, runner, fault = self._site, self._runner, ""
        if exit.status != 0 and not exit.asked:
            fault = await site.health.check_node() or (
                "its disk was full" if exit.disk_was_full else ""
            )
        ending = endings.of_exit(exit, runner.stop_outcome, command.arguments[0], site.name, fault)
        if runner.was_silent and ending.outcome == pb.OUTCOME_TIMED_OUT:
            ending.MergeFrom(endings.silent_for(self._workspace.spec.silence_limit_seconds))
        return ending

    async def _store(self) -> None:
        record = self._record
        self._log.end()
        if not self._log.is_empty:
            self._send_log()
        if not record.stored:
            await self._store_result()
        if self._sending is not None:
            # A job that must run again does not wait long for its log.
            hurried = record.ending.outcome == pb.OUTCOME_LOST
            await asyncio.wait([self._sending], timeout=LAST_LOG_SECONDS if hurried else None)
            self._sending.cancel()
        self._set_phase(wire.PHASE_DONE)
        outcome = pb.Outcome.Name(record.ending.outcome).removeprefix("OUTCOME_")
        log.info("%s ended: %s %s", self, outcome, record.ending.message)

    async def _store_result(self) -> None:
        record, work = self._record, self._workspace.work
        try:
            try:
                await blocking(self._saving.store_result, record)
            except StateError:
                # A BeginUpload that had timed out arrived late, and closed the upload after it.
                await blocking(self._saving.store_result, record)
        except (FencedError, StoppedError):
            raise
        except Exception as error:
            # Whatever went wrong, the folder holds the only copy of the job's work.
            log.warning("the output of %s could not be stored: %r", self, error)
            kept = self._site.node.root / f"unstored-{self._workspace.folder.name}"
            with suppress(OSError):
                work.rename(kept)
            why = f"its output could not be stored ({error}); it is in {kept} on {self._site.name}"
            record.ending.MergeFrom(endings.output_failed(why))
        record.stored = True
        self._save_record()

    def _order(self) -> Order:
        """What all of the attempt's commands share."""
        workspace = self._workspace
        gpus = [f"gpu-{gpu.uuid}" for gpu in workspace.launch.gpus]
        return Order(
            secrets=list(workspace.secrets),
            log=str(workspace.log),
            prepared=str(workspace.work),
            folder=str(workspace.job_dir),
            locks=[f"job-{self.fence.job_id}", *(gpus or [f"cpu-{self._site.name}"])],
            rank=self._rank,
            grace=workspace.spec.grace_seconds,
            log_reserve=str(self._site.attempts.with_name("log-reserve")),
        )

    def _set_phase(self, phase: wire.Phase.ValueType) -> None:
        stale = phase == wire.PHASE_RUNNING and self.phase != wire.PHASE_PREPARING
        if self.phase != wire.PHASE_DISCARDING and not stale:
            self.phase = phase
            self._site.on_change(phase != wire.PHASE_RUNNING)

    def _vanish(self) -> None:
        if not self.gone:
            self.gone = True
            self._site.on_change(self.phase != wire.PHASE_DONE)

    def _save_record(self) -> None:
        try:
            journal.save(self._record, self._workspace.folder)
        except OSError as error:
            log.warning("the ending of %s will not survive a restart: %s", self, error.strerror)

    def _release_cache(self) -> None:
        self._downloads.end_downloads()
        try:
            self._site.cache.trim()
        except OSError as error:
            log.warning("could not trim the cache after %s: %s", self, error)
