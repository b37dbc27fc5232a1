"""Where to cut a file into pieces.

A file is cut at its tensors, so a frozen layer keeps its hash when the header before it grows.
Headers are only measured, never unpickled. A file with a malformed header gets fixed cuts.
"""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

from gpuq_sdk.contract.units import KIB, MIB
from gpuq_sdk.snapshot.manifest import MAX_CHUNK

SMALL_FILE = MIB
MIN_TENSOR = 16 * KIB
MAX_HEADER = 16 * MIB
ZIP_MAGIC = b"PK\3\4"
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError),
    *(NotImplementedError, OSError, struct.error, zlib.error, zipfile.BadZipFile),
)


def fixed(size: int) -> Iterator[int]:
    """Yields the lengths of fixed-size pieces that add up to `size`."""
    for start in range(0, size, MAX_CHUNK):
        yield min(MAX_CHUNK, size - start)


def pieces(file: IO[bytes], size: int) -> Iterator[int]:
    """Yields the lengths of a file's pieces, cut at its tensors, without moving its position."""
    try:
        spans = _tensors(_Window(file, size)) if size > SMALL_FILE else []
    except _MALFORMED:
        spans = []
    edges = {edge for start, end in spans if end - start >= MIN_TENSOR for edge in (start, end)}
    for start, end in pairwise(sorted({0, size, *edges})):
        yield from fixed(end - start)


def is_cut_short(file: IO[bytes], size: int) -> bool:
    """Whether the file starts like a zip or a safetensors file, but lacks the end that it promises."""
    window = _Window(file, size)
    head = window.read(9)
    try:
        if head.startswith(ZIP_MAGIC):
            return not zipfile.is_zipfile(window)
        return _looks_like_safetensors(head) and max(_safetensors(window))[1] > size
    except _MALFORMED:
        return int.from_bytes(head[:8], "little") + 8 > size


def _looks_like_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER


def _tensors(window: "_Window") -> list[tuple[int, int]]:
    head, spans = window.read(9), []
    if head.startswith(ZIP_MAGIC):
        spans = _zip_members(window)
    elif _looks_like_safetensors(head):
        spans = _safetensors(window)
    edges = [0, *(edge for span in sorted(spans) for edge in span), window.size]
    return spans if all(type(a) is int and a <= b for a, b in pairwise(edges)) else []


def _safetensors(window: "_Window") -> list[tuple[int, int]]:
    window.seek(0)
    length = int.from_bytes(window.read(8), "little")
    header = json.loads(window.read(length))
    offsets = (tensor["data_offsets"] for name, tensor in header.items() if name != "__metadata__")
    return [(8 + length + start, 8 + length + end) for start, end in offsets]


def _zip_members(window: "_Window") -> list[tuple[int, int]]:
    spans = []
    with zipfile.ZipFile(window) as archive:
        for member in archive.infolist():
            if member.compress_size >= MIN_TENSOR:
                window.seek(member.header_offset + 26)
                start = member.header_offset + 30 + sum(struct.unpack("<HH", window.read(4)))
                spans.append((start, start + member.compress_size))
    return spans


class _Window(io.RawIOBase):
    """A file with a position of its own, that refuses a read too large for any real header."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self.size, self._position = file, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, count: Any = -1) -> bytes:
        count = max(self.size - self._position, 0) if count is None or count < 0 else count
        if count > MAX_HEADER:
            raise ValueError("the header is too large")
        owners_position = self._file.tell()
        try:
            self._file.seek(self._position)
            data = self._file.read(count)
        finally:
            self._file.seek(owners_position)
        self._position += len(data)
        return data
