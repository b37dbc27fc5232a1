"""Builds a snapshot: it hashes pieces, packs the small ones, and sends only what is new."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import IO, Protocol, Self

from blake3 import blake3

from gpuq_sdk.contract.limits import MANIFEST
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot import codec, layout
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import CODEC_RAW, Chunk, Codec, Entry, Manifest, Piece
from gpuq_sdk.v1.snapshot_service_pb2 import Leftover

THREADS = 4
# One more object costs the store as much time as several more megabytes, so smaller pieces are packed.
OWN_CHUNK = 4 * MIB
PACK = 8 * MIB


class ChunkSink(Protocol):
    """Where a writer puts an upload's objects."""

    def put(self, name: str, data: bytes) -> None:
        """Stores one of the upload's objects. Called from several threads."""


@dataclass(frozen=True)
class Stored:
    """A snapshot that is in the store, with its manifest."""

    snapshot: Snapshot
    manifest: Manifest


@dataclass(frozen=True)
class _Sent:
    """Where and how a chunk was stored, and how many bytes that took to send."""

    upload_id: str
    codec: Codec.ValueType
    size: int


def wasteful_files(manifest: Manifest) -> set[bytes]:
    """A job's small files that keep a wasteful pack in the store, and should be packed anew."""
    if not (wasteful := _wasteful_chunks(manifest)):
        return set()
    return {
        layout.home_of(entry)
        for entry in manifest.entries
        if entry.size <= PACK and any(piece.chunk in wasteful for piece in entry.pieces)
    }


def _wasteful_chunks(manifest: Manifest) -> set[int]:
    """The packs of which a snapshot uses less than half."""
    pieces = {piece.hash: piece for entry in manifest.entries for piece in entry.pieces}
    used: Counter[int] = Counter()
    for piece in pieces.values():
        used[piece.chunk] += piece.size
    return {index for index, size in used.items() if 2 * size < manifest.chunks[index].size}


