"""Snapshots to and from tar archives and plain bytes, as streams: nothing touches the disk."""

import gzip
import io
import itertools
import os
import tarfile
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import IO, Any, cast

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError
from gpuq_sdk.snapshot import cuts
from gpuq_sdk.snapshot.manifest import MAX_CHUNK, ancestors, is_safe_path
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.writer import Writer
from gpuq_sdk.v1.manifest_pb2 import (
    ENTRY_KIND_FILE,
    ENTRY_KIND_FOLDER,
    ENTRY_KIND_SYMLINK,
    Entry,
    Piece,
)

KEPT_PACKS = 4
_TYPES = {
    ENTRY_KIND_FILE: tarfile.REGTYPE,
    ENTRY_KIND_FOLDER: tarfile.DIRTYPE,
    ENTRY_KIND_SYMLINK: tarfile.SYMTYPE,
}


def write_tar(
    snapshots: Sequence[tuple[bytes, Reader]],
    stream: IO[bytes],
    compress: bool,
    advance: Callable[[int], None] = lambda count: None,
) -> None:
    """Writes snapshots as one tar archive. Each goes under its folder, or at the top for b""."""
    with ExitStack() as stack:
        if compress:
            stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 1, stream)))
        for folder, reader in snapshots:
            with closing(pieces_of(reader, reader.entries)) as pieces:
                for entry in reader.entries:
                    stream.write(_header(os.path.join(folder, entry.path), entry))
                    for piece in itertools.islice(pieces, len(entry.pieces)):
                        stream.write(piece)
                        advance(len(piece))
                    stream.write(bytes(-entry.size % tarfile.BLOCKSIZE))
        stream.write(bytes(2 * tarfile.BLOCKSIZE))


def write_file(reader: Reader, path: str, stream: IO[bytes]) -> None:
    found = [e for e in reader.entries if e.path == os.fsencode(path) and e.kind == ENTRY_KIND_FILE]
    if not found:
        raise NotFoundError(f"the output has no file {path[:200]!r}")
    with closing(pieces_of(reader, found)) as pieces:
        stream.writelines(pieces)


def read_file(stream: IO[bytes], name: str, writer: Writer) -> None:
    entry = Entry(path=name.encode(), kind=ENTRY_KIND_FILE, mode=0o644, mtime_ns=time.time_ns())
    writer.add_file(entry, stream, itertools.repeat(MAX_CHUNK))


def read_tar(stream: IO[bytes], writer: Writer) -> None:
    kinds: dict[bytes, int] = {b"": ENTRY_KIND_FOLDER}
    try:
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=MIB, tarinfo=_Member) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                _add_member(archive, member, kinds, writer)
    except (
        tarfile.TarError,
        EOFError,
        zlib.error,
        RecursionError,
        OverflowError,
        ValueError,
    ) as error:
        raise InvalidArgumentError(
            f"the upload is not a whole tar archive ({error}); make one with `tar czf data.tgz DIR`"
        ) from None


class _Member(tarfile.TarInfo):
    """A stricter TarInfo, since tarfile takes a bad header for the end, and trusts any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Member":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> "_Member":
        if self.size > MIB and not self.isreg():
            raise tarfile.ReadError("a header is too large")
        return cast(_Member, super()._proc_member(archive))  # type: ignore[misc]


def _add_member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, kinds: dict[bytes, int], writer: Writer
) -> None:
    name = os.fsencode(member.name)
    path = b"/".join(part for part in name.split(b"/") if part not in (b"", b"."))
    if member.isdir() and kinds.get(path) == ENTRY_KIND_FOLDER:
        return
    if member.islnk():
        raise InvalidArgumentError(f"{member.name!r} is a hard link; pack with --hard-dereference")
    if name.startswith(b"/") or not is_safe_path(path) or path in kinds:
        raise InvalidArgumentError(
            f"{member.name!r} leaves the archive's folder or comes twice; pack relative paths"
        )
    for folder in ancestors(path):
        if folder not in kinds:
            kinds[folder] = ENTRY_KIND_FOLDER
            writer.add(
                Entry(path=folder, kind=ENTRY_KIND_FOLDER, mode=0o755, mtime_ns=time.time_ns())
            )
        elif kinds[folder] != ENTRY_KIND_FOLDER:
            raise InvalidArgumentError(
                f"{member.name!r} lies below a file or symlink; leave it out"
            )
    entry = Entry(path=path, mode=member.mode & 0o777, mtime_ns=int(member.mtime * 1e9))
    if member.isreg():
        entry.kind = ENTRY_KIND_FILE
        writer.add_file(
            entry, cast(IO[bytes], archive.extractfile(member)), cuts.fixed(member.size)
        )
    elif member.isdir() or (member.issym() and member.linkname):
        entry.kind = ENTRY_KIND_FOLDER if member.isdir() else ENTRY_KIND_SYMLINK
        entry.target = os.fsencode(member.linkname) if member.issym() else b""
        writer.add(entry)
    kinds[path] = entry.kind


def _header(path: bytes, entry: Entry) -> bytes:
    member = tarfile.TarInfo(os.fsdecode(path))
    member.type, member.mode, member.size = _TYPES[entry.kind], entry.mode & 0o777, entry.size
    member.mtime, member.linkname = entry.mtime_ns // 10**9, os.fsdecode(entry.target)
    return member.tobuf(tarfile.GNU_FORMAT)


def pieces_of(reader: Reader, entries: Sequence[Entry]) -> Generator[memoryview, None, None]:
    """The files' pieces in order. The last few packs are kept, since pieces keep returning to them."""
    pieces = [piece for entry in entries for piece in entry.pieces]
    chunks = reader.manifest.chunks
    fetches: list[bool] = []
    kept: OrderedDict[int, memoryview] = OrderedDict()

    def keep(piece: Piece, plain: memoryview) -> None:
        if piece.size < chunks[piece.chunk].size:
            kept[piece.chunk] = plain
            kept.move_to_end(piece.chunk)
            if len(kept) > KEPT_PACKS:
                kept.popitem(last=False)

    # A dry run of the cache tells which chunks to fetch, so that they can be fetched ahead.
    for piece in pieces:
        fetches.append(piece.chunk not in kept)
        keep(piece, memoryview(b""))
    kept.clear()
    fetched = reader.chunks([piece.chunk for piece in itertools.compress(pieces, fetches)])
    for piece, fetch in zip(pieces, fetches, strict=True):
        plain = next(fetched) if fetch else kept[piece.chunk]
        keep(piece, plain)
        yield plain[piece.offset : piece.offset + piece.size]


class Incoming(io.RawIOBase):
    """Bytes that come in parts, as a file. An empty part ends it."""

    def __init__(self, next_part: Callable[[], bytes]) -> None:
        self._next_part = next_part
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self._next_part())
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
