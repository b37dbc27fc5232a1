"""Merges the parts that the nodes of one job have stored into one snapshot. No chunk is copied."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuq_sdk.snapshot import layout
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, Manifest


@dataclass(frozen=True)
class Clash:
    """Two ranks have written different things at one path. The first is kept."""

    path: bytes
    kept_rank: int
    other_rank: int


def merge(parts: Sequence[Manifest]) -> tuple[Manifest, list[Clash]]:
    """`parts` are by rank. Each path is taken from the lowest rank that wrote it.

    A path that no rank wrote is kept, unless some rank has deleted it. So a restored copy on one
    node neither hides a newer file on another, nor brings back a save that was rotated out.
    """
    trees = [{entry.path: entry for entry in layout.in_job_folder(part)} for part in parts]
    untouched, clashes = [set(part.untouched) for part in parts], []
    source: dict[bytes, int] = {}
    for rank, tree in enumerate(trees):
        for path in tree.keys() - untouched[rank]:
            first = source.setdefault(path, rank)
            if _content(trees[first][path]) != _content(tree[path]):
                clashes.append(Clash(path, first, rank))
    removed = {path for part in parts for path in part.removed}
    for rank, tree in enumerate(trees):
        for path in tree.keys() - removed:
            source.setdefault(path, rank)
    for path, rank in list(source.items()):
        for folder in manifests.ancestors(path):
            source.setdefault(folder, rank)

    union = Manifest(version=manifests.VERSION, found=any(part.found for part in parts))
    union.job_folder = next(filter(None, (part.job_folder for part in parts)), b"")
    union.deleted.extend(sorted({path for part in parts for path in part.deleted} - source.keys()))
    folders, chunks = {b""}, dict[str, int]()
    for path in sorted(source, key=lambda path: path.split(b"/")):
        if (
            path.rpartition(b"/")[0] not in folders
        ):  # A lower rank has a file in its folder's place.
            continue
        entry = union.entries.add()
        entry.CopyFrom(trees[source[path]][path])
        entry.home, entry.stamp = b"", 0
        if entry.kind == ENTRY_KIND_FOLDER:
            folders.add(path)
        for piece in entry.pieces:
            chunk = parts[source[path]].chunks[piece.chunk]
            piece.chunk = chunks.setdefault(manifests.key_of(chunk), len(chunks))
            if piece.chunk == len(union.chunks):
                union.chunks.append(chunk)
    layout.arrange(union)
    manifests.validate(union)
    return union, sorted(clashes, key=lambda clash: clash.path)


def _content(entry: Entry) -> object:
    return entry.kind, entry.target, [piece.hash for piece in entry.pieces]
