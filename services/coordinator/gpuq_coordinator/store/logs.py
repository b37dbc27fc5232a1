"""Attempts' logs in the store, as blocks of a fixed size of which only the last one grows.

A block's key ends in its length, so a PUT that timed out and lands late cannot shorten the log.
An object that is shorter than that is compressed with zstd.
The last block of a live log is also kept in memory, where followers read it.
"""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import zstandard

from gpuq_coordinator.store import terminal
from gpuq_coordinator.store.bucket import Store
from gpuq_host import clock
from gpuq_sdk.contract.limits import LOG_BLOCK
from gpuq_sdk.contract.units import GIB, MIB
from gpuq_sdk.errors import LimitError, UnavailableError
from gpuq_sdk.v1.records_pb2 import JobRecord

log = logging.getLogger(__name__)

MAX_LOG = GIB + MIB
MAX_TAIL = 16 * MIB
# The search for the last lines ends after this long, in a log that is nearly all redraws.
TAIL_SECONDS = 10
SEAM = 16 << 10
# The limit on last blocks that are kept only for readers. A log that is being written always keeps its.
KEPT_BYTES = 64 * MIB
# How many replaced blocks are remembered for the collector. Further ones stay in the store until
# their job is removed.
MAX_SUPERSEDED = 100_000
IDLE_SECONDS = 30
FLUSH_SECONDS = 4
# With more growing logs than this rate covers, each is stored less often.
FLUSHES_A_SECOND = 10


class LogId(NamedTuple):
    """Names one attempt's log in the store."""

    area: str
    attempt: str

    @classmethod
    def of(cls, job: JobRecord, number: int, rank: int = 0) -> "LogId":
        # The name includes the start time, since a restored cluster reuses attempts' numbers.
        name = f"{number}-{job.attempts[number - 1].started_at.seconds}"
        return cls(job.area, f"{name}-{rank}" if rank else name)

    @property
    def prefix(self) -> str:
        return f"jobs/{self.area}/logs/{self.attempt}/"

    def key(self, block: int, length: int) -> str:
        return f"{self.prefix}{block:06}-{length}"


class Tail(NamedTuple):
    """The last lines of a log."""

    lines: list[bytes]
    cursor: bytes
    """Moves the cursor from the end of the lines to where the job will go on writing."""
    is_cut: bool
    """The log has earlier lines."""


@dataclass
class _End:
    """A log's last block. Its stored part is compressed, since a large fleet has thousands."""

    block: int = 0
    stored: int = 0
    packed: bytes = b""
    unstored: bytearray = field(default_factory=bytearray)
    used_at: float = 0
    written_at: float = -math.inf
    stored_at: float = field(default_factory=clock.now)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def length(self) -> int:
        return self.stored + len(self.unstored)

    @property
    def size(self) -> int:
        return self.block * LOG_BLOCK + self.length

    def read(self, start: int = 0) -> bytes:
        if start >= self.stored:
            return bytes(self.unstored[start - self.stored :])
        return zstandard.decompress(self.packed)[start:] + self.unstored


