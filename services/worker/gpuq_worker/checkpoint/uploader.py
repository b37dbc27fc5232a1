"""Uploads and commits an attempt's checkpoints and its result, each built on the one before."""

import os
from collections.abc import Callable
from pathlib import Path

from gpuq_sdk.errors import GpuqError, StateError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.layout import home_of
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.manifest_pb2 import Entry, Manifest
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_sdk.v1.worker_service_pb2 import StartingPoint
from gpuq_worker.checkpoint.capture.staging import Staged
from gpuq_worker.node import pieces
from gpuq_worker.node.save_cache import SaveCache


class AbandonedError(GpuqError):
    """A checkpoint was given up for the result that follows it."""


class Uploader:
    """The uploads of one attempt. Its methods block, and only one may run at a time."""

    def __init__(
        self, scope: Scope, remote: Remote, work: Path, job_folder: Path, saves: SaveCache
    ) -> None:
        """`work` is where the job's files lie now, and `job_folder` where they do while it runs."""
        self._scope, self._remote, self._job_folder = scope, remote, job_folder
        self._work, self._saves, self._abandoned = work, saves, False
        self.descriptor: int | None = None
        """The job's folder, once `root` has been used."""
        self.parent: Stored | None = None
        """The last checkpoint that was stored or restored, whose chunks the next can reuse."""
        self.found = False
        """Whether the files outside output/ are models that gpuq found, and not named by --save."""
        self.describe_part: Callable[[Tree], Manifest] | None = None
        """If the job runs on several nodes, this gives the fields that mark a manifest as a part."""

    @property
    def root(self) -> bytes:
        """The path of the job's files. Its first use must come while none of its commands runs.

        The path leads through a descriptor, since the keeper moves the folder, and another attempt
        may then take the place where it was.
        """
        if self.descriptor is None:
            self.descriptor = os.open(self._work, os.O_RDONLY | os.O_DIRECTORY)
        return b"/proc/self/fd/%d" % self.descriptor

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)

    def abandon_checkpoint(self) -> None:
        """Ends the upload of a checkpoint with AbandonedError, now or when it begins."""
        self._abandoned = True

    def store_checkpoint(
        self, staged: Staged, start: StartingPoint, no_progress: bool, run_seconds: float
    ) -> None:
        def check() -> None:
            if self._abandoned:
                raise AbandonedError("a newer save goes first")

        try:
            check()
            upload = self._remote.upload(self._scope, self.parent)
            upload.on_progress = check
            if staged.logs_only and not upload.has_parent:
                raise StateError("the checkpoint before this one cannot be built upon")
            with upload.writer(of_job=self._layout(staged.tree)) as writer:
                staged.write(writer)
                stored = writer.finish()
            stored.snapshot.run_seconds = run_seconds
            upload.commit(
                stored.snapshot,
                checkpoint=True,
                logs_only=staged.logs_only or bool(staged.round and not stored.snapshot.files),
                round=staged.round,
                start=start,
                no_progress=no_progress,
            )
            self._index(stored)
            self._cache_capture(staged, stored)
            self.parent = stored
        finally:
            remove_tree(staged.folder)

    def store_result(
        self,
        tree: Tree,
        resumable: bool,
        logs_only: bool,
        start: StartingPoint,
        no_progress: bool,
        run_seconds: float | None,
    ) -> None:
        """Uploads the files from where they lie. The job has ended, so they need no staging."""
        upload = self._remote.upload(self._scope, self.parent)
        with upload.writer(of_job=self._layout(tree)) as writer:
            trees.write(self.root, tree, writer)
            stored = writer.finish()
        if run_seconds is not None:
            stored.snapshot.run_seconds = run_seconds
        logs_only = logs_only and upload.has_parent
        upload.commit(
            stored.snapshot,
            result=True,
            checkpoint=resumable,
            logs_only=logs_only,
            start=start,
            no_progress=no_progress,
        )
        self._index(stored)
        if resumable and stored.snapshot.bytes >= pieces.MIN_BYTES:
            self._saves.forget(self._scope.fence.job_id)

    def _index(self, stored: Stored) -> None:
        """Records which pieces the job's files hold, for later attempts and jobs on this node."""
        if stored.snapshot.bytes >= pieces.MIN_BYTES:
            entries = stored.manifest.entries
            files = (Entry(path=home_of(e), size=e.size, pieces=e.pieces) for e in entries)
            pieces.write_index(self._work.parent, stored.snapshot.digest, files)

    def _cache_capture(self, staged: Staged, stored: Stored) -> None:
        """Keeps the staged copies of a job that overwrites or deletes its saves.

        Such a job may die after it has spoiled the files of its last checkpoint. For a job whose
        saves only add files, the index of those files is enough.
        """
        job_id, copied = self._scope.fence.job_id, sum(each.size for each in staged.copies.values())
        if staged.logs_only or copied < pieces.MIN_BYTES:
            return
        self._saves.forget(job_id)
        if self.parent is None or stored.snapshot.bytes - self.parent.snapshot.bytes < copied / 2:
            files = staged.describe(stored.manifest)
            self._saves.keep_capture(job_id, stored.snapshot.digest, staged.folder, files)

    def _layout(self, tree: Tree) -> Manifest:
        layout = self.describe_part(tree) if self.describe_part else Manifest()
        layout.found, layout.job_folder = self.found, os.fsencode(self._job_folder)
        layout.deleted[:] = tree.deleted
        return layout
