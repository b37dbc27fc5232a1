"""Restores a checkpoint over a job's workdir.

It is downloaded and verified in the node's cache, and only then moved in. So a damaged checkpoint
leaves the workdir whole for the one before it. output/ and the paths that --save names come before
--setup, which may read them. The rest comes after it, since it may lie in a folder that --setup makes.
"""

import os
import stat
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from gpuq_sdk.errors import DamagedError, GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import layout, union
from gpuq_sdk.snapshot.manifest import ancestors, with_ancestors
from gpuq_sdk.snapshot.restore import Restore
from gpuq_sdk.snapshot.tree import FileStat, look_up
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, HookRecord, Manifest
from gpuq_worker.checkpoint import contents, saves
from gpuq_worker.node import pieces
from gpuq_worker.prepare import inputs
from gpuq_worker.prepare.workspace import Restored, Workspace
from gpuq_worker.resuming import records as hook_records


class RestoreError(GpuqError):
    """The job has checkpoints, and none of them is whole."""


def fetch_checkpoint(workspace: Workspace) -> Restored:
    """Downloads the newest undamaged checkpoint. An unreachable store is waited for."""
    last_damage = None
    for snapshot in workspace.launch.checkpoints:
        try:
            return _fetch(workspace, snapshot)
        except DamagedError as damage:
            workspace.damaged.append(snapshot.id)
            last_damage = damage
    raise RestoreError(
        f"none of its checkpoints is whole ({last_damage}); mend the store and retry, or "
        f"run `gpuqctl retry --fresh {workspace.fence.job_id}`"
    )


def _fetch(workspace: Workspace, snapshot: Snapshot) -> Restored:
    reader = workspace.reader_of(snapshot)
    _move_times_into_the_past(reader.manifest)
    entries = _wanted(workspace, reader.manifest)
    claim = workspace.uses.enter_context(ExitStack())
    folders: list[Path] = []

    def stage(shared: Restore | None = None) -> None:
        """Both copies are written as the bytes arrive, so the one for the cache takes no time."""

        def run(own: Restore) -> None:
            own.beside = shared
            workspace.download(own)

        uses = None if workspace.is_ahead else claim
        job_id = workspace.fence.job_id
        fetch = workspace.resources.saves.fetch
        folders.append(fetch(job_id, snapshot.digest, reader, entries, run, workspace.check, uses))

    if not snapshot.attempt and _is_worth_sharing(workspace, snapshot):
        inputs.fetch(workspace, snapshot, reader, None if workspace.is_ahead else stage)
    if not folders:
        stage()
    return Restored(Stored(snapshot, reader.manifest), entries, folders[-1], claim)


def _is_worth_sharing(workspace: Workspace, snapshot: Snapshot) -> bool:
    """Whether to keep another job's checkpoint as an input, since more jobs may resume from it."""
    cache = workspace.resources.cache
    free = workspace.resources.node.disk_free()
    return pieces.MIN_BYTES <= snapshot.bytes <= min(cache.limit, (free - cache.margin) // 2)


def restore_named(workspace: Workspace, restored: Restored) -> Restored:
    """Moves output/ and the paths that --save names into the job's folder."""
    snapshot = restored.stored.snapshot
    if snapshot.bytes >= pieces.MIN_BYTES:
        pieces.write_index(workspace.folder, snapshot.digest, restored.wanted)
    return _move_in(workspace, restored, is_named=True)


def restore_the_rest(workspace: Workspace, restored: Restored) -> Restored:
    if not workspace.launch.is_clean:
        restored = _move_in(workspace, restored, is_named=False)
    restored.claim.close()
    return restored


def _move_times_into_the_past(manifest: Manifest) -> None:
    """Shifts future mtimes back, so that a new save is the newest even after a clock ran ahead."""
    ahead = max((entry.mtime_ns for entry in manifest.entries), default=0) - time.time_ns()
    if ahead > 0:
        for entry in manifest.entries:
            entry.mtime_ns = max(entry.mtime_ns - ahead, 0)
        for record in manifest.hook_records:
            record.at_ns = max(record.at_ns - ahead, 0)


def _wanted(workspace: Workspace, manifest: Manifest) -> list[Entry]:
    selection = workspace.selection
    count = max(workspace.spec.nodes, 1)
    entries = []
    excluded = set()
    for entry in union.as_seen_by(layout.in_job_folder(manifest), workspace.fence.rank, count):
        is_folder = entry.kind == ENTRY_KIND_FOLDER
        if os.path.dirname(entry.path) in excluded or selection.excludes(entry.path, is_folder):
            excluded.add(entry.path)
        else:
            entries.append(entry)
    return _named_among(workspace, entries) if workspace.launch.is_clean else entries


def _named_among(workspace: Workspace, entries: Sequence[Entry]) -> list[Entry]:
    paths = with_ancestors(e.path for e in entries if workspace.selection.is_named(e.path))
    return [entry for entry in entries if entry.path in paths]


def _move_in(workspace: Workspace, restored: Restored, *, is_named: bool) -> Restored:
    """Moves entries from the staging folder to the job's, and repeats the job's deletions.

    Each entry comes after its folder, which is a real one by then. So nothing is written through a
    link that the workdir has in that place.
    """
    selection = workspace.selection
    entries = dict(restored.entries)
    progress = dict(restored.progress)
    staging = os.fsencode(restored.folder)
    work = os.fsencode(workspace.work)
    for path in restored.stored.manifest.deleted:
        if selection.is_named(path) == is_named and _lies_in_real_folders(work, path):
            remove_tree(os.path.join(work, path))
    for entry in _named_among(workspace, restored.wanted) if is_named else restored.wanted:
        path = entry.path
        is_folder = entry.kind == ENTRY_KIND_FOLDER
        if path in entries and not is_folder:
            continue
        shipped = look_up(work, path)
        place = os.path.join(work, path)
        if is_folder and shipped and stat.S_ISDIR(shipped.mode):
            continue
        if shipped:
            remove_tree(place)
        if is_folder:
            os.mkdir(place, entry.mode & 0o777 | 0o700)
        else:
            os.rename(os.path.join(staging, path), place)
        entries[path] = entry
        node = FileStat.of(place)
        as_shipped = shipped and (shipped.size, shipped.mtime_ns) == (entry.size, entry.mtime_ns)
        if saves.holds_progress(path, node) and not as_shipped:
            progress[path] = node
    records = restored.stored.manifest.hook_records
    save = choose_save(workspace, progress, records)
    return replace(restored, entries=entries, progress=progress, save=save)


def choose_save(
    workspace: Workspace, progress: Mapping[bytes, FileStat], records: Sequence[HookRecord]
) -> saves.Save | None:
    """The save to resume from, among these restored files."""
    work = os.fsencode(workspace.work)
    look_into = cache(lambda path: contents.look_into(os.path.join(work, path)))
    save = saves.latest(progress, look_into)
    if save is not None and not save.has_optimizer:
        # Of a job's many files, most are nothing that --on-resume could be meant for.
        tests = (workspace.selection.is_named, saves.is_model_file, saves.is_named_like_a_save)
        likely = {p: node for p, node in progress.items() if any(test(p) for test in tests)}
        save = saves.latest(likely, look_into)
    if save is None or save.step is not None:
        return save
    return replace(save, step=hook_records.step_at(records, progress[save.alike[0]].mtime_ns))


def _lies_in_real_folders(root: bytes, path: bytes) -> bool:
    above = (look_up(root, folder) for folder in ancestors(path))
    return all(node is None or stat.S_ISDIR(node.mode) for node in above)