class Writer:
    """Builds one snapshot. It holds only a few chunks in memory, since adding waits for the uploads."""

    def __init__(
        self,
        upload_id: str,
        sink: ChunkSink,
        parents: Sequence[Stored] = (),
        leftovers: Iterable[Leftover] = (),
        link: codec.LinkMeter | None = None,
        advance: Callable[[int], None] = lambda count: None,
        of_job: Manifest | None = None,
        threads: int = THREADS,
    ) -> None:
        """`of_job` marks a job's snapshot: paths are then relative to the job's folder, and the
        manifest starts with the fields of `of_job`.
        """
        self._upload_id, self._sink, self._parents = upload_id, sink, parents
        self._link, self._advance = link or codec.LinkMeter(), advance
        self._leftovers = {leftover.hash: leftover for leftover in leftovers}
        self._manifest, self._is_of_job = Manifest(version=manifests.VERSION), of_job is not None
        self._manifest.MergeFrom(of_job or Manifest())
        self._old_files = {
            (layout.home_of(entry) if self._is_of_job else entry.path, entry.stamp): (
                entry,
                parent.manifest,
            )
            for parent in parents
            for entry in parent.manifest.entries
            if entry.stamp
        }
        self._old_pieces: dict[bytes, tuple[Chunk, int]] | None = None
        self._placed: dict[bytes, tuple[int, int]] = {}
        """Each new piece's chunk and offset, by its hash."""
        self._adopted: dict[str, int] = {}
        self._pack: list[bytes] = []
        self._pack_index = self._pack_size = 0
        self._own: dict[bytes, int] = {}
        self._twins: list[tuple[int, int]] = []
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="upload")
        self._most_sending = threads
        self._sending: dict[Future[_Sent], int] = {}
        self._sent_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def add(self, entry: Entry) -> None:
        """Adds a folder or a symlink."""
        self._append(entry)

    def reuse(self, path: bytes, stamp: int) -> bool:
        """Adds a file without reading it, if a parent has it with this stamp."""
        if (found := self._old_files.get((path, stamp))) is None:
            return False
        entry = self._append(found[0])
        entry.path, entry.home, entry.contested_path = path, b"", b""
        entry.ClearField("rank")
        for piece in entry.pieces:
            piece.chunk = self._adopt(found[1].chunks[piece.chunk])
        self._advance(entry.size)
        return True

    def add_file(self, entry: Entry, file: IO[bytes], lengths: Iterable[int]) -> None:
        """Reads pieces of these lengths, or as many as the file has."""
        entry = self._append(entry)
        for length in lengths:
            if not (data := file.read(length)):
                break
            entry.pieces.append(self._place(data))
            entry.size += len(data)
            self._advance(len(data))

    def finish(self, single_file: bool = False) -> Stored:
        """Stores the manifest after every chunk. If a parent has the same content, returns that."""
        self._send_pack()
        while self._sending:
            self._collect()
        manifest = self._manifest
        manifest.single_file = single_file
        if self._is_of_job:
            layout.arrange(manifest)
        for twin, original in self._twins:
            manifest.chunks[twin].CopyFrom(manifest.chunks[original])
        data, snapshot = manifests.encode(manifest, self._upload_id)
        if not self._own:  # No chunk is new, so it may be the same as a parent.
            for parent in self._parents:
                has_same_files = parent.snapshot.digest == snapshot.digest
                if has_same_files and layout.is_same(parent.manifest, manifest):
                    return Stored(parent.snapshot, manifest)
        self._sink.put(MANIFEST, data)
        snapshot.uploaded_bytes = self._sent_bytes
        return Stored(snapshot, manifest)

    def _append(self, entry: Entry) -> Entry:
        manifests.check_count(len(self._manifest.entries) + 1)
        added = self._manifest.entries.add()
        added.CopyFrom(entry)
        return added

    def _place(self, data: bytes) -> Piece:
        digest = blake3(data).digest()
        if digest not in self._placed:
            if old := self._reusable().get(digest):
                self._placed[digest] = self._adopt(old[0]), old[1]
            elif len(data) >= OWN_CHUNK:
                self._placed[digest] = self._new_chunk(), 0
                self._send(self._placed[digest][0], data, digest, is_pack=False)
            else:
                if self._pack_size + len(data) > PACK:
                    self._send_pack()
                if not self._pack:
                    self._pack_index = self._new_chunk()
                self._placed[digest] = self._pack_index, self._pack_size
                self._pack.append(data)
                self._pack_size += len(data)
        chunk, offset = self._placed[digest]
        return Piece(chunk=chunk, offset=offset, size=len(data), hash=digest)

    def _reusable(self) -> dict[bytes, tuple[Chunk, int]]:
        """The parents' pieces, less those in wasteful packs."""
        if self._old_pieces is None:
            self._old_pieces = {}
            for manifest in (parent.manifest for parent in self._parents):
                wasteful = _wasteful_chunks(manifest)
                for piece in (piece for entry in manifest.entries for piece in entry.pieces):
                    if piece.chunk not in wasteful:
                        self._old_pieces[piece.hash] = manifest.chunks[piece.chunk], piece.offset
        return self._old_pieces

    def _adopt(self, chunk: Chunk) -> int:
        key = manifests.key_of(chunk)
        if key not in self._adopted:
            self._adopted[key] = len(self._manifest.chunks)
            self._manifest.chunks.append(chunk)
        return self._adopted[key]

    def _new_chunk(self) -> int:
        self._manifest.chunks.add()
        return len(self._manifest.chunks) - 1

    def _send_pack(self) -> None:
        if self._pack:
            data, self._pack, self._pack_size = b"".join(self._pack), [], 0
            self._send(self._pack_index, data, blake3(data).digest(), is_pack=True)

    def _send(self, index: int, data: bytes, digest: bytes, is_pack: bool) -> None:
        chunk = self._manifest.chunks[index]
        chunk.hash, chunk.size = digest, len(data)
        # A pack can equal another chunk, and a second PUT might store it with another codec.
        if self._own.setdefault(digest, index) != index:
            self._twins.append((index, self._own[digest]))
            return
        while len(self._sending) > self._most_sending:
            self._collect()
        self._sending[self._threads.submit(self._store, data, digest, is_pack)] = index

    def _collect(self) -> None:
        for future in wait(self._sending, return_when=FIRST_COMPLETED).done:
            sent, chunk = future.result(), self._manifest.chunks[self._sending.pop(future)]
            chunk.upload_id, chunk.codec = sent.upload_id, sent.codec
            self._sent_bytes += sent.size

    def _store(self, plain: bytes, digest: bytes, is_pack: bool) -> _Sent:
        leftover = self._leftovers.get(digest)
        if leftover and (known := codec.codec_of(plain, leftover.stored_size)):
            return _Sent(leftover.upload_id, known, 0)
        chosen = codec.choose(plain, self._link.slow, is_pack)
        data = codec.encode(plain, chosen)
        if len(data) >= len(plain):
            chosen, data = CODEC_RAW, plain
        with self._link.sending(len(data)):
            self._sink.put(digest.hex(), data)
        return _Sent(self._upload_id, chosen, len(data))


class Lister(Writer):
    """Makes the manifest of a snapshot whose chunks are neither compressed nor stored."""

    def __init__(self, upload_id: str, of_job: Manifest) -> None:
        super().__init__(upload_id, self, of_job=of_job)

    def put(self, name: str, data: bytes) -> None:
        """Only the manifest comes here, and finish() returns that."""

    def _store(self, plain: bytes, digest: bytes, is_pack: bool) -> _Sent:
        return _Sent(self._upload_id, CODEC_RAW, 0)
