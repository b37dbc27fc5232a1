"""Connects a prepared attempt to the checkpoint code, from its restore to its result."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.layout import INPUT, OUTPUT, is_in_output
from gpuq_sdk.snapshot.manifest import with_ancestors
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.tree import IsAllowed, Node, Tree
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED, OUTCOME_FAILED, SavePoint
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS, VERDICT_RESULTS, VERDICT_SAVED
from gpuq_sdk.v1.worker_service_pb2 import AttemptReport, StartingPoint
from gpuq_worker.attempt import advice, repairs
from gpuq_worker.attempt.outside import Outside
from gpuq_worker.checkpoint import file_states, saves
from gpuq_worker.checkpoint.capture.bulk import MIN_BYTES as MIN_BULK
from gpuq_worker.checkpoint.capture.watch import differences
from gpuq_worker.checkpoint.checkpointer import Checkpointer
from gpuq_worker.checkpoint.member import MemberCheckpointer
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.checkpoint.uploader import Uploader
from gpuq_worker.checkpoint.written import GONE, SPECIAL, Written
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.prepare import restore
from gpuq_worker.prepare.workspace import Workspace


def recorded_files(root: bytes, record: EndingRecord, is_own: IsAllowed) -> Tree:
    """The result of an attempt of which only its record is left."""
    if not record.HasField("saved"):
        return Written(root, Selection(), {}, is_own).result()
    paths = with_ancestors(entry.path for entry in record.saved.entries)
    # No pattern is known any more, so the record alone decides.
    selection = Selection(exclude=["!*"])
    found = Written(root, selection, {}, is_own).result().nodes
    has_output = OUTPUT in paths  # A record of an earlier release lists only what lay elsewhere.
    nodes = {p: n for p, n in found.items() if p in paths or (is_in_output(p) and not has_output)}
    return Tree(nodes, deleted=list(record.saved.deleted))


class Saving:
    """What one attempt saves: it sets up the checkpointer, and stores the result at the end."""

    checkpointer: Checkpointer
    """It exists only once start() has been called."""

    def __init__(self, workspace: Workspace, uploads: Remote) -> None:
        self._workspace = workspace
        self.uploader = Uploader(
            workspace.scope,
            uploads,
            workspace.work,
            workspace.resources.saves,
            workspace.cell.holds,
        )
        self._resumption = Resumption(workspace.fence.job_id, 0, workspace.tell)
        self._outside = Outside(workspace)
        self._started = self._ended = False
        self._resumed_from = SavePoint()
        self._tells_start = True
        """False if an earlier release started the job, so that it is not known what that resumed from."""
        self._has_restored_files = False
        """Files outside output/ and the saved paths were restored, which the job may not expect."""
        self._earlier_caches: set[bytes] = set()
        self._advice: list[str] = []
        self._bulk_advice: tuple[object, list[str]] = None, []
        self._reported: object = None
        self._result: Tree | None = None
        self.has_newer_save = False
        """The job has ended with a save that replaces the last one captured."""

    @property
    def root(self) -> bytes:
        return self.uploader.root

    def watch_restored(self) -> None:
        """Call after each part of the restore, since --setup may read the first."""
        workspace, restored = self._workspace, self._workspace.restored
        # A job may load its save on rank 0 alone, so only that rank tells whether it has resumed.
        if restored is None or workspace.fence.rank:
            return
        if self._resumption.has_been_read():
            return
        self._resumption.close()
        snapshot = restored.stored.snapshot
        number = snapshot.number if snapshot.attempt else 0
        self._resumption = Resumption(workspace.fence.job_id, number, workspace.tell)
        if workspace.launch.is_clean:
            self._resumption.start = StartingPoint(number=number, ignored=True)
        elif save := restored.save or saves.latest(restored.progress):
            self._resumed_from.attempt = snapshot.attempt
            if snapshot.attempt and snapshot.HasField("run_seconds"):
                self._resumed_from.run_seconds = snapshot.run_seconds
            on_resume = bool(workspace.spec.on_resume)
            self._resumption.watch(self.root, save, restored.entries, workspace.folder, on_resume)

    def start(self) -> None:
        """Call when nothing is left to do but finish the restore and start the job's command."""
        workspace, restored = self._workspace, self._workspace.restored
        before = self._written({})
        baseline, self._earlier_caches = before.take_baseline(), before.caches
        if restored is not None:
            for path in restored.stored.manifest.deleted:
                baseline.setdefault(path, GONE)
            named = len(restored.entries)
            restore.restore_the_rest(workspace)
            self._has_restored_files = len(restored.entries) > named
            self.watch_restored()
        self._make_checkpointer(self._written(baseline))
        if workspace.launch.is_clean and restored is not None:
            workspace.tell(
                "the job failed among its restored files, so it starts over in a clean folder; "
                f"checkpoint {restored.stored.snapshot.number} is kept. If the job cannot run twice in "
                "one folder, --start-over spares it that try"
            )
        if restored or workspace.spec.save or workspace.spec.setup:
            # Another job's chunks cannot be reused, nor those of a checkpoint that was damaged.
            snapshot = restored.stored.snapshot if restored else None
            reusable = snapshot is not None and snapshot.attempt and not snapshot.damaged
            self.checkpointer.note_start(restored.stored if restored and reusable else None)
        self._outside.note_start()
        workspace.disk_free_at_start = workspace.resources.node.disk_free()

    def hand_over(self, state: RunningAttempt) -> None:
        assert self.uploader.descriptor is not None
        state.folder, state.paths[:] = self.uploader.descriptor, self._workspace.paths
        state.read_checkpoint = self._resumption.was_read
        state.started_at = self.checkpointer.started_at if self._tells_start else 0
        state.baseline.extend(file_states.pack(self.checkpointer.written.baseline))
        state.own_outside.extend(self._outside.own)
        state.disk_free_bytes = self._workspace.disk_free_at_start
        state.has_restored_files = self._has_restored_files
        self.checkpointer.hand_over(state)

    def take_over(self, state: RunningAttempt) -> None:
        """Goes on from hand_over(). A checkpoint that the job has not read by then stays protected."""
        workspace = self._workspace
        self.uploader.descriptor = state.folder
        workspace.paths = list(state.paths) or workspace.paths
        workspace.disk_free_at_start = state.disk_free_bytes
        self._outside.own, self._outside.is_watching = dict.fromkeys(state.own_outside), True
        self._has_restored_files = state.has_restored_files
        self._resumption.start.CopyFrom(state.report.start)
        self._resumption.was_read = state.read_checkpoint
        baseline = file_states.unpack(state.baseline)
        self._make_checkpointer(self._written(baseline))
        self.checkpointer.take_over(state)
        self._resumed_from.CopyFrom(state.report.resumed_from)
        # An earlier release told only when the time limit began to count.
        self.checkpointer.started_at = state.started_at or time.time() - now() + state.limited_since
        self._tells_start = bool(state.started_at)

    def _written(self, baseline: dict[bytes, Node]) -> Written:
        return Written(self.root, self._workspace.selection, baseline, self.uploader.is_own)

    def _make_checkpointer(self, written: Written) -> None:
        workspace, spec = self._workspace, self._workspace.spec
        self.uploader.paths = workspace.paths
        every = spec.checkpoint_every_seconds
        given = (
            workspace.resources,
            self.uploader,
            written,
            self._resumption,
            workspace.folder,
            every,
        )
        if spec.nodes > 1:
            entries = workspace.restored.entries if workspace.restored else {}
            own = {path for path, entry in entries.items() if entry.HasField("rank")}
            self.checkpointer = MemberCheckpointer(
                workspace.rounds, workspace.fence.rank, own, *given
            )
        else:
            self.checkpointer = Checkpointer(*given)
        self.checkpointer.is_clean = workspace.launch.is_clean or spec.start_over
        self._started = True

    def exclude(self, patterns: Sequence[str]) -> None:
        """Takes the job's patterns as they are now. The next look at the folder applies them."""
        if list(patterns) != self._workspace.selection.exclude:
            self._workspace.selection = Selection(self._workspace.spec.save, patterns)

    async def watch_folder(self) -> None:
        report = self._workspace.resources.report

        def on_news() -> None:
            if (
                news := (self._advice, self._resumption.start, self._resumption.warning)
            ) != self._reported:
                self._reported = news
                report(urgent=False)

        await self.checkpointer.watch_folder(self._look_after_files, on_news)

    def _look_after_files(self) -> None:
        checkpointer, written = self.checkpointer, self.checkpointer.written
        if written.selection is not self._workspace.selection:
            written.select(self._workspace.selection)
        # Adding up a large folder is too dear for every look, so it is done when the size has changed.
        if (state := (written.size // MIN_BULK, checkpointer.has_bulk)) != self._bulk_advice[0]:
            job_id, files = self._workspace.fence.job_id, written.scan().nodes
            self._bulk_advice = state, advice.about_bulk(job_id, files, checkpointer.has_bulk)
        unfinished = advice.about_unfinished(checkpointer.left_out)
        self._advice = [*advice.about_unkept(written), *unfinished, *self._bulk_advice[1]]

    def describe(self, report: AttemptReport, as_text: Callable[[str], str]) -> None:
        if self._resumption.start.number:
            report.start.CopyFrom(self._resumption.start)
        if not self._started:
            return
        checkpointer = self.checkpointer
        if checkpointer.started_at and self._tells_start:
            report.running_seconds = time.time() - checkpointer.started_at
            if self._resumed_from.attempt and not self._resumption.start.ignored:
                report.resumed_from.CopyFrom(self._resumed_from)
        report.trouble = as_text(checkpointer.trouble)
        if not self._ended:
            warnings = self._resumption.warning, *self._advice
            report.warnings.extend(as_text(warning) for warning in warnings if warning)

    async def finish(self, record: EndingRecord, exit: Exit) -> bool:
        """Records what to store once the job has ended, and returns whether there is anything."""
        checkpointer = self.checkpointer
        try:
            await checkpointer.look(self._list_own_files)
            if not (record.ending.node_fault or exit.disk_was_full) or exit.status == 0:
                record.resumable = await checkpointer.is_resumable(exit)
            return await checkpointer.look(lambda: self._record_result(record))
        except (OSError, GpuqError):
            return True  # Storing the result meets the same fault, and reports it.
        finally:
            self._ended = True
            self._resumption.close()

    def _list_own_files(self) -> None:
        written = self.checkpointer.written
        if written.selection is not self._workspace.selection:
            written.select(self._workspace.selection)
        self._workspace.notes += repairs.make_storable(self.root, written)
        with suppress(OSError):
            self._resumption.observe(written.scan)

    def _record_result(self, record: EndingRecord) -> bool:
        checkpointer, written = self.checkpointer, self.checkpointer.written
        tree, ending = written.result(), record.ending
        if self._outside.gather(checkpointer.started_at, tree):
            tree = written.result()
        self._result = tree
        self._workspace.notes += advice.about_unkept(written)
        if not written.selection.is_only_output:
            self._workspace.notes += advice.about_caches(written.caches - self._earlier_caches)
            ending.has_unstored_files = any(why != SPECIAL for why in written.unstorable.values())
        ending.read_checkpoint = self._resumption.was_read
        ending.failed_on_restored_files = self._has_failed_on_restored_files(record, written.scan())
        is_new = checkpointer.judge(tree) not in (VERDICT_LOGS, VERDICT_RESULTS)
        self.has_newer_save = is_new and checkpointer.outdates_last_capture(tree)
        if self._resumption.start.number:
            record.start.CopyFrom(self._resumption.start)
        record.saved.CopyFrom(self.uploader.layout(tree))
        for path in tree.nodes:
            record.saved.entries.add(path=path)
        return any(path != OUTPUT for path in tree.nodes)

    def _has_failed_on_restored_files(self, record: EndingRecord, tree: Tree) -> bool:
        """Whether a job that was given no way to resume has failed before it saved anything."""
        spec, ending = self._workspace.spec, record.ending
        is_own_failure = ending.outcome == OUTCOME_FAILED and not (ending.reason or ending.signal)
        expects_them = spec.on_resume or spec.resume_from or "." in spec.save
        if expects_them or not (is_own_failure and self._has_restored_files):
            return False
        if self.checkpointer.judge(tree, since_start=True) not in (VERDICT_SAVED, VERDICT_RESULTS):
            return True
        # Without having read its save, a job may have written any amount of logs and downloads.
        changed = differences(self.checkpointer.start, tree)
        return not (ending.read_checkpoint or any(map(saves.is_likely_a_save, changed)))

    def store_result(self, record: EndingRecord) -> None:
        """Uploads the result, and blocks. After a restart, `record` is all that is known of the attempt."""
        uploader, tree = self.uploader, self._result
        completed = record.ending.outcome == OUTCOME_COMPLETED
        kind = {"result": True, "checkpoint": record.resumable, "start": record.start}
        if not self._started:
            kept = record.saved
            part = Manifest(is_part=kept.is_part, untouched=kept.untouched, removed=kept.removed)
            uploader.describe_part = lambda tree: part
            uploader.paths = [*map(os.fsdecode, (kept.job_folder, *kept.earlier_folders))]
            tree = recorded_files(self.root, record, uploader.is_own)
            uploader.store_last(tree, None, verdict=VERDICT_SAVED, completed=completed, **kind)
            return
        checkpointer = self.checkpointer
        tree = tree or checkpointer.written.result()
        if record.resumable:
            checkpointer.store_save_first(tree)
        checkpointer.bulk_sender.finish(tree.nodes)
        seconds, verdict = checkpointer.time_of_save(tree), checkpointer.judge(tree)
        uploader.store_last(tree, seconds, verdict=verdict, completed=completed, **kind)

    def return_folder(self) -> None:
        """Brings the job's folder back, if the keeper could not. It is still reached through `root`."""
        work = self._workspace.work
        with suppress(OSError):
            if not (os.path.lexists(work) and os.path.samefile(work, self.root)):
                place = os.readlink(self.root)
                remove_tree(work)
                try:
                    os.rename(place, work)
                except OSError:
                    os.symlink(place, work)

    def discard_stray_folder(self) -> None:
        """Call before close(). Another attempt may have taken the place where the folder was left."""
        if self._started and self._workspace.work.is_symlink():
            with suppress(OSError):
                self._workspace.resources.folders.discard(Path(os.fsdecode(os.readlink(self.root))))

    def stop_bulk(self) -> None:
        if self._started:
            self.checkpointer.bulk_sender.finish({})

    @property
    def is_sending_bulk(self) -> bool:
        return self._started and self.checkpointer.bulk_sender.is_busy

    def close(self) -> None:
        self._resumption.close()
        self.uploader.close()

    def is_untouched(self) -> bool:
        """Whether the job wrote no file at all. This check spares short jobs a full scan."""
        workspace, root = self._workspace, self.root
        if workspace.needs_container or workspace.spec.script.name or self._outside.is_watching:
            return False
        try:
            return set(os.listdir(root)) == {INPUT, OUTPUT} and not os.listdir(root + b"/" + OUTPUT)
        except OSError:
            return False
