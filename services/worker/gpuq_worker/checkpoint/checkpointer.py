"""Judges and stores what an attempt saves: its captures while the job runs, and its result at the end."""

import heapq
import logging
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from gpuq_sdk.errors import FencedError, GpuqError, StateError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.snapshot.writer import wasteful_files
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED, Snapshot
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS
from gpuq_worker.checkpoint import kinds, saves, verdict
from gpuq_worker.checkpoint.capture.bulk import MIN_BYTES as MIN_BULK
from gpuq_worker.checkpoint.capture.staging import Staged
from gpuq_worker.checkpoint.capture.watch import differences
from gpuq_worker.checkpoint.capturer import Capturer
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.checkpoint.selection import OWN_SAVES
from gpuq_worker.checkpoint.uploader import AbandonedError, NoRoomError, Uploader
from gpuq_worker.checkpoint.verdict import Verdict
from gpuq_worker.checkpoint.written import Written
from gpuq_worker.keeper.clock import now
from gpuq_worker.resources import Resources
from gpuq_worker.resuming.evidence import Evidence, StoredSave
from gpuq_worker.threads import blocking, yielding

log = logging.getLogger(__name__)

MAX_CANDIDATES = 500
# The hook's records of this many of the newest saved files go into a checkpoint.
FILES_WITH_RECORDS = 12


@dataclass(frozen=True)
class Origin:
    """What a job's folder was like when its command started."""

    start: Tree
    captured: Tree
    """The same, or else the files as of the last capture before the worker's upgrade."""
    paths: Sequence[str]
    """The path at which the job sees its folder, and then those that it has had."""
    is_clean: bool
    """Earlier attempts' files were not restored, so what the job writes has been written before."""
    own: Collection[bytes] = ()
    """The restored paths at which this rank has another version than the others."""
    holds_save: bool = False
    """An earlier attempt of this job had saved, as far as is known."""


