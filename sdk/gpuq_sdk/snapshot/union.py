"""Merges the parts that the nodes of one job have stored into one snapshot. No chunk is copied.

If ranks have written different things at one path, the lowest rank's version gets that path. Each
other version goes into a folder from-rank-N, and a restore gives every rank its own back.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from gpuq_sdk.snapshot import layout
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, Manifest

_TOP = b"."
Trees = list[dict[bytes, Entry]]
"""Each rank's entries, by their paths in the job's folder."""


@dataclass(frozen=True)
class Clash:
    """Two ranks have written different things at one path. The other rank's is at `moved_to`."""

    path: bytes
    first_rank: int
    other_rank: int
    moved_to: bytes


def merge(parts: Sequence[Manifest]) -> tuple[Manifest, list[Clash]]:
    """`parts` are by rank.

    A path that no rank wrote is kept, unless some rank has deleted it. So a restored copy on one
    node neither hides a newer file on another, nor brings back a save that was rotated out.
    """
    trees = [{entry.path: entry for entry in layout.in_job_folder(part)} for part in parts]
    chosen: dict[bytes, tuple[int, Entry]] = {}
    clashes = []
    for rank, tree in enumerate(trees):
        written = tree.keys() - set(parts[rank].untouched)
        needed = manifests.with_ancestors(written)
        moved: set[bytes] = set()
        for path in filter(needed.__contains__, tree):
            if os.path.dirname(path) not in moved:
                first, entry = chosen.setdefault(path, (rank, tree[path]))
                if _content(entry) == _content(tree[path]):
                    continue
                entry.rank = first
                clashes.append(Clash(path, first, rank, _place_aside(trees, rank, path)))
            moved.add(path)
            _put_aside(chosen, trees, rank, path)
    removed = {path for part in parts for path in part.removed}
    for rank, tree in enumerate(trees):
        for path in tree.keys() - removed:
            for each in (*manifests.ancestors(path), path):
                chosen.setdefault(each, (rank, tree[each]))
    return _union_of(parts, chosen), sorted(clashes, key=lambda clash: clash.path)


def as_seen_by(entries: list[Entry], rank: int, count: int) -> list[Entry]:
    """The entries to restore to one of `count` nodes. Those that are its own keep their `rank`."""
    seen = {e.path: e for e in entries if not e.contested_path or e.rank >= count}
    for entry in entries:
        path = entry.contested_path
        if entry.rank == rank and manifests.is_safe_path(path):
            entry.path = path
            seen[path] = entry
    folders, placed = {b""}, []
    for path in sorted(seen, key=lambda path: path.split(b"/")):
        if os.path.dirname(path) in folders:
            placed.append(seen[path])
            if seen[path].kind == ENTRY_KIND_FOLDER:
                folders.add(path)
            if seen[path].rank != rank:
                seen[path].ClearField("rank")
    return placed


def _place_aside(trees: Trees, rank: int, path: bytes) -> bytes:
    top = layout.OUTPUT + b"/" if layout.is_in_output(path) else b""
    folder = top + b"from-rank-%d" % rank
    while any(folder in tree for tree in trees):
        folder += b"_"
    return os.path.join(folder, path[len(top) :]).rstrip(b"/")


def _put_aside(
    chosen: dict[bytes, tuple[int, Entry]], trees: Trees, rank: int, path: bytes
) -> None:
    """Adds a rank's version of a path at its place aside, with the folders above it."""
    above = manifests.ancestors(path)
    if not layout.is_in_output(path):
        top = _place_aside(trees, rank, b"")
        folder = Entry(kind=ENTRY_KIND_FOLDER, mode=0o755, rank=rank, contested_path=_TOP)
        chosen[top] = rank, folder
    for each in (*above, path):
        entry = Entry()
        entry.CopyFrom(trees[rank][each])
        entry.rank, entry.contested_path = rank, each
        chosen[_place_aside(trees, rank, each)] = rank, entry


def _union_of(parts: Sequence[Manifest], chosen: dict[bytes, tuple[int, Entry]]) -> Manifest:
    union = Manifest(version=manifests.VERSION)
    paths = dict.fromkeys(
        p for part in parts for p in (part.job_folder, *part.earlier_folders) if p
    )
    union.job_folder, *union.earlier_folders[:] = paths or [b""]
    records = {record.id: record for part in parts for record in part.hook_records}
    union.hook_records.extend(sorted(records.values(), key=lambda record: record.at_ns))
    union.deleted.extend(sorted({path for part in parts for path in part.deleted} - chosen.keys()))
    folders, chunks = {b""}, dict[str, int]()
    for path in sorted(chosen, key=lambda path: path.split(b"/")):
        if os.path.dirname(path) not in folders:  # A rank has put a file in its folder's place.
            continue
        rank, source = chosen[path]
        entry = union.entries.add()
        entry.CopyFrom(source)
        entry.path, entry.home, entry.stamp = path, b"", 0
        if entry.kind == ENTRY_KIND_FOLDER:
            folders.add(path)
        for piece in entry.pieces:
            chunk = parts[rank].chunks[piece.chunk]
            piece.chunk = chunks.setdefault(manifests.key_of(chunk), len(chunks))
            if piece.chunk == len(union.chunks):
                union.chunks.append(chunk)
    layout.arrange(union)
    manifests.validate(union)
    return union


def _content(entry: Entry) -> object:
    return entry.kind, entry.target, [piece.hash for piece in entry.pieces]
