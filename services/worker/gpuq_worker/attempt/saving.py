"""Connects a prepared attempt to the checkpoint code, from its restore to its result."""

import os
import time
from collections.abc import Callable

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.layout import OUTPUT, is_in_output
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.tree import Tree, look_up
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED, SavePoint
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_sdk.v1.worker_service_pb2 import AttemptReport
from gpuq_worker.checkpoint import file_states, saves
from gpuq_worker.checkpoint.baseline import OWN_FOLDERS, Baseline
from gpuq_worker.checkpoint.checkpointer import Checkpointer
from gpuq_worker.checkpoint.member import MemberCheckpointer
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.saved_paths import SavedPaths, add_with_folders, scan_output
from gpuq_worker.checkpoint.uploader import Uploader
from gpuq_worker.keeper.clock import now
from gpuq_worker.prepare.workspace import Workspace


class Saving:
    """What one attempt saves: it sets up the checkpointer, and stores the result at the end."""

    checkpointer: Checkpointer
    paths: SavedPaths
    """These two exist only once start() has been called."""

    def __init__(self, workspace: Workspace, uploads: Remote) -> None:
        self._workspace = workspace
        self._uploader = Uploader(
            workspace.scope, uploads, workspace.work, workspace.job_dir, workspace.resources.saves
        )
        self._resumption = Resumption(workspace.fence.job_id, 0, workspace.tell)
        self._started = self._ended = False
        self._resumed_from = SavePoint()
        self._tells_start = True
        """False if an earlier release started the job, so that it is not known what that resumed from."""
        self.has_newer_save = False
        """The job has ended with a save that replaces the last one captured."""

    def watch_restored(self) -> None:
        """Call right after the restore, since --setup may read the checkpoint too."""
        workspace, restored = self._workspace, self._workspace.restored
        # A job may load its save on rank 0 alone, so only that rank tells whether it has resumed.
        if restored is None or workspace.fence.rank:
            return
        snapshot = restored.stored.snapshot
        number = snapshot.number if snapshot.attempt else 0
        self._resumption = Resumption(workspace.fence.job_id, number, workspace.tell)
        if restored.save is not None:
            self._resumed_from.attempt = snapshot.attempt
            if snapshot.attempt and snapshot.HasField("run_seconds"):
                self._resumed_from.run_seconds = snapshot.run_seconds
            on_resume = bool(workspace.spec.on_resume)
            self._resumption.watch(self._uploader.root, restored.save, workspace.folder, on_resume)
        # Warn of a withheld model, unless the job has another save and the file may be just a
        # cache.
        if restored.withheld and (
            restored.save is None or saves.is_likely_a_save(restored.withheld[0])
        ):
            self._resumption.note_withheld(restored.withheld[0])

    def start(self, may_keep_models: bool) -> None:
        """Call when nothing is left to do but start the job's command."""
        workspace, restored, root = self._workspace, self._workspace.restored, self._uploader.root
        restored_paths = (restored.paths, restored.replaced) if restored else ()
        self._make_checkpointer(Baseline.of(root, *restored_paths), may_keep_models)
        if restored or workspace.spec.save or workspace.spec.setup:
            # Another job's chunks cannot be reused, nor those of a checkpoint that was damaged.
            snapshot = restored.stored.snapshot if restored else None
            reusable = snapshot is not None and snapshot.attempt and not snapshot.damaged
            self.checkpointer.note_start(restored.stored if restored and reusable else None)

    def hand_over(self, state: RunningAttempt) -> None:
        assert self._uploader.descriptor is not None
        state.folder, state.keeps_found_models = self._uploader.descriptor, self._uploader.found
        state.read_checkpoint = self._resumption.was_read
        state.started_at = self.checkpointer.started_at if self._tells_start else 0
        state.baseline.extend(file_states.pack(self._baseline.nodes))
        self.checkpointer.hand_over(state)

    def take_over(self, state: RunningAttempt) -> None:
        """Goes on from hand_over(). A checkpoint that the job has not read by then stays protected."""
        self._uploader.descriptor = state.folder
        self._resumption.start.CopyFrom(state.report.start)
        self._resumption.was_read = state.read_checkpoint
        baseline = Baseline(file_states.unpack(state.baseline))
        self._make_checkpointer(baseline, state.keeps_found_models)
        self.checkpointer.take_over(state)
        self._resumed_from.CopyFrom(state.report.resumed_from)
        # An earlier release told only when the time limit began to count.
        self.checkpointer.started_at = state.started_at or time.time() - now() + state.limited_since
        self._tells_start = bool(state.started_at)

    @property
    def root(self) -> bytes:
        return self._uploader.root

    def _make_checkpointer(self, baseline: Baseline, may_keep_models: bool) -> None:
        workspace, root = self._workspace, self._uploader.root
        resumes, secrets = workspace.wants_found_models, workspace.secrets
        saved = SavedPaths(root, workspace.spec.save, baseline, may_keep_models, resumes, secrets)
        self._baseline, self._uploader.found = baseline, saved.keeps_found_models
        self.paths = saved
        every = workspace.spec.checkpoint_every_seconds
        given = (
            workspace.resources,
            self._uploader,
            saved,
            self._resumption,
            workspace.folder,
            every,
        )
        if workspace.spec.nodes > 1:
            self.checkpointer = MemberCheckpointer(workspace.rounds, workspace.fence.rank, *given)
        else:
            self.checkpointer = Checkpointer(*given)
        self._started = True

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
        report.trouble, report.note = as_text(checkpointer.trouble), as_text(checkpointer.skipped)
        # Warnings about unkept files change while the job runs, so they become notes only at its
        # end.
        (report.notes if self._ended else report.warnings).extend(map(as_text, checkpointer.unkept))
        if not self._ended:
            warnings = self._resumption.warning, checkpointer.left_out
            report.warnings.extend(as_text(warning) for warning in warnings if warning)

    async def finish(self, record: EndingRecord) -> bool:
        """Records what to store once the job has ended, and returns whether there is anything."""
        try:
            tree = Tree() if self._is_untouched() else await self.checkpointer.current_files()
        except (OSError, GpuqError):
            return True  # Storing the result meets the same fault, and reports it.
        finally:
            self._ended = True
            self._resumption.close()
        self.checkpointer.note_skipped(tree)
        record.ending.read_checkpoint = self._resumption.was_read
        self.has_newer_save = not self.checkpointer.has_only_new_logs(
            tree
        ) and self.checkpointer.outdates_last_capture(tree)
        if self._resumption.start.number:
            record.start.CopyFrom(self._resumption.start)
        outside = [path for path in tree.nodes if not is_in_output(path)]
        if self._uploader.describe_part:
            record.saved.CopyFrom(self._uploader.describe_part(tree))
        if outside or tree.deleted:
            record.saved.found = self._uploader.found
            record.saved.deleted.extend(tree.deleted)
            for path in outside:
                record.saved.entries.add(path=path)
        return any(path != OUTPUT for path in tree.nodes)

    def store_result(self, record: EndingRecord) -> None:
        """Uploads the result, and blocks. After a restart, `record` is all that is known of the attempt."""
        root = self._uploader.root
        if self._started:
            tree = self.checkpointer.scan()
        else:
            tree, self._uploader.found = scan_output(root), record.saved.found
            nodes = ((entry.path, look_up(root, entry.path)) for entry in record.saved.entries)
            add_with_folders(tree, root, ((path, node) for path, node in nodes if node))
            tree.deleted, kept = list(record.saved.deleted), record.saved
            part = Manifest(is_part=kept.is_part, untouched=kept.untouched, removed=kept.removed)
            self._uploader.describe_part = lambda tree: part
        logs_only = self._started and self.checkpointer.has_only_new_logs(tree)
        completed = record.ending.outcome == OUTCOME_COMPLETED
        no_progress = self._started and not (completed or self.checkpointer.has_progressed(tree))
        run_seconds = self.checkpointer.time_of_save(tree) if self._started else None
        self._uploader.store_result(
            tree, record.resumable, logs_only, record.start, no_progress, run_seconds
        )

    def close(self) -> None:
        self._resumption.close()
        self._uploader.close()

    def _is_untouched(self) -> bool:
        """Whether the job wrote no file at all. This check spares short jobs a full scan."""
        root, script = self._uploader.root, self._workspace.spec.script.name.encode()
        names = set(os.listdir(root)) - {script}
        return names == set(OWN_FOLDERS) and not os.listdir(os.path.join(root, OUTPUT))
