"""Brings a workdir or an input into the node's cache, from local pieces where it can."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.restore import Restore
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import INPUT, SAVED
from gpuq_worker.node.pieces import Indexed
from gpuq_worker.node.save_cache import RunRestore
from gpuq_worker.prepare import sources
from gpuq_worker.prepare.workspace import Workspace


def fetch(
    workspace: Workspace,
    snapshot: Snapshot,
    reader: Reader | None = None,
    run_cold: RunRestore | None = None,
) -> Path:
    """The snapshot's file or folder, which stays in the cache for as long as the attempt lasts.

    If the node has no piece of it, `run_cold` is left to run the download.
    """
    # A URL's digest comes from its listing, so to know it is no proof that one may read the files.
    key = f"{INPUT}{'url-' if snapshot.source else ''}{snapshot.digest.hex()}"
    if not (folder := workspace.resources.cache.find(key, workspace.uses)):
        reader = reader or workspace.reader_of(snapshot)
        downloads = workspace.resources.downloads
        with nullcontext() if workspace.is_ahead else downloads.needing(snapshot.digest):
            if snapshot.source:
                folder = _from_source(workspace, snapshot, key, reader)
            else:
                folder = _from_store(workspace, snapshot, key, reader, run_cold)
    single = folder.with_name("file")
    return folder / os.fsdecode(single.read_bytes()) if single.exists() else folder


def _from_source(workspace: Workspace, snapshot: Snapshot, key: str, reader: Reader) -> Path:
    source = reader.manifest.source

    def download(folder: Path, alive: Callable[[], None]) -> None:
        sources.download(workspace, snapshot, source, folder, alive)
        if reader.manifest.single_file:
            folder.with_name("file").write_bytes(source.files[0].path.encode())

    cache = workspace.resources.cache
    return cache.get(key, snapshot.bytes, download, workspace.check, workspace.uses)


def _from_store(
    workspace: Workspace, snapshot: Snapshot, key: str, reader: Reader, run_cold: RunRestore | None
) -> Path:
    cache, saves = workspace.resources.cache, workspace.resources.saves
    # A job on this node may have made the snapshot. Its files are then moved, and not copied.
    as_saved = f"{SAVED}*-{snapshot.digest.hex()}"
    originals = cache.entries(as_saved)
    # The search comes first, so that making room evicts the entries that it has found last.
    others = (entry for entry in cache.entries() if entry not in originals)
    local = pieces.search(reader.entries, map(Indexed.in_cache, chain(originals, others)))

    def download(folder: Path, alive: Callable[[], None]) -> None:
        restore = Restore(reader, folder, reader.entries, lambda count: alive(), local)
        saves.take_over(restore, originals)
        if run_cold and not any(local.places.values()):
            run_cold(restore)
        else:
            workspace.download(restore, snapshot.digest)
        if snapshot.bytes >= pieces.MIN_BYTES:
            pieces.write_index(folder.parent, snapshot.digest, reader.entries)
        if reader.manifest.single_file:
            folder.with_name("file").write_bytes(reader.entries[0].path)
        for entry in originals:
            cache.discard(entry)

    growth = max(snapshot.bytes - cache.size_of(as_saved), 0)
    return cache.get(key, growth, download, workspace.check, workspace.uses)
