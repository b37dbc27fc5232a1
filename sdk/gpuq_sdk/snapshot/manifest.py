"""A manifest's stored form, and the checks that make one safe to restore."""

import io
import os
from collections.abc import Iterable
from itertools import accumulate

import zstandard
from blake3 import blake3
from google.protobuf.message import DecodeError

from gpuq_sdk.contract import sources
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import DamagedError, LimitError, StateError
from gpuq_sdk.v1 import manifest_pb2 as pb
from gpuq_sdk.v1.job_pb2 import Snapshot

VERSION = 1
MAX_CHUNK = 8 * MIB
MAX_ENTRIES = 1_000_000
MAX_MANIFEST = 512 * MIB


def key_of(chunk: pb.Chunk) -> str:
    return f"{chunk.upload_id}/{chunk.hash.hex()}"


def check_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise LimitError(
            f"a snapshot can hold at most {MAX_ENTRIES:,} files; pack small files into archives"
        )


def digest(manifest: pb.Manifest) -> bytes:
    """Covers paths, modes and content, but neither times nor where the chunks are."""
    hasher = blake3(b"%d" % manifest.single_file)
    if manifest.HasField("source"):
        hasher.update(manifest.source.SerializeToString(deterministic=True))
    for entry in sorted(manifest.entries, key=lambda entry: entry.path):
        head = b"%s\0%s\0%d %d %d\0" % (
            entry.path,
            entry.target,
            entry.kind,
            entry.mode,
            entry.size,
        )
        hasher.update(head + b"".join(piece.hash for piece in entry.pieces))
    return hasher.digest()


def encode(manifest: pb.Manifest, upload_id: str) -> tuple[bytes, Snapshot]:
    """The object to store, and the pointer to it."""
    plain = manifest.SerializeToString()
    snapshot = Snapshot(
        id=upload_id,
        manifest_hash=blake3(plain).digest(),
        digest=digest(manifest),
        files=sum(entry.kind != pb.ENTRY_KIND_FOLDER for entry in manifest.entries),
        bytes=sum(entry.size for entry in manifest.entries),
        open_files=sum(entry.was_open for entry in manifest.entries),
        jobs_folder=os.path.dirname(manifest.job_folder).decode(errors="replace"),
    )
    if manifest.HasField("source"):
        snapshot.source = sources.shown(manifest.source.url)
        snapshot.files = len(manifest.source.files)
        snapshot.bytes = sum(file.size for file in manifest.source.files)
    return zstandard.compress(plain, 1), snapshot


def decode(stored: bytes | None, expected_hash: bytes) -> pb.Manifest:
    if stored is None:
        raise DamagedError("its manifest is missing from the store")
    plain = bytearray()
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(stored))
        while len(plain) <= MAX_MANIFEST and (part := reader.read(MIB)):
            plain += part
        if blake3(plain).digest() != expected_hash:
            raise DamagedError("its manifest does not match its hash")
        manifest = pb.Manifest.FromString(bytes(plain))
    except (zstandard.ZstdError, DecodeError):
        raise DamagedError("its manifest cannot be read") from None
    if manifest.version != VERSION:
        raise StateError(
            f"the snapshot has format {manifest.version}, and this release reads format "
            f"{VERSION}; upgrade gpuqctl"
        )
    return manifest


def is_safe_path(path: bytes) -> bool:
    return b"\0" not in path and {b"", b".", b".."}.isdisjoint(path.split(b"/"))


def ancestors(path: bytes) -> list[bytes]:
    """The folders above a relative path, outermost first."""
    return list(accumulate(path.split(b"/")[:-1], lambda above, name: above + b"/" + name))


def with_ancestors(paths: Iterable[bytes]) -> set[bytes]:
    found: set[bytes] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition(b"/")[0]
    return found


def validate(manifest: pb.Manifest) -> None:
    """Each path is new and lies in a folder listed before it, so none leads through a symlink."""
    check_count(len(manifest.entries))
    sizes = [chunk.size for chunk in manifest.chunks]
    if any(size > MAX_CHUNK for size in sizes):
        raise DamagedError("its manifest names a chunk over the size limit")
    listed = [
        *(e.kind for e in manifest.entries),
        *(pb.ENTRY_KIND_FILE for _ in manifest.source.files[:2]),
    ]
    if manifest.single_file and listed != [pb.ENTRY_KIND_FILE]:
        raise DamagedError("its manifest should hold one file")
    kinds = {b"": pb.ENTRY_KIND_FOLDER}
    for entry in manifest.entries:
        path, kind = entry.path, entry.kind
        placed = kinds.get(path.rpartition(b"/")[0]) == pb.ENTRY_KIND_FOLDER and path not in kinds
        if not (placed and is_safe_path(path) and _is_whole(entry, sizes)):
            raise DamagedError(f"its manifest has a bad entry, {os.fsdecode(path)[:80]!r}")
        kinds[path] = kind


def bad_path_in(source: pb.Source) -> str | None:
    """A listed name that would lead outside the input, or that no disk could hold beside the others."""
    paths = [file.path.encode() for file in source.files]
    folders = with_ancestors(path.rpartition(b"/")[0] for path in paths)
    for path in paths:
        is_too_long = len(path) > 3072 or max(map(len, path.split(b"/"))) > 255
        if is_too_long or path in folders or not is_safe_path(path):
            return path.decode()
    return None


def _is_whole(entry: pb.Entry, chunk_sizes: list[int]) -> bool:
    if entry.kind == pb.ENTRY_KIND_SYMLINK:
        return bool(entry.target) and b"\0" not in entry.target and not entry.pieces
    if entry.kind != pb.ENTRY_KIND_FILE:
        return entry.kind == pb.ENTRY_KIND_FOLDER and not entry.pieces
    size = 0
    for piece in entry.pieces:
        if piece.chunk >= len(chunk_sizes) or piece.offset + piece.size > chunk_sizes[piece.chunk]:
            return False
        size += piece.size
    return size == entry.size
