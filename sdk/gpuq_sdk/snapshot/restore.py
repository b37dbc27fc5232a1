"""Writes a snapshot's entries into a folder."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from blake3 import blake3

from gpuq_sdk.errors import StateError
from gpuq_sdk.files import BINARY, NO_FOLLOW, reserve
from gpuq_sdk.snapshot.manifest import MAX_CHUNK
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.v1.manifest_pb2 import (
    ENTRY_KIND_FILE,
    ENTRY_KIND_FOLDER,
    ENTRY_KIND_SYMLINK,
    Entry,
    Piece,
)

_WRITE = os.O_WRONLY | os.O_CREAT | NO_FOLLOW | BINARY
_Use = tuple[bytes, Entry, int, Piece]
"""A file's path and entry, and a piece with its place in that file."""


def restore(
    reader: Reader,
    folder: Path,
    entries: Sequence[Entry] | None = None,
    advance: Callable[[int], None] = lambda count: None,
    resume: bool = False,
) -> None:
    """The folder must be empty, or with `resume` hold an unfinished restore of the same snapshot.

    The reader has checked the paths, and symlinks are made last, so nothing lands outside it.
    """
    root = os.fsencode(folder) + b"/"
    chosen = [
        (root + entry.path, entry) for entry in (reader.entries if entries is None else entries)
    ]
    if os.name == "nt":
        _check_windows_names([entry for _, entry in chosen])
    uses: dict[int, list[_Use]] = {}
    unfinished = []
    for path, entry in chosen:
        if entry.kind == ENTRY_KIND_FOLDER:
            os.makedirs(path, 0o700, exist_ok=True)
        elif entry.kind == ENTRY_KIND_FILE:
            if len(entry.pieces) != 1 or resume:
                unfinished.append((path, entry))
                _create(path, entry, resume)
            offset = 0
            for piece in entry.pieces:
                if _is_hole(entry, piece) or (resume and _has_piece(path, offset, piece)):
                    advance(piece.size)
                else:
                    uses.setdefault(piece.chunk, []).append((path, entry, offset, piece))
                offset += piece.size

    for count in reader.chunks(list(uses), lambda index, plain: _write(uses[index], plain)):
        advance(count)

    for path, entry in unfinished:
        _set_attributes(path, entry)
    for path, entry in chosen:
        if entry.kind == ENTRY_KIND_SYMLINK and not (resume and os.path.islink(path)):
            os.symlink(entry.target, path)
    for path, entry in reversed(chosen):
        if entry.kind == ENTRY_KIND_FOLDER:
            _set_attributes(path, entry)


def _check_windows_names(entries: list[Entry]) -> None:
    """Refuses a name with a backslash or a colon, which on Windows could lead outside the
    folder.
    """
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


def _has_piece(path: bytes, offset: int, piece: Piece) -> bool:
    with open(path, "rb") as file:
        file.seek(offset)
        return blake3(file.read(piece.size)).digest() == piece.hash


def size_on_disk(entries: Sequence[Entry]) -> int:
    return sum(p.size for entry in entries for p in entry.pieces if not _is_hole(entry, p))


def _is_hole(entry: Entry, piece: Piece) -> bool:
    """A piece of the largest size that is all zeros is left unwritten, so a sparse file stays one."""
    return piece.size == MAX_CHUNK and len(entry.pieces) > 1 and piece.hash == _hash_of_zeros()


@cache
def _hash_of_zeros() -> bytes:
    return blake3(bytes(MAX_CHUNK)).digest()


def _create(path: bytes, entry: Entry, resume: bool) -> None:
    if resume and os.path.isfile(path):
        os.chmod(path, 0o600)
    with open(os.open(path, _WRITE, 0o600), "wb", buffering=0) as file:
        if size_on_disk([entry]) < entry.size:
            file.truncate(entry.size)
        else:
            reserve(file.fileno(), entry.size)


def _write(uses: list[_Use], plain: memoryview) -> int:
    for path, entry, offset, piece in uses:
        with open(os.open(path, _WRITE, 0o600), "wb") as file:
            file.seek(offset)
            file.write(plain[piece.offset : piece.offset + piece.size])
        if len(entry.pieces) == 1:
            _set_attributes(path, entry)
    return sum(piece.size for _, _, _, piece in uses)


def _set_attributes(file: bytes, entry: Entry) -> None:
    mode = entry.mode & 0o777
    if entry.kind == ENTRY_KIND_FOLDER:
        mode |= 0o700  # Otherwise it could not be moved or cleaned up.
    os.chmod(file, mode)
    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
