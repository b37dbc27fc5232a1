"""Restores a checkpoint over a job's workdir.

It is downloaded and verified in a folder of its own, and only then moved in. So a damaged
checkpoint leaves the workdir whole for the one before it.
"""

import os
import stat
import time
from pathlib import Path

from gpuq_sdk.errors import DamagedError, GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import layout
from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.restore import restore
from gpuq_sdk.snapshot.tree import Node, look_up
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, Manifest
from gpuq_worker.checkpoint import saved_paths, saves
from gpuq_worker.prepare.workspace import Restored, Workspace


class RestoreError(GpuqError):
    """The job has checkpoints, and none of them is whole."""


def restore_checkpoint(workspace: Workspace) -> None:
    """An unreachable store is waited for. Only damage leads on to the checkpoint before."""
    staging, last_damage = workspace.folder / "restoring", None
    for snapshot in workspace.launch.checkpoints:
        workspace.site.cache.make_room(snapshot.bytes)
        staging.mkdir()
        try:
            workspace.restored = _restore(workspace, snapshot, os.fsencode(staging))
            return
        except DamagedError as damage:
            workspace.damaged.append(snapshot.id)
            last_damage = damage
        finally:
            remove_tree(staging)
    raise RestoreError(
        f"none of its checkpoints is whole ({last_damage}); mend the store and retry, or "
        f"run `gpuqctl retry --fresh {workspace.fence.job_id}`"
    )


def _restore(workspace: Workspace, snapshot: Snapshot, staging: bytes) -> Restored:
    reader = Reader(snapshot, workspace.remote.download(workspace.scope, snapshot.id))
    manifest, work = reader.manifest, os.fsencode(workspace.work)
    _move_times_into_the_past(manifest)
    restored = Restored(Stored(snapshot, manifest))
    entries = _wanted(workspace, manifest, restored)
    restore(reader, Path(os.fsdecode(staging)), entries)

    for path in manifest.deleted:
        if _lies_in_real_folders(work, path):
            remove_tree(os.path.join(work, path))
            restored.replaced.add(path)
    files = _move_in(entries, staging, work, restored)
    progress = {path: node for path, node in files.items() if saves.holds_progress(path, node)}
    restored.has_progress, restored.save = bool(progress), saves.latest(progress)
    if (
        snapshot.attempt
        and progress
        and manifest.job_folder not in (b"", os.fsencode(workspace.job_dir))
    ):
        workspace.notes.append(
            f"the job's folder has moved from {os.fsdecode(manifest.job_folder)} to "
            f"{workspace.job_dir}, so absolute paths in its saves no longer hold; if that matters, "
            "give all nodes the same --state-dir"
        )
    return restored


def _move_times_into_the_past(manifest: Manifest) -> None:
    """The last node's clock may have been ahead, and a save made here must still be the newest."""
    ahead = max((entry.mtime_ns for entry in manifest.entries), default=0) - time.time_ns()
    if ahead > 0:
        for entry in manifest.entries:
            entry.mtime_ns = max(entry.mtime_ns - ahead, 0)


def _wanted(workspace: Workspace, manifest: Manifest, restored: Restored) -> list[Entry]:
    """Model files that gpuq found by itself are restored only to a job that can use them.

    Without --on-resume they could only be in the way: many trainers refuse a folder that is not
    empty.
    """
    entries, spec = layout.in_job_folder(manifest), workspace.spec
    if not manifest.found or spec.on_resume:
        return entries
    saved = {e.path for e in entries if saved_paths.covers(["output", *spec.save], e.path)}
    saved.update(folder for path in list(saved) for folder in ancestors(path))
    files = (e.path for e in entries if e.path not in saved and e.kind != ENTRY_KIND_FOLDER)
    restored.withheld = sorted(files, key=saves.is_model_file, reverse=True)
    return [entry for entry in entries if entry.path in saved]


def _move_in(
    entries: list[Entry], staging: bytes, work: bytes, restored: Restored
) -> dict[bytes, Node]:
    """Returns the restored files that differ from the workdir's.

    Each entry comes after its folder, which is a real one by then. So nothing is written through a
    link that the workdir has in that place.
    """
    moved: set[bytes] = set()
    files = {}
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
        if not (shipped and (shipped.size, shipped.mtime_ns) == (entry.size, entry.mtime_ns)):
            files[path] = Node.of(os.path.join(work, path))
    return files


def _lies_in_real_folders(root: bytes, path: bytes) -> bool:
    above = (look_up(root, folder) for folder in ancestors(path))
    return all(node is None or stat.S_ISDIR(node.mode) for node in above)
