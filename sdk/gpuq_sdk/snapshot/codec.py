"""How a chunk is stored: as it is, compressed, or split into byte planes and then compressed.

A float's exponent bytes compress well and its mantissa bytes do not, so planes set them apart.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import zstandard
from blake3 import blake3

from gpuq_sdk.contract.units import KIB, MIB
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.v1.manifest_pb2 import (
    CODEC_PLANES_2,
    CODEC_PLANES_4,
    CODEC_RAW,
    CODEC_ZSTD,
    Chunk,
    Codec,
)

PLANES = {CODEC_ZSTD: 1, CODEC_PLANES_2: 2, CODEC_PLANES_4: 4}
SAMPLE = 64 * KIB
# Above this, in bytes a second, compressing floats costs more time than sending them saves.
SLOW_LINK = 60e6
# Handshakes, and the bytes of PUTs that are still open, make any link look slow at first.
WARM_UP_SECONDS = 0.25


class LinkMeter:
    """Measures the speed towards the store: bytes sent over the time that any PUT was open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = 0
        self._since = self._seconds = self._bytes = 0.0

    @property
    def slow(self) -> bool:
        """Whether the link is slow. An unmeasured link counts as slow, which is the cheaper mistake."""
        return self._bytes < MIB or self._bytes < SLOW_LINK * (self._seconds - WARM_UP_SECONDS)

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        self._note(+1, 0)
        try:
            yield
        finally:
            self._note(-1, size)

    def _note(self, opened: int, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._open:
                self._seconds += now - self._since
            self._since, self._open, self._bytes = now, self._open + opened, self._bytes + size
            if self._seconds > 10:
                self._seconds, self._bytes = self._seconds / 2, self._bytes / 2


def choose(plain: bytes, slow: bool, is_pack: bool) -> Codec.ValueType:
    """Picks a codec by trying those that could pay off on a sample of the chunk.

    `slow` says that the link to the store is slow, and `is_pack` that the chunk holds small pieces.
    """
    if not (slow or is_pack):
        return CODEC_RAW
    middle = max(len(plain) - SAMPLE, 0) // 8 * 4
    sample = plain[middle : middle + SAMPLE]
    size, best = min((len(encode(sample, c)), c) for c in (PLANES if slow else [CODEC_ZSTD]))
    return best if size < len(sample) * (0.95 if slow else 0.7) else CODEC_RAW


def encode(plain: bytes, codec: Codec.ValueType) -> bytes:
    if codec == CODEC_RAW:
        return plain
    count, parts = PLANES[codec], []
    # Float planes hold no repeats, and searching for them only spoils the entropy coding.
    search = {"hash_log": 6, "min_match": 7} if count > 1 else {}
    parameters = zstandard.ZstdCompressionParameters.from_level(1, **search)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj(len(plain))
    for plane in range(count):
        parts.append(compressor.compress(plain[plane::count]))
        parts.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*parts, compressor.flush()])


def codec_of(plain: bytes, stored_size: int) -> Codec.ValueType | None:
    """The codec that an object of this size must have been stored with, if only one can be."""
    if stored_size == len(plain):
        return CODEC_RAW
    matching = [codec for codec in PLANES if len(encode(plain, codec)) == stored_size]
    return matching[0] if len(matching) == 1 else None


def decode(stored: bytes | None, chunk: Chunk) -> bytes | bytearray:
    """The chunk's plain bytes, verified."""
    name = f"chunk {chunk.hash.hex()[:12]}"
    if stored is None:
        raise DamagedError(f"{name} is missing from the store")
    plain: bytes | bytearray = stored
    if chunk.codec in PLANES:
        count, plain = PLANES[chunk.codec], bytearray(chunk.size)
        try:
            reader = zstandard.ZstdDecompressor().stream_reader(stored)
            for plane in range(count):
                plain[plane::count] = reader.read(len(range(plane, chunk.size, count)))
        except (zstandard.ZstdError, ValueError):
            raise DamagedError(f"{name} cannot be decompressed") from None
    if len(plain) != chunk.size or blake3(plain).digest() != chunk.hash:
        raise DamagedError(f"{name} does not match its hash")
    return plain
