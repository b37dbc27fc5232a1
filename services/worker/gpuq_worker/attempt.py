"""One attempt on this worker: prepare, run, store, and wait to be acknowledged."""

import asyncio
import logging
import math
from contextlib import suppress

from gpuq_sdk.errors import FencedError, GpuqError, StateError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_worker import endings
from gpuq_worker.keeper.run import Exit, Order, now
from gpuq_worker.logs import LogSender
from gpuq_worker.output import Output
from gpuq_worker.site import Site
from gpuq_worker.threads import blocking
from gpuq_worker.workspace import Workspace

log = logging.getLogger(__name__)

# With --no-overlap, the keeper kills the job at this share of its --lost-after.
OVERLAP_MARGIN = 0.85
LAST_LOG_SECONDS = 1.0
# Nothing else runs while a job starts, and one that ends this soon needs no watching at all.
UNWATCHED_SECONDS = 0.02
_STOPS = {wire.STOP_CANCEL: pb.OUTCOME_CANCELLED, wire.STOP_INTERRUPT: pb.OUTCOME_INTERRUPTED}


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
        self._workspace = Workspace(site, fence)
        self._downloads, self._uploads = site.remote(), site.remote()
        self._log = LogSender(self._workspace.log, fence, self._uploads)
        self._output: Output | None = None
        self._record = EndingRecord(version=endings.RECORD_VERSION, boot_id=site.node.boot_id)
        self._assignment = wire.Assignment()
        self._stop = pb.OUTCOME_UNSPECIFIED
        self._tree: asyncio.Future[Exit] | None = None
        self._sending: asyncio.Task[None] | None = None
        self._uploading: asyncio.Task[None] | None = None
        self._group = asyncio.TaskGroup()
        self._stirred, self._dropped = asyncio.Event(), asyncio.Event()
        if launch is None:
            self._record = endings.recover(self._workspace.folder, site.node.boot_id, site.name)

    def __str__(self) -> str:
        return f"job {self.fence.job_id}, attempt {self.fence.generation}"

    @property
    def uses_gpu(self) -> bool:
        return not self.gone and self.phase not in (wire.PHASE_UPLOADING, wire.PHASE_DONE)

    def report(self) -> wire.AttemptReport:
        output = self._output
        return wire.AttemptReport(
            fence=self.fence,
            phase=self.phase,
            ending=self._record.ending if self.phase == wire.PHASE_DONE else None,
            damaged=self._workspace.damaged,
            trouble=endings.text(output.trouble) if output else "",
            note=output.skipped if output else "",
        )

    def update(self, assignment: wire.Assignment) -> None:
        self._assignment = assignment
        self._log.set_followed(assignment.followed)
        self._stirred.set()
        if assignment.stop:
            self.stop(_STOPS[assignment.stop])

    def stop(self, outcome: pb.Outcome.ValueType) -> None:
        if not self._stop or outcome == pb.OUTCOME_CANCELLED:
            self._stop = outcome
        self._downloads.stop.set()
        self._stirred.set()

    def note_acknowledgement(self) -> None:
        if self._launch is not None and self._launch.spec.no_overlap:
            self._stirred.set()

    def drop(self) -> None:
        """The coordinator has recorded its ending, or has fenced it off."""
        if self._dropped.is_set():
            return
        if self.phase != wire.PHASE_DONE:
            log.warning("%s has been fenced off; discarding it", self)
        self._dropped.set()
        self._downloads.stop.set()
        self._uploads.stop.set()
        if self._tree is not None and not self._tree.done():
            self._site.keeper.stop(grace=0)
            self._set_phase(wire.PHASE_DISCARDING)
        else:
            self._vanish()

    async def live(self) -> None:
        """Cancelled, as when the worker exits, it leaves its folder for the next process."""
        work = asyncio.create_task(self._work_until_done())
        try:
            await self._dropped.wait()
            if self._tree is not None:
                await asyncio.wait([self._tree])
            self._vanish()
        finally:
            self._downloads.stop.set()
            self._uploads.stop.set()
            work.cancel()
            await asyncio.wait([work])
        if self._output is not None:
            self._output.close()
        self._site.folders.discard(self._workspace.folder)
        if self._launch is not None and self._workspace.needs_transfers(self._launch):
            await blocking(self._release_cache)
        self.removed.set()

    async def _work_until_done(self) -> None:
        try:
            async with self._group:
                if self._launch is not None:
                    await self._run(self._launch)
                await self._store()
        except* (FencedError, StoppedError):
            self.drop()
        except* Exception:
            log.exception("%s failed inside the worker", self)
            await self._give_up()

    def _send_log(self) -> None:
        async def send() -> None:
            try:
                await self._log.run()
            except FencedError:
                self.drop()

        self._sending = self._sending or self._group.create_task(send())

    async def _give_up(self) -> None:
        if self._tree is not None and not self._tree.done():
            self._site.keeper.stop(grace=0)
            await asyncio.wait([self._tree])
        self._record.ending.CopyFrom(endings.lost(f"{self._site.name} failed; its log says how"))
        self._set_phase(wire.PHASE_DONE)

    async def _run(self, launch: wire.Launch) -> None:
        site, record = self._site, self._record
        try:
            output = await self._prepare(launch)
        except StoppedError:
            record.ending.outcome, record.stored = self._stop, True
            return
        except FencedError:
            raise
        except (GpuqError, OSError) as error:
            record.ending.CopyFrom(endings.of_preparation(error, site.name))
            record.stored = True
            return

        exit = await self._execute(launch, output)
        failed = exit.status != 0 and not exit.asked
        fault = await site.health.check_node() if failed else ""
        fault = fault or "its disk was full" * (failed and exit.disk_was_full)
        program = self._workspace.command(launch)[0]
        record.ending.CopyFrom(endings.of_exit(exit, self._stop, program, site.name, fault))
        record.stored = not exit.started or bool(exit.cause) or output.is_empty()
        if not (record.stored and self._log.is_empty):
            self._set_phase(wire.PHASE_UPLOADING)
        if not (record.stored or fault):
            with suppress(OSError, GpuqError):  # Storing the result fails too, and says why.
                record.resumable = await output.is_resumable(exit)
        self._save_record()
        if self._uploading is not None:
            output.end_checkpoints()
            await self._uploading

    async def _prepare(self, launch: wire.Launch) -> Output:
        workspace = self._workspace
        self._downloads.check()
        if workspace.needs_transfers(launch):
            self._send_log()
            await blocking(workspace.prepare, launch, self._downloads)
        else:
            workspace.prepare(launch, self._downloads)
        every = launch.spec.checkpoint_every_seconds
        self._output = Output(
            self._site, Scope(fence=self.fence), self._uploads, workspace.work, every
        )
        if workspace.restored is not None:
            await blocking(self._output.start_from, workspace.restored)
        return self._output

    async def _execute(self, launch: wire.Launch, output: Output) -> Exit:
        keeper = self._site.keeper
        async with keeper.turn:
            # A short --lost-after can be over before its job has started; the next beat renews it.
            while (
                self._deadline() - now() < self._assignment.lost_after_seconds / 2
                and not self._stop
            ):
                await self._pause(None)
            await keeper.ready.wait()
            if self._stop or self._dropped.is_set():
                return Exit(asked=True)
            self._tree = keeper.run(
                self._order(launch), lambda: self._set_phase(wire.PHASE_RUNNING)
            )
            log.info("%s starts", self)
            await asyncio.wait([self._tree], timeout=UNWATCHED_SECONDS)
            if self._tree.done():
                return self._tree.result()
            self._send_log()
            self._uploading = self._group.create_task(output.upload_checkpoints())
            helpers = [
                self._group.create_task(output.take_checkpoints(self._log.store_soon)),
                self._group.create_task(self._steer(launch.spec, output)),
            ]
            try:
                return await asyncio.shield(self._tree)
            finally:
                for helper in helpers:
                    helper.cancel()

    async def _steer(self, spec: pb.JobSpec, output: Output) -> None:
        """Passes on deadlines, and stops the job when it is asked to or runs out of time."""
        keeper, began = self._site.keeper, now()
        while not self._stop:
            if spec.no_overlap:
                keeper.set_deadline(self._deadline())
            limit = self._assignment.time_limit_seconds
            if limit and now() >= began + limit:
                self._stop = pb.OUTCOME_TIMED_OUT
            else:
                await self._pause(began + limit - now() if limit else None)
        self._set_phase(wire.PHASE_STOPPING)
        settling = asyncio.create_task(output.settle(spec.grace_seconds))
        settling.add_done_callback(lambda _: self._stirred.set())
        told = False
        try:
            while True:
                if not told and (settling.done() or self._stop == pb.OUTCOME_CANCELLED):
                    keeper.stop(spec.grace_seconds)
                    told = True
                if spec.no_overlap:
                    keeper.set_deadline(self._deadline())
                await self._pause(None)
        finally:
            settling.cancel()
            await asyncio.wait([settling])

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
            if self._output is None:
                self._output = Output(self._site, Scope(fence=self.fence), self._uploads, work, 0)
            try:
                await blocking(self._output.store_result, record.resumable)
            except StateError:
                # A BeginUpload that had timed out arrived late, and closed the upload after it.
                await blocking(self._output.store_result, record.resumable)
        except (FencedError, StoppedError):
            raise
        except (GpuqError, OSError) as error:
            kept = self._site.node.root / f"unstored-{self._workspace.folder.name}"
            with suppress(OSError):
                work.rename(kept)
            why = f"its output could not be stored ({error}); it is in {kept} on {self._site.name}"
            record.ending.MergeFrom(endings.output_failed(why))
        record.stored = True
        self._save_record()

    def _order(self, launch: wire.Launch) -> Order:
        workspace, spec = self._workspace, launch.spec
        devices = [f"gpu-{gpu.uuid}" for gpu in launch.gpus] or [f"cpu-{self._site.name}"]
        return Order(
            command=workspace.command(launch),
            env=workspace.environment(launch),
            secrets=list(spec.secrets.values()),
            log=str(workspace.log),
            prepared=str(workspace.work),
            folder=str(workspace.job_dir),
            locks=[f"job-{self.fence.job_id}", *devices],
            rank=self._rank,
            grace=spec.grace_seconds,
            deadline=self._deadline(),
        )

    def _deadline(self) -> float:
        """Counted from when the beat was sent, so it falls before the coordinator's own."""
        if self._launch is None or not self._launch.spec.no_overlap:
            return math.inf
        return self._site.acknowledged_at + OVERLAP_MARGIN * self._assignment.lost_after_seconds

    async def _pause(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stirred.wait()
        self._stirred.clear()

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
            endings.save(self._record, self._workspace.folder)
        except OSError as error:
            log.warning("the ending of %s will not survive a restart: %s", self, error.strerror)

    def _release_cache(self) -> None:
        self._workspace.uses.close()
        self._downloads.end_downloads()
        try:
            self._site.cache.trim()
        except OSError as error:
            log.warning("could not trim the cache after %s: %s", self, error)
