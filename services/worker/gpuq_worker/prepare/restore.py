"""Restores a checkpoint over a job's workdir.

It is downloaded and verified in the node's cache, and only then moved in. So a damaged checkpoint
leaves the workdir whole for the one before it.
"""

import os
import stat
import time
from contextlib import ExitStack

from gpuq_sdk.errors import DamagedError, GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import layout
from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.tree import Node, look_up
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, Manifest
from gpuq_worker.checkpoint import saved_paths, saves
from gpuq_worker.node import pieces
from gpuq_worker.prepare import inputs
from gpuq_worker.prepare.workspace import Fetched, Restored, Workspace


class RestoreError(GpuqError):
    """The job has checkpoints, and none of them is whole."""


def fetch_checkpoint(workspace: Workspace) -> None:
    """Downloads the newest undamaged checkpoint. An unreachable store is waited for."""
    last_damage = None
    for snapshot in workspace.launch.checkpoints:
        try:
            workspace.fetched = _fetch(workspace, snapshot)
            return
        except DamagedError as damage:
            workspace.damaged.append(snapshot.id)
            last_damage = damage
    raise RestoreError(
        f"none of its checkpoints is whole ({last_damage}); mend the store and retry, or "
        f"run `gpuqctl retry --fresh {workspace.fence.job_id}`"
    )


def finish_restore(workspace: Workspace) -> None:
    """Moves the restored files that had to wait for --setup into the job's folder."""
    if fetched := workspace.fetched:
        restored, staging = fetched.restored, os.fsencode(fetched.folder)
        _move_in(restored.waiting, staging, os.fsencode(workspace.work), restored)
        restored.waiting = []
        fetched.claim.close()


def _fetch(workspace: Workspace, snapshot: Snapshot) -> Fetched:
    if not snapshot.attempt and _is_worth_sharing(workspace, snapshot):
        inputs.fetch(workspace, snapshot)
    reader = Reader(snapshot, workspace.remote.download(workspace.scope, snapshot.id))
    _move_times_into_the_past(reader.manifest)
    restored = Restored(Stored(snapshot, reader.manifest))
    entries = _wanted(workspace, reader.manifest, restored)
    claim = workspace.uses.enter_context(ExitStack())
    folder = workspace.resources.saves.fetch(
        workspace.fence.job_id,
        snapshot.digest,
        reader,
        entries,
        workspace.download,
        workspace.check,
        None if workspace.is_ahead else claim,
    )
    return Fetched(restored, entries, folder, claim)


def _is_worth_sharing(workspace: Workspace, snapshot: Snapshot) -> bool:
    """Whether to keep another job's checkpoint as an input, since more jobs may resume from it."""
    cache, free = workspace.resources.cache, workspace.resources.node.disk_free()
    return pieces.MIN_BYTES <= snapshot.bytes <= min(cache.limit, (free - cache.margin) // 2)


def restore_checkpoint(workspace: Workspace) -> None:
    """Moves the checkpoint that was fetched into the job's folder."""
    if (fetched := workspace.fetched) is None:
        return
    restored, entries = fetched.restored, fetched.entries
    snapshot, manifest = restored.stored.snapshot, restored.stored.manifest
    workspace.restored, work = restored, os.fsencode(workspace.work)
    if snapshot.bytes >= pieces.MIN_BYTES:
        pieces.write_index(workspace.folder, snapshot.digest, entries)
    for path in manifest.deleted:
        if _lies_in_real_folders(work, path):
            remove_tree(os.path.join(work, path))
            restored.replaced.add(path)
    if manifest.found and workspace.spec.setup:
        # The models may lie in a folder that --setup makes, and `git clone` refuses one that exists.
        restored.waiting = [entry for entry in entries if not layout.is_in_output(entry.path)]
        entries = [entry for entry in entries if layout.is_in_output(entry.path)]
    _move_in(entries, os.fsencode(fetched.folder), work, restored)
    if not restored.waiting:
        fetched.claim.close()
    has_moved = manifest.job_folder not in (b"", os.fsencode(workspace.job_dir))
    if snapshot.attempt and has_moved and (restored.progress or restored.waiting):
        workspace.notes.append(
            f"the job's folder has moved from {os.fsdecode(manifest.job_folder)} to "
            f"{workspace.job_dir}, so absolute paths in its saves no longer hold; if that matters, "
            "give all nodes the same --state-dir"
        )


def _move_times_into_the_past(manifest: Manifest) -> None:
    """Shifts future mtimes back, so that a new save is the newest even after a clock ran ahead."""
    ahead = max((entry.mtime_ns for entry in manifest.entries), default=0) - time.time_ns()
    if ahead > 0:
        for entry in manifest.entries:
            entry.mtime_ns = max(entry.mtime_ns - ahead, 0)


def _wanted(workspace: Workspace, manifest: Manifest, restored: Restored) -> list[Entry]:
    """Model files that gpuq found by itself are restored only to a job that can use them.

    To any other they could only be in the way: many trainers refuse a folder that is not empty.
    """
    entries, spec = layout.in_job_folder(manifest), workspace.spec
    if not manifest.found or workspace.wants_found_models:
        return entries
    saved = {e.path for e in entries if saved_paths.covers(["output", *spec.save], e.path)}
    saved.update(folder for path in list(saved) for folder in ancestors(path))
    files = (e.path for e in entries if e.path not in saved and e.kind != ENTRY_KIND_FOLDER)
    restored.withheld = sorted(
        files,
        key=lambda path: (saves.is_likely_a_save(path), saves.is_model_file(path)),
        reverse=True,
    )
    return [entry for entry in entries if entry.path in saved]


def _move_in(entries: list[Entry], staging: bytes, work: bytes, restored: Restored) -> None:
    """Moves entries from the staging folder to the job's, and records them in `restored`.

    Each entry comes after its folder, which is a real one by then. So nothing is written through a
    link that the workdir has in that place.
    """
    moved: set[bytes] = set()
    for entry in entries:
        path, is_folder = entry.path, entry.kind == ENTRY_KIND_FOLDER
        shipped = None if os.path.dirname(path) in moved else look_up(work, path)
        if is_folder and shipped and stat.S_ISDIR(shipped.mode):
            continue
        if os.path.dirname(path) not in moved:
            remove_tree(os.path.join(work, path))
            os.rename(os.path.join(staging, path), os.path.join(work, path))
        moved.add(path)
        restored.paths.add(path)
        if shipped:
            restored.replaced.add(path)
        node = Node.of(os.path.join(work, path))
        as_shipped = shipped and (shipped.size, shipped.mtime_ns) == (entry.size, entry.mtime_ns)
        if saves.holds_progress(path, node) and not as_shipped:
            restored.progress[path] = node
    restored.save = saves.latest(restored.progress)


def _lies_in_real_folders(root: bytes, path: bytes) -> bool:
    above = (look_up(root, folder) for folder in ancestors(path))
    return all(node is None or stat.S_ISDIR(node.mode) for node in above)
