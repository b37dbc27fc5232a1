"""Connects an attempt to checkpoint/, from the end of its restore to its result."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuq_hook.state.compare import WEIGHTS
from gpuq_sdk.contract.checkpoints import holds_save
from gpuq_sdk.errors import FencedError, GpuqError, StateError
from gpuq_sdk.snapshot.layout import OUTPUT, home_of
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED, OUTCOME_FAILED, Snapshot
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS, VERDICT_RESULTS, VERDICT_SAVED
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL, Assignment, AttemptReport
from gpuq_worker.attempt import endings, journal
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.attempt.outside import Outside
from gpuq_worker.attempt.runner import Task
from gpuq_worker.checkpoint import advice, file_states, repairs, saves
from gpuq_worker.checkpoint.capture.watch import differences
from gpuq_worker.checkpoint.checkpointer import Checkpointer, Origin, as_result
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.checkpoint.uploader import NoRoomError, Uploader
from gpuq_worker.checkpoint.written import GONE, SPECIAL, Written
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.node.cache import sync_disk
from gpuq_worker.prepare import launch, restore
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
# After a sweep, the next of its kind waits for this many times as long as it took.
SWEEP_REST = 600


class SavesHook(Hook):
    """Sets up the checkpointer, runs it beside the job, and stores the result."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._workspace = workspace = context.workspace
        self._uploader = Uploader(
            workspace.scope,
            context.transfers.open(context.store_trouble.note),
            context.folder,
            workspace.resources.saves,
            workspace.cell.holds,
            # A cancel must end a job whose files the store cannot take. They then stay on the node.
            lambda: not (self._cancelled.is_set() and context.store_trouble.text),
        )
        self._made: Checkpointer | None = None
        self._resumption = context.resumption
        self._outside = Outside(workspace)
        self._advisor = advice.Advisor(workspace.fence.job_id)
        self._cancelled = asyncio.Event()
        self._has_restored_files = False
        """Files outside output/ and the saved paths were restored, which the job may not expect."""
        self._earlier_caches: set[bytes] = set()
        self._uploading: asyncio.Task[None] | None = None
        self._result: Tree | None = None
        self._has_newer_save = False

    @property
    def _checkpointer(self) -> Checkpointer:
        assert self._made is not None, "the job has not been prepared"
        return self._made

    async def prepared(self) -> None:
        context = self._context
        await context.take(self._finish_restore)
        await context.take(partial(launch.announce_resume, self._workspace, context.setting))

    def _finish_restore(self) -> None:
        context, workspace = self._context, self._workspace
        before = self._written({})
        baseline = before.take_baseline()
        self._earlier_caches = before.caches
        own = set()
        if (named := context.setting.restored) is not None:
            for path in named.stored.manifest.deleted:
                baseline.setdefault(path, GONE)
            restored = restore.restore_the_rest(workspace, named)
            context.setting = replace(context.setting, restored=restored)
            self._has_restored_files = len(restored.entries) > len(named.entries)
            own = {path for path, entry in restored.entries.items() if entry.HasField("rank")}
            if workspace.launch.is_clean:
                workspace.log.tell(
                    "the job failed among its restored files, so it starts over in a clean folder; "
                    f"checkpoint {restored.stored.snapshot.number} is kept. If the job cannot run twice "
                    "in one folder, --start-over spares it that try"
                )
        written = self._written(baseline)
        start = written.scan() if named or workspace.spec.save or workspace.spec.setup else Tree()
        # Another job's chunks cannot be reused, nor those of a checkpoint that was damaged.
        if named and named.stored.snapshot.attempt and not named.stored.snapshot.damaged:
            self._uploader.parent = _stamped(named.stored, start)
        self._make_checkpointer(written, start, start, own)
        self._outside.note_start(context.setting)

    def _written(self, baseline: dict[bytes, FileStat]) -> Written:
        workspace = self._workspace
        return Written(
            self._context.folder.root, workspace.selection, baseline, workspace.cell.holds
        )

    def _make_checkpointer(
        self, written: Written, start: Tree, captured: Tree, own: set[bytes]
    ) -> None:
        context, workspace = self._context, self._workspace
        is_clean = workspace.launch.is_clean or workspace.spec.start_over
        parent = self._uploader.parent
        had_saved = parent is not None and holds_save(parent.snapshot)
        self._made = Checkpointer(
            workspace.resources,
            self._uploader,
            written,
            self._resumption,
            context.evidence,
            context.rounds,
            Origin(start, captured, context.setting.paths, is_clean, own, had_saved),
            workspace.spec.checkpoint_every_seconds,
        )

    def started(self) -> None:
        self._checkpointer.started_at = self._context.started_at
        self._checkpointer.capturer.paid_interval = (
            self._context.runner.assignment.checkpoint_seconds
        )

    def beside(self) -> list[Task]:
        checkpointer, chores = self._checkpointer, self._context.chores
        self._uploading = chores.group.create_task(checkpointer.upload_checkpoints())
        capture = partial(checkpointer.capturer.run, self._context.on_checkpoint)
        return [
            chores.run("no checkpoint can be taken", capture),
            chores.run("its folder cannot be searched", self._watch_folder),
        ]

    async def _watch_folder(self) -> None:
        """Sweeps the folder, looks for a sign that the job has resumed, and keeps the advice current."""
        written, capturer = self._checkpointer.written, self._checkpointer.capturer
        due_at = {True: 0.0, False: 0.0}
        reported: object = None

        def look() -> None:
            self._apply_selection()
            for folders_only in (kind for kind in due_at if now() >= due_at[kind]):
                began = time.thread_time()
                written.sweep(folders_only)
                due_at[folders_only] = now() + SWEEP_REST * (time.thread_time() - began)
            self._resumption.observe(written.scan)
            self._advisor.look(written, capturer.watch if capturer.has_watched else None)

        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await capturer.in_turn(look)
            news = self._advisor.advice, self._resumption.start, self._resumption.warning
            if news != reported:
                reported = news
                self._workspace.resources.report(urgent=False)

    def _apply_selection(self) -> None:
        if self._checkpointer.written.selection is not self._workspace.selection:
            self._checkpointer.written.select(self._workspace.selection)

    async def before_stop(self) -> None:
        grace = self._workspace.spec.grace_seconds
        if not self._context.discards_files:
            await self._checkpointer.capturer.settle(grace, self._context.runner.may_put_off)

    def exited(self, exit: Exit) -> bool:
        context = self._context
        has_run = exit.started and not (exit.cause or context.discards_files)
        may_have_files = self._outside.is_watching or not context.folder.is_empty()
        context.record.stored = not (has_run and may_have_files)
        return not context.record.stored

    async def complete_record(self, exit: Exit) -> None:
        checkpointer, record = self._checkpointer, self._context.record
        if not record.stored:
            # If this fails, storing the result meets the same fault, and reports it.
            with suppress(OSError, GpuqError):
                await checkpointer.capturer.in_turn(self._list_own_files)
                if not (record.ending.node_fault or exit.disk_was_full) or exit.status == 0:
                    record.resumable = await checkpointer.capturer.is_resumable(exit)
                await checkpointer.capturer.in_turn(self._record_result)
            self._resumption.close()
        self._advisor.advice = []
        # The node may be about to vanish, so a newer save does not wait for an older one.
        is_outdated = exit.asked and record.resumable and self._has_newer_save
        is_complete = record.ending.outcome == OUTCOME_COMPLETED
        checkpointer.end_checkpoints(
            abandon=is_outdated or (is_complete and checkpointer.last_capture_was_asked_for)
        )

    def _list_own_files(self) -> None:
        written = self._checkpointer.written
        self._apply_selection()
        self._workspace.log.notes += repairs.make_storable(self._context.folder.root, written)
        with suppress(OSError):
            self._resumption.observe(written.scan)

    def _record_result(self) -> None:
        context, written = self._context, self._checkpointer.written
        record, notes = context.record, self._workspace.log.notes
        tree = written.result()
        if self._outside.gather(context.setting, context.started_at, tree):
            tree = written.result()
        self._result = tree
        if self._checkpointer.outdates_last_capture(tree):
            verdict = self._checkpointer.judge(tree)
            self._has_newer_save = verdict not in (VERDICT_LOGS, VERDICT_RESULTS)
        notes += advice.about_unkept(written)
        if not written.selection.is_only_output:
            notes += advice.about_caches(written.caches - self._earlier_caches)
            reasons = written.unstorable.values()
            record.ending.has_unstored_files = any(why != SPECIAL for why in reasons)
        record.ending.read_checkpoint = self._resumption.was_read
        record.ending.failed_on_restored_files = self._has_failed_on_restored_files(written.scan())
        if self._resumption.start.number:
            record.start.CopyFrom(self._resumption.start)
        record.saved.CopyFrom(self._checkpointer.layout(tree))
        for path in tree.nodes:
            record.saved.entries.add(path=path)
        record.stored = all(path == OUTPUT for path in tree.nodes)

    def _has_failed_on_restored_files(self, tree: Tree) -> bool:
        """Whether a job that was given no way to resume has failed before it saved anything."""
        spec, ending = self._workspace.spec, self._context.record.ending
        is_own_failure = ending.outcome == OUTCOME_FAILED and not (ending.reason or ending.signal)
        expects_them = spec.on_resume or spec.resume_from or "." in spec.save
        verdict = self._context.evidence.verdict
        has_resumed = verdict is not None and WEIGHTS in verdict.matched
        if expects_them or has_resumed or not (is_own_failure and self._has_restored_files):
            return False
        if self._checkpointer.judge(tree, since_start=True) not in (VERDICT_SAVED, VERDICT_RESULTS):
            return True
        # Without having read its save, a job may have written any amount of logs and downloads.
        changed = differences(self._checkpointer.origin.start, tree)
        return not (ending.read_checkpoint or any(map(saves.is_likely_a_save, changed)))

    async def store(self) -> None:
        context, workspace = self._context, self._workspace
        if self._uploading is not None:
            await self._uploading
        if context.record.stored:
            return
        try:
            await self._store_when_there_is_room()
            context.record.stored = True
        except (FencedError, StoppedError):
            raise
        except Exception as error:
            # Whatever went wrong, the folder holds the only copy of the job's work.
            log.warning(
                "the result of job %d could not be stored: %r", workspace.fence.job_id, error
            )
            context.unstored = endings.output_failed(
                context.record.ending, workspace.fence.job_id, workspace.resources.name, str(error)
            )
            if self._cancelled.is_set():
                workspace.log.notes.append(context.unstored.message)
            await blocking(sync_disk, os.fsencode(workspace.folder))
            context.record.is_synced = True
        context.save_record()

    async def _store_when_there_is_room(self) -> None:
        trouble = self._context.store_trouble
        may_repeat = True
        while True:
            try:
                return await blocking(self._store_result)
            except StateError:
                # A BeginUpload that had timed out may have arrived late, and closed this upload.
                if not may_repeat:
                    raise
                may_repeat = False
            except NoRoomError:
                trouble.note_lasting(
                    f"the store has no room for them; free some, or run `gpuqctl cancel "
                    f"{self._workspace.fence.job_id}` and fetch them from the node"
                )
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._uploader.pause_when_full):
                        await self._cancelled.wait()
                trouble.note("")
                if self._cancelled.is_set():
                    raise

    def _store_result(self) -> None:
        """After a restart, the record is all that is known of the attempt."""
        record = self._context.record
        if self._made is not None:
            self._made.store_result(self._result or self._made.written.result(), record)
            return
        tree = journal.files_in(record, self._context.folder.root, self._workspace.cell.holds)
        layout = Manifest()
        layout.CopyFrom(record.saved)
        layout.ClearField("entries")
        self._uploader.store_last(
            tree, layout, Snapshot(), verdict=VERDICT_SAVED, **as_result(record)
        )

    async def close(self) -> None:
        if self._made is not None and self._made.capturer.bulk_sender.is_busy:
            await blocking(self._made.capturer.bulk_sender.finish, {})

    def update(self, assignment: Assignment) -> None:
        workspace = self._workspace
        if list(assignment.exclude) != workspace.selection.exclude:
            workspace.selection = Selection(workspace.spec.save, assignment.exclude)
        if self._made is not None:
            self._made.capturer.paid_interval = assignment.checkpoint_seconds
        if assignment.stop == STOP_CANCEL:
            self._cancelled.set()

    def describe(self, report: AttemptReport) -> None:
        trouble = self._context.store_trouble.text or (self._made.trouble if self._made else "")
        report.trouble = endings.text(trouble) or report.trouble
        report.warnings.extend(map(endings.text, self._advisor.advice))

    async def activity(self) -> object:
        with suppress(OSError, GpuqError):
            if self._made is not None:
                return (await self._made.capturer.in_turn(self._made.written.result)).nodes
        return None

    def pause(self) -> str:
        capturer = self._checkpointer.capturer
        capturer.is_paused = True
        job_id = self._workspace.fence.job_id
        return "" if capturer.is_at_rest else f"a checkpoint of job {job_id} to be stored"

    def resume(self) -> None:
        if self._made is not None:
            self._made.capturer.is_paused = False

    def hand_over(self, state: RunningAttempt) -> None:
        checkpointer, parent = self._checkpointer, self._uploader.parent
        start, last = checkpointer.origin.start, checkpointer.capturer.watch.last
        state.has_restored_files = self._has_restored_files
        state.own_outside.extend(self._outside.own)
        state.baseline.extend(file_states.pack(checkpointer.written.baseline))
        state.start.extend(file_states.pack(start.nodes))
        state.captured.extend(file_states.pack((last.tree if last.is_sure else start).nodes))
        if parent is not None:
            state.parent.CopyFrom(parent.snapshot)
            state.parent_manifest.CopyFrom(parent.manifest)

    def take_over(self, state: RunningAttempt) -> None:
        self._has_restored_files = state.has_restored_files
        self._outside.own = dict.fromkeys(state.own_outside)
        self._outside.is_watching = True
        if state.HasField("parent"):
            self._uploader.parent = Stored(state.parent, state.parent_manifest)
        start, captured = (Tree(file_states.unpack(each)) for each in (state.start, state.captured))
        self._make_checkpointer(
            self._written(file_states.unpack(state.baseline)), start, captured, set()
        )


def _stamped(restored: Stored, start: Tree) -> Stored:
    """Marks the restored files that --setup has left alone, so that they are never read again."""
    for entry in restored.manifest.entries:
        node = start.nodes.get(home_of(entry))
        is_untouched = node and (node.size, node.mtime_ns) == (entry.size, entry.mtime_ns)
        entry.stamp = node.stamp if node and is_untouched else 0
    return restored
