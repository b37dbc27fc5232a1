"""Writes a snapshot's entries into a folder, and downloads only the pieces that are not at hand."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from gpuq_sdk.errors import StateError
from gpuq_sdk.files import BINARY, NO_FOLLOW, reserve
from gpuq_sdk.snapshot.local import LocalPieces, read_verified, with_offsets
from gpuq_sdk.snapshot.manifest import MAX_CHUNK
from gpuq_sdk.snapshot.reader import Fetch, Reader
from gpuq_sdk.v1.manifest_pb2 import (
    ENTRY_KIND_FILE,
    ENTRY_KIND_FOLDER,
    ENTRY_KIND_SYMLINK,
    Entry,
    Piece,
)

_WRITE = os.O_WRONLY | os.O_CREAT | NO_FOLLOW | BINARY
# The threads may get this far past a chunk that is slow to arrive.
CHUNKS_AHEAD = 256


class _Use(NamedTuple):
    """One piece, and the place in a file that it fills."""

    path: bytes
    entry: Entry
    offset: int
    piece: Piece
    may_be_there: bool
    in_place: set[tuple[bytes, int]]
    """That of its restore."""


@dataclass
class Restore:
    """One restore. The reader has checked the paths, and symlinks are made last, so nothing lands
    outside the folder.
    """

    reader: Reader
    folder: Path
    entries: Sequence[Entry]
    advance: Callable[[int], None] = lambda count: None
    """Is told of every byte that is in place, whether or not it was downloaded."""
    local: LocalPieces = field(default_factory=LocalPieces)
    turn: Callable[[], AbstractContextManager[object]] = nullcontext
    """Each chunk is handled inside this context, which may wait, or raise to end the restore."""
    in_place: set[tuple[bytes, int]] = field(default_factory=set)
    """The pieces that are known to be in their files, each as its entry's path and its offset."""
    downloaded: int = 0
    beside: "Restore | None" = None
    """Another restore of the same snapshot, which is filled from this one's downloads."""

    def run(self) -> None:
        """The folder may hold some of the entries already, with any content, but nothing else."""
        restores = [self, self.beside] if self.beside else [self]
        uses: dict[int, list[_Use]] = {}
        opened = [each._begin(uses) for each in restores]
        for index, was_fetched in self.reader.work_through(
            list(uses), lambda index, fetch: (index, self._fill(uses[index], fetch)), CHUNKS_AHEAD
        ):
            self.downloaded += self.reader.manifest.chunks[index].size if was_fetched else 0
            for each in restores:
                each.advance(sum(u.piece.size for u in uses[index] if u.in_place is each.in_place))
        for each, files in zip(restores, opened, strict=True):
            each._finish(files)

    def _begin(self, uses: dict[int, list[_Use]]) -> list[Entry]:
        """Adds the missing pieces to `uses`, by chunk. Returns the files that it has had to create."""
        if os.name == "nt":
            _check_windows_names(self.entries)
        root, is_empty = os.fsencode(self.folder) + b"/", not os.listdir(self.folder)
        opened = []
        for entry in self.entries:
            path = root + entry.path
            if entry.kind == ENTRY_KIND_FOLDER:
                os.makedirs(path, 0o700, exist_ok=True)
            elif entry.kind == ENTRY_KIND_FILE:
                exists = not is_empty and os.path.lexists(path)
                if exists or len(entry.pieces) != 1:
                    opened.append(entry)
                    _create(path, entry, exists)
                for use in self._missing(path, entry, exists):
                    uses.setdefault(use.piece.chunk, []).append(use)
        return opened

    def _finish(self, opened: list[Entry]) -> None:
        root = os.fsencode(self.folder) + b"/"
        for entry in opened:
            _set_attributes(root + entry.path, entry)
        for entry in self.entries:
            if entry.kind == ENTRY_KIND_SYMLINK and not os.path.islink(root + entry.path):
                os.symlink(entry.target, root + entry.path)
        for entry in reversed(self.entries):
            if entry.kind == ENTRY_KIND_FOLDER:
                _set_attributes(root + entry.path, entry)

    def _missing(self, path: bytes, entry: Entry, exists: bool) -> list[_Use]:
        missing = []
        for offset, piece in with_offsets(entry):
            if (entry.path, offset) in self.in_place or (_is_hole(entry, piece) and not exists):
                self.in_place.add((entry.path, offset))
                self.advance(piece.size)
            else:
                missing.append(_Use(path, entry, offset, piece, exists, self.in_place))
        return missing

    def _fill(self, uses: list[_Use], fetch: Fetch) -> bool:
        """Puts one chunk's pieces in their places, and returns whether it had to be downloaded."""
        plain = None
        with self.turn():
            for use in uses:
                piece = use.piece
                if plain is not None or not self._fill_locally(use):
                    plain = fetch() if plain is None else plain
                    _write(use, plain[piece.offset : piece.offset + piece.size])
                use.in_place.add((use.entry.path, use.offset))
        return plain is not None

    def _fill_locally(self, use: _Use) -> bool:
        if use.may_be_there and read_verified(use.path, use.offset, use.piece) is not None:
            return True
        if (data := self.local.read(use.piece)) is not None:
            _write(use, data)
        return data is not None


def _check_windows_names(entries: Sequence[Entry]) -> None:
    """Refuses a name with a backslash or a colon, which on Windows could lead outside the folder."""
    for entry in entries:
        if b"\\" in entry.path or b":" in entry.path:
            raise StateError(
                f"Windows allows no file named {os.fsdecode(entry.path)}; fetch into a .tar file"
            )


def has_content(path: bytes, entry: Entry) -> bool:
    with open(path, "rb") as file:
        return os.fstat(file.fileno()).st_size == entry.size and all(
            blake3(file.read(piece.size)).digest() == piece.hash for piece in entry.pieces
        )


def size_on_disk(entries: Sequence[Entry]) -> int:
    return sum(p.size for entry in entries for p in entry.pieces if not _is_hole(entry, p))


def _is_hole(entry: Entry, piece: Piece) -> bool:
    """A piece of the largest size that is all zeros is left unwritten, so a sparse file stays one."""
    return piece.size == MAX_CHUNK and len(entry.pieces) > 1 and piece.hash == _hash_of_zeros()


@cache
def _hash_of_zeros() -> bytes:
    return blake3(bytes(MAX_CHUNK)).digest()


def _create(path: bytes, entry: Entry, exists: bool) -> None:
    """Gives a file its final size. What it holds below that size stays."""
    if exists:
        os.chmod(path, 0o600)
    with open(os.open(path, _WRITE, 0o600), "wb", buffering=0) as file:
        if exists or size_on_disk([entry]) < entry.size:
            file.truncate(entry.size)
        else:
            reserve(file.fileno(), entry.size)


def _write(use: _Use, data: bytes | memoryview) -> None:
    with open(os.open(use.path, _WRITE, 0o600), "wb") as file:
        file.seek(use.offset)
        file.write(data)
    if len(use.entry.pieces) == 1:
        _set_attributes(use.path, use.entry)


def _set_attributes(file: bytes, entry: Entry) -> None:
    mode = entry.mode & 0o777
    if entry.kind == ENTRY_KIND_FOLDER:
        mode |= 0o700  # Otherwise it could not be moved or cleaned up.
    os.chmod(file, mode)
    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
