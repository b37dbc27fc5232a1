"""Finds a snapshot's pieces among the files on this node, and takes over whole files where it can.

There is no store of single pieces. Each cache entry, and each attempt's folder, has an index of the
pieces that its files had. An index may be wrong or half written without harm, since every piece is
verified when it is used.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from gpuq_sdk.contract.units import KIB, MIB
from gpuq_sdk.files import clone
from gpuq_sdk.snapshot.local import LocalPieces, Source, with_offsets
from gpuq_sdk.snapshot.manifest import is_safe_path
from gpuq_sdk.snapshot.restore import Restore
from gpuq_sdk.snapshot.tree import FileStat, open_file
from gpuq_sdk.v1.manifest_pb2 import Entry
from gpuq_sdk.v1.records_pb2 import PieceIndex

INDEX = "pieces"
MIN_BYTES = MIB
"""A smaller snapshot is downloaded sooner than it is looked for, so it is neither indexed nor sought."""
Unchecked = Mapping[int, tuple[int, ...]]
"""By a file's stamp, the offsets of its pieces that may not be as its index says. The rest are."""


class Indexed(NamedTuple):
    """A folder that may have an index, and the folder that the index's paths are relative to."""

    folder: Path
    root: Path

    @classmethod
    def in_cache(cls, entry: Path) -> "Indexed":
        return cls(entry, entry / "data")


def write_index(folder: Path, digest: bytes, files: Iterable[Entry]) -> bool:
    """Returns whether it was written. If not, the pieces may have to be downloaded again."""
    index = PieceIndex(digest=digest)
    for file in files:
        if file.pieces:
            pieces = [{"size": piece.size, "hash": piece.hash} for piece in file.pieces]
            index.files.add(path=file.path, size=file.size, pieces=pieces)
    with suppress(OSError):
        (folder / f"{INDEX}.new").write_bytes(index.SerializeToString())
        (folder / f"{INDEX}.new").rename(folder / INDEX)
        return True
    return False


def read_index(folder: Path) -> PieceIndex:
    """Returns an empty index if there is none, or it is damaged."""
    with suppress(OSError, DecodeError):
        index = PieceIndex.FromString((folder / INDEX).read_bytes())
        if all(is_safe_path(file.path) for file in index.files):
            return index
    return PieceIndex()


def search(wanted: Sequence[Entry], places: Iterable[Indexed]) -> LocalPieces:
    """Looks through the indexes in order, and marks the cache entries that help as recently used."""
    size = sum(entry.size for entry in wanted)
    if size < MIN_BYTES:
        return LocalPieces()
    # The search reads only so many bytes of indexes, so its cost follows the size of what is wanted,
    # and not that of the cache.
    budget = 4 * sum(entry.ByteSize() for entry in wanted) + min(size // 100, 4 * MIB) + 256 * KIB
    local = LocalPieces.wanted_by(wanted)
    for folder, root in places:
        with suppress(OSError):
            if (cost := (folder / INDEX).stat().st_size) <= budget:
                budget -= cost
                if local.add(os.fsencode(root), read_index(folder).files):
                    os.utime(folder / "seal")
    return local


def take_over(restore: Restore, owned: Sequence[Path], unchecked: Unchecked) -> int:
    """Starts each file of a restore from a local file that has most of its pieces in place.

    A file in one of the `owned` cache entries is moved, and any other is cloned if the file system
    has reflinks. The restore then checks each piece and writes only those that differ. It skips that
    check for the pieces that `unchecked` vouches for. Returns the bytes that were moved.
    """
    roots, taken, moved = tuple(os.fsencode(entry) + b"/" for entry in owned), set(), 0
    for entry, source, offsets in _best_matches(restore):
        target = os.path.join(os.fsencode(restore.folder), entry.path)
        with suppress(OSError):
            before = FileStat.of(source.path)
            if source in taken or not before.is_file or os.path.lexists(target):
                continue
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
            if source.path.startswith(roots):
                os.rename(source.path, target)
                source.path, moved = target, moved + min(before.size, entry.size)
                taken.add(source)
                if (doubtful := unchecked.get(before.stamp)) is not None:
                    restore.in_place.update((entry.path, at) for at in {*offsets} - {*doubtful})
            elif entry.size >= MIN_BYTES:
                _clone(source.path, target)
    return moved


def _best_matches(restore: Restore) -> list[tuple[Entry, Source, list[int]]]:
    """Pairs wanted files with local files that are at least half alike, the most alike first."""
    matches = []
    for entry in restore.entries:
        shared: dict[Source, dict[int, int]] = defaultdict(dict)
        for offset, piece in with_offsets(entry):
            for place in restore.local.places.get(piece.hash, ()):
                if place.offset == offset:
                    shared[place.source][offset] = piece.size
        for source, sizes in shared.items():
            likeness = sum(sizes.values()) / max(entry.size, source.size, 1)
            if likeness >= 0.5:
                matches.append((likeness, (entry, source, [*sizes])))
    return [match for _, match in sorted(matches, key=lambda each: -each[0])]


def _clone(source: bytes, target: bytes) -> None:
    with open_file(source) as old, open(target, "xb") as new:
        if not clone(old.fileno(), new.fileno()):
            os.unlink(target)
