"""Uploads and commits an attempt's checkpoints and its result, each built on the one before."""

import threading
from collections.abc import Callable
from typing import Any

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import GpuqError, LimitError
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.layout import home_of
from gpuq_sdk.snapshot.remote import Remote, Upload
from gpuq_sdk.snapshot.tree import IsAllowed, Tree
from gpuq_sdk.snapshot.writer import THREADS, Stored, Writer
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import Entry, Manifest
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS, VERDICT_RESULTS, Scope
from gpuq_worker.checkpoint.capture.staging import Staged
from gpuq_worker.node import pieces
from gpuq_worker.node.open_folder import OpenFolder
from gpuq_worker.node.save_cache import SaveCache

# An upload that finds the store full before it has sent this much is not what has filled it.
FILLER_BYTES = 16 * MIB
# Bulk keeps its chunks in memory while a checkpoint goes first, so it has fewer on their way.
BULK_THREADS = 2
FIRST_PAUSE_WHEN_FULL = 15
MAX_PAUSE_WHEN_FULL = 3600


class AbandonedError(GpuqError):
    """An upload is no longer wanted."""


class NoRoomError(LimitError):
    """The store is full, and the upload has given back the room that it took."""


class Uploader:
    """The uploads of one attempt. Its methods block. Only that of bulk may run beside another."""

    def __init__(
        self,
        scope: Scope,
        remote: Remote,
        folder: OpenFolder,
        saves: SaveCache,
        is_own: IsAllowed,
        may_wait_for_room: Callable[[], bool],
    ) -> None:
        self._scope = scope
        self._remote = remote
        self.folder = folder
        self._saves = saves
        self._may_wait_for_room = may_wait_for_room
        self._abandoned = False
        self.is_own = is_own
        self.parent: Stored | None = None
        """The last checkpoint that was stored or restored, whose chunks the next can reuse."""
        self.bulk: Stored | None = None
        self._bulk_turn = threading.Lock()
        """Held while `bulk` may differ from what the coordinator has."""
        self.pause_when_full = FIRST_PAUSE_WHEN_FULL / 2
        """How long to wait after a NoRoomError. It doubles with each in a row."""

    def stored_stamps(self) -> dict[bytes, int]:
        """The stamps of the files that the next upload can reuse."""
        entries = self.parent.manifest.entries if self.parent else ()
        return {home_of(entry): entry.stamp for entry in entries}

    def abandon_checkpoint(self) -> None:
        """Ends the upload of a staged checkpoint with AbandonedError, now or when it begins."""
        self._abandoned = True

    def store_staged(
        self, staged: Staged, layout: Manifest, about_save: Snapshot, **kind: Any
    ) -> None:
        """`about_save` has further fields of the snapshot, and `kind` those of the commit."""

        def check() -> None:
            if self._abandoned:
                raise AbandonedError("a newer save goes first")

        check()
        upload, stored = self._send(self._scope, layout, staged.write, check)
        stored.snapshot.MergeFrom(about_save)
        upload.commit(stored.snapshot, checkpoint=True, round=staged.round, **kind)
        self._index(stored)
        if kind["verdict"] not in (VERDICT_LOGS, VERDICT_RESULTS):
            self._cache_capture(staged, stored)
        self.parent = stored

    def store_last(self, tree: Tree, layout: Manifest, about_save: Snapshot, **kind: Any) -> None:
        """Uploads the files from where they lie. The job has ended, so they need no staging."""
        upload, stored = self._send(self._scope, layout, self._reading(tree))
        stored.snapshot.MergeFrom(about_save)
        upload.commit(stored.snapshot, **kind)
        self._index(stored)
        if kind["checkpoint"]:
            self.parent = stored
            if stored.snapshot.bytes >= pieces.MIN_BYTES:
                self._saves.forget(self._scope.fence.job_id)

    def store_bulk(self, tree: Tree, give_way: Callable[[], None]) -> None:
        """Uploads files for later snapshots to reuse. `give_way` is called often, and may wait."""
        scope = Scope(fence=self._scope.fence, bulk=True)
        upload, stored = self._send(scope, Manifest(), self._reading(tree), between_pieces=give_way)
        with self._bulk_turn:
            upload.commit(stored.snapshot)
            self.bulk = stored

    def _reading(self, tree: Tree) -> Callable[[Writer], object]:
        return lambda writer: trees.write(self.folder.root, tree, writer, is_allowed=self.is_own)

    def _send(
        self,
        scope: Scope,
        layout: Manifest,
        write: Callable[[Writer], object],
        check: Callable[[], None] = lambda: None,
        between_pieces: Callable[[], None] = lambda: None,
    ) -> tuple[Upload, Stored]:
        def on_full(sent: int) -> None:
            if sent >= FILLER_BYTES or not self._may_wait_for_room():
                raise NoRoomError("the store has no room for it")

        with self._bulk_turn:
            upload = self._remote.upload(scope, self.parent, bulk=self.bulk)
        upload.on_progress = check
        upload.on_full = on_full
        try:
            threads = BULK_THREADS if scope.bulk else THREADS
            with upload.writer(lambda count: between_pieces(), layout, threads) as writer:
                write(writer)
                stored = writer.finish()
        except NoRoomError:
            # A new upload closes this one, whose chunks are then deleted. So other jobs can go on.
            self._remote.upload(scope)
            self.pause_when_full = min(2 * self.pause_when_full, MAX_PAUSE_WHEN_FULL)
            raise
        if stored.snapshot.uploaded_bytes >= FILLER_BYTES:
            self.pause_when_full = FIRST_PAUSE_WHEN_FULL / 2
        return upload, stored

    def _index(self, stored: Stored) -> None:
        """Records which pieces the job's files hold, for later attempts and jobs on this node."""
        if stored.snapshot.bytes >= pieces.MIN_BYTES:
            entries = stored.manifest.entries
            files = (Entry(path=home_of(e), size=e.size, pieces=e.pieces) for e in entries)
            pieces.write_index(self.folder.home.parent, stored.snapshot.digest, files)

    def _cache_capture(self, staged: Staged, stored: Stored) -> None:
        """Keeps the staged copies of a job that overwrites or deletes its saves.

        Such a job may die after it has spoiled the files of its last checkpoint. For a job whose
        saves only add files, the index of those files is enough.
        """
        job_id = self._scope.fence.job_id
        copied = sum(each.size for each in staged.copies.values())
        if copied < pieces.MIN_BYTES:
            return
        self._saves.forget(job_id)
        if self.parent is None or stored.snapshot.bytes - self.parent.snapshot.bytes < copied / 2:
            files = staged.describe(stored.manifest)
            self._saves.keep_capture(job_id, stored.snapshot.digest, staged.folder, files)