class Logs:
    """Appends to logs and reads them. Appending the same bytes twice changes nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ends: dict[LogId, _End] = {}
        self.superseded: set[str] = set()
        """The keys of blocks and series that newer ones have replaced, for the collector to delete."""

    async def append(self, log_id: LogId, offset: int, data: bytes, store: bool) -> int:
        """Adds what is new of these bytes, and returns the log's size.

        Bytes that would leave a gap are ignored. With `store`, the unfinished last block is stored too.
        """
        if offset + len(data) > MAX_LOG or len(data) > LOG_BLOCK:
            raise LimitError("a log takes 256 KiB a call, and 1 GiB an attempt")
        end = await self._end(log_id, is_new=offset == 0 and bool(data))
        end.written_at = clock.now()
        async with end.lock:
            fresh = data[end.size - offset :] if offset <= end.size else b""
            while fresh or end.length == LOG_BLOCK:
                room = LOG_BLOCK - end.length
                end.unstored += fresh[:room]
                fresh = fresh[room:]
                if end.length == LOG_BLOCK:
                    await self._flush(log_id, end)
                    end.block += 1
                    end.stored = 0
                    end.packed = b""
            if store:
                await self._flush(log_id, end)
            return end.size

    async def size(self, log_id: LogId) -> int:
        return (await self._end(log_id)).size

    async def read(self, log_id: LogId, offset: int) -> bytes:
        """The bytes from `offset` to the end of their block; none at the end of the log."""
        end = await self._end(log_id)
        block, start = divmod(offset, LOG_BLOCK)
        if block >= end.block:
            return end.read(start) if block == end.block else b""
        data = await self._store.run(self._store.get, log_id.key(block, LOG_BLOCK))
        if data is None:
            data = b"\n[gpuq: this part of the log is missing from the store]".ljust(LOG_BLOCK)
        return _unpack(data, LOG_BLOCK)[start:]

    async def tail(self, log_id: LogId, size: int, count: int) -> Tail:
        """The last lines of the first `size` bytes, as a terminal would show them."""
        if not count:
            return Tail([], b"", size > 0)
        parts: list[bytes] = []
        rows = 0
        kept = 0
        deadline = clock.now() + TAIL_SECONDS
        while size and rows <= count and kept < MAX_TAIL and (not parts or clock.now() < deadline):
            start = (size - 1) // LOG_BLOCK * LOG_BLOCK
            block, size = (await self.read(log_id, start))[: size - start], start
            # A redraw or a colour may begin in one block and end in the next.
            joined = block + (later := parts.pop() if parts else b"")[:SEAM]
            condensed = await asyncio.to_thread(terminal.condense, joined)
            parts += [later[SEAM:], condensed]
            rows += terminal.count_rows(condensed) - terminal.count_rows(later[:SEAM])
            kept += len(condensed) - len(later[:SEAM])
            if count == 1 and not rows and b"\r" in condensed.rstrip(b"\r\n"):
                break
        lines, cursor, is_cut = await asyncio.to_thread(terminal.shown, b"".join(reversed(parts)))
        return Tail(lines[-count:], cursor, is_cut or size > 0 or len(lines) > count)

    def supersede(self, key: str) -> None:
        """Has the collector delete an object that a newer one has replaced."""
        if len(self.superseded) < MAX_SUPERSEDED:
            self.superseded.add(key)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.store_oldest()
            self.forget_unused()

    async def store_oldest(self) -> None:
        """Stores the logs that have gone longest with bytes in memory only."""
        before = clock.now() - FLUSH_SECONDS
        due = [
            (log_id, end)
            for log_id, end in self._ends.items()
            if end.unstored and end.stored_at <= before and not end.lock.locked()
        ]
        due.sort(key=lambda item: item[1].stored_at)
        await asyncio.gather(*(self._store_end(*item) for item in due[:FLUSHES_A_SECOND]))

    def forget_unused(self) -> None:
        """Frees stored blocks that nobody writes to: the idle ones, and the oldest beyond the limit."""
        before = clock.now() - IDLE_SECONDS
        spare = [
            (log_id, end)
            for log_id, end in self._ends.items()
            if not end.unstored and end.written_at < before and not end.lock.locked()
        ]
        excess = sum(len(end.packed) for _, end in spare) - KEPT_BYTES
        for log_id, end in sorted(spare, key=lambda item: item[1].used_at):
            if end.used_at < before or excess > 0:
                del self._ends[log_id]
                excess -= len(end.packed)

    def drop(self, area: str) -> None:
        self._ends = {log_id: end for log_id, end in self._ends.items() if log_id.area != area}

    async def _end(self, log_id: LogId, is_new: bool = False) -> _End:
        if log_id not in self._ends:
            loaded = _End() if is_new else await self._store.run(self._load, log_id)
            self._ends.setdefault(log_id, loaded)
        end = self._ends[log_id]
        end.used_at = clock.now()
        return end

    def _load(self, log_id: LogId) -> _End:
        names = (name.partition("-") for name in self._store.sizes(log_id.prefix))
        block, length = max(
            ((int(block), int(length)) for block, _, length in names), default=(0, 0)
        )
        if length == 0:
            return _End(block)
        if length == LOG_BLOCK:
            return _End(block + 1)
        data = self._store.get(log_id.key(block, length))
        if data is None:
            raise UnavailableError("the log grew while it was being read; try again")
        return _End(block, length, _pack(_unpack(data, length)))

    async def _store_end(self, log_id: LogId, end: _End) -> None:
        async with end.lock:
            try:
                await self._flush(log_id, end)
            except UnavailableError as error:
                log.debug("a log's end is not stored yet: %s", error)

    async def _flush(self, log_id: LogId, end: _End) -> None:
        def put() -> bytes:
            packed = _pack(data)
            self._store.put(key, packed if len(packed) < len(data) else data)
            return packed

        if not end.unstored:
            return
        shorter = end.stored
        key = log_id.key(end.block, end.length)
        data = end.read()
        end.packed = await self._store.run(put)
        end.stored = len(data)
        end.unstored = bytearray()
        end.stored_at = clock.now()
        if shorter:
            self.supersede(log_id.key(end.block, shorter))


def _pack(data: bytes) -> bytes:
    # The compressor's result keeps the memory of its whole buffer, so it is copied.
    return bytes(memoryview(zstandard.compress(data, 1)))


def _unpack(stored: bytes, length: int) -> bytes:
    if len(stored) >= length:
        return stored
    try:
        return zstandard.decompress(stored, length)
    except zstandard.ZstdError:
        return b"\n[gpuq: this part of the log is damaged in the store]".ljust(length)[:length]