class Checkpointer:
    """Uploads one attempt's captures in their order, and then its result."""

    def __init__(
        self,
        resources: Resources,
        uploader: Uploader,
        written: Written,
        resumption: Resumption,
        evidence: Evidence,
        rounds: Rounds,
        origin: Origin,
        every: float,
    ) -> None:
        self._resources = resources
        self._uploader = uploader
        self.written = written
        self._resumption = resumption
        self._evidence = evidence
        self._rounds = rounds
        self.origin = origin
        self.capturer = Capturer(
            resources, uploader, written, resumption, evidence, rounds, origin.captured, every
        )
        self._stored = origin.captured
        """The files of the last checkpoint that was stored."""
        self._trouble = ""
        self._first_written_ns = 0
        self.started_at = time.time()
        """When the job's command started, by the wall clock."""

    @property
    def trouble(self) -> str:
        """Why the job's saves are not being stored, if they are not."""
        return self.capturer.trouble or self._trouble or self.capturer.bulk_sender.trouble

    async def upload_checkpoints(self) -> None:
        """Runs until end_checkpoints(), and then until those already taken are stored."""
        capturer = self.capturer
        while (staged := await capturer.queue.get()) is not None:
            try:
                store = partial(self._store_staged, staged)
                await blocking(store if capturer.stager.is_urgent else partial(yielding, store))
                if (parent := self._uploader.parent) is not None:
                    capturer.stager.repack = await blocking(wasteful_files, parent.manifest)
                self._set_trouble("")
            except AbandonedError:
                log.info("a checkpoint's upload gives way to a newer save")
            except FencedError:
                raise
            except Exception as error:  # Even a bug here must not end the job.
                if not isinstance(error, GpuqError | OSError):
                    log.exception("a checkpoint's upload failed")
                self._set_trouble(f"the last checkpoint could not be stored: {error}")
                self._note_failure(error)
            capturer.backlog -= 1

    def end_checkpoints(self, *, abandon: bool) -> None:
        if abandon:
            self._uploader.abandon_checkpoint()
        self.capturer.queue.put_nowait(None)

    def store_result(self, tree: Tree, record: EndingRecord) -> None:
        """Uploads what the job has ended with, and blocks."""
        if record.resumable:
            self._store_save_first(tree)
        self.capturer.bulk_sender.finish(tree.nodes)
        self._uploader.store_last(
            tree,
            self.layout(tree),
            self._about_save(tree),
            verdict=self.judge(tree),
            **as_result(record),
        )

    def judge(self, tree: Tree, *, since_start: bool = False) -> Verdict:
        """The verdict on these files, compared with the last checkpoint or with the start."""
        origin = self.origin

        def is_redone(path: bytes) -> bool:
            if origin.is_clean:
                return not self.written.selection.is_named(path)
            return self._resumption.start.ignored and path in origin.start.nodes

        before = origin.start if since_start else self._stored
        return verdict.judge(before, tree, self.capturer.kind, is_redone)

    def layout(self, tree: Tree) -> Manifest:
        """What a manifest says besides its files."""
        job_folder, *earlier = map(os.fsencode, self.origin.paths)
        layout = Manifest(job_folder=job_folder, earlier_folders=earlier, deleted=tree.deleted)
        if records := self._evidence.records:
            times = (node.mtime_ns for p, node in tree.nodes.items() if saves.is_likely_a_save(p))
            layout.hook_records.extend(records.kept_with(heapq.nlargest(FILES_WITH_RECORDS, times)))
        if self._rounds.has_peers:
            # The merge must know which files this node has not written, and which it has deleted.
            start = self.origin.start
            own = {*differences(start, tree), *self.origin.own}
            layout.is_part = True
            layout.untouched[:] = (path for path in start.nodes if path not in own)
            layout.removed[:] = start.nodes.keys() - tree.nodes.keys()
        return layout

    @property
    def last_capture_was_asked_for(self) -> bool:
        """It is of a save that gpuq has asked for, and no peer needs it."""
        is_own = (path.startswith(OWN_SAVES + b"/") for path in self.capturer.last_copies)
        return not self._rounds.has_peers and any(is_own)

    def outdates_last_capture(self, tree: Tree) -> bool:
        """Most of the bytes that the last capture copied have been replaced, and no peer needs them."""
        copies = self.capturer.last_copies
        outdated = sum(copy.size for p, copy in copies.items() if tree.nodes.get(p) != copy.node)
        size = sum(copy.size for copy in copies.values())
        return not self._rounds.has_peers and 2 * outdated > size

    def _store_staged(self, staged: Staged) -> None:
        tree = staged.tree
        try:
            self._uploader.store_staged(
                staged,
                self.layout(tree),
                self._about_save(tree),
                start=self._resumption.start,
                verdict=self.judge(tree),
            )
            self._stored = tree
        finally:
            remove_tree(staged.folder)

    def _note_failure(self, error: Exception) -> None:
        capturer, last = self.capturer, self.capturer.watch.last
        if isinstance(error, NoRoomError):
            capturer.due_at = max(capturer.due_at, now() + self._uploader.pause_when_full)
        if isinstance(error, StateError):  # What it was to be built upon is not whole.
            self._uploader.parent = None
            last.bulk = {}
        last.stamps = self._uploader.stored_stamps()
        last.is_sure = False

    def _store_save_first(self, result: Tree) -> None:
        """Stores what the job has ended with as a checkpoint, if its result has bulk besides.

        With peers, that would take a round, and none opens once the job has ended.
        """
        capturer = self.capturer
        if self._rounds.has_peers or not capturer.has_watched:
            return
        bulk = capturer.watch.bulk
        bulk.add_data(bulk.hide(self.written.scan()), (), lambda: capturer.in_locked_save)
        tree = bulk.hide(self.written.scan())
        if result.size - tree.size < MIN_BULK or (judged := self.judge(tree)) == VERDICT_LOGS:
            return
        capturer.is_staging = True
        try:
            kind = {"checkpoint": True, "start": self._resumption.start, "verdict": judged}
            self._uploader.store_last(tree, self.layout(tree), self._about_save(tree), **kind)
            self._stored = tree
        finally:
            capturer.is_staging = False

    def _about_save(self, tree: Tree) -> Snapshot:
        """Whether the job has written a save in this tree, and how long it had run by the newest."""
        nodes = tree.nodes
        written = [path for path in differences(self.origin.start, tree) if path in nodes]
        # Choosing among all of a large folder's files would delay the upload by seconds.
        likely = list(filter(kinds.is_checkpoint_format, written)) or written
        likely.sort(key=lambda path: nodes[path].mtime_ns, reverse=True)
        newest = islice((p for p in likely if saves.holds_progress(p, nodes[p])), MAX_CANDIDATES)
        save = saves.latest(files := {path: nodes[path] for path in newest})
        evidence = self._evidence
        written_ns = files[save.alike[0]].mtime_ns if save else 0
        if save is not None and self._is_training_state(save, written_ns):
            evidence.note_stored_save(StoredSave(save.path, save.step, written_ns))
        return Snapshot(
            run_seconds=max(written_ns / 1e9 - self.started_at, 0),
            holds_save=evidence.first_save is not None or self.origin.holds_save,
        )

    def _is_training_state(self, save: saves.Save, written_ns: int) -> bool:
        """Whether it is no download and no note of the job's settings."""
        evidence = self._evidence
        if (known := evidence.is_training_state(save.is_model, written_ns / 1e9)) is not None:
            return known
        if save.is_model or saves.is_named_like_a_save(save.path):
            return True
        if saves.is_likely_data(save.path):
            return False
        # Any other file shows progress only by being followed by a later one.
        self._first_written_ns = self._first_written_ns or written_ns
        return written_ns > self._first_written_ns

    def _set_trouble(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self._resources.report(urgent=False)


def as_result(record: EndingRecord) -> dict[str, object]:
    """The fields that mark a commit as the result of the attempt with this record."""
    completed = record.ending.outcome == OUTCOME_COMPLETED
    return {
        "result": True,
        "checkpoint": record.resumable,
        "completed": completed,
        "start": record.start,
        "round": record.last_round,
    }
