"""Writes a job's log to the node's disk, with its secrets masked and its size bounded."""

import os
import re
import struct
import time
from collections.abc import Iterable
from contextlib import suppress

MASK = b"***"
MAX_LOG = 1 << 30
KEPT_END = 8 << 20
RESERVE = 256 << 10
TIME_MARK = struct.Struct("<dQ")
"""A time, and an offset in the log. The bytes up to the next mark were printed within MARK_SECONDS."""
MARK_SECONDS = 0.01
_GAP = b"\n[gpuq: %d bytes are left out here]\n"


class Spool:
    """One log file. Past the size limit or on a full disk, it keeps the end in memory and writes it
    at close.
    """

    def __init__(
        self,
        path: str,
        secrets: Iterable[str],
        most: int = MAX_LOG,
        end: int = KEPT_END,
        reserve: str = "",
        times: str = "",
    ) -> None:
        """`reserve` is a file on the same disk, which is deleted if the log's end needs its space.

        `times` is a file for TIME_MARKs.
        """
        self._reserve = reserve
        if reserve and not os.path.exists(reserve):
            with suppress(OSError), open(reserve, "wb") as file:
                file.write(bytes(RESERVE))
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._room, self._kept_end = most - end - os.fstat(self._file).st_size, end
        self._secrets = sorted({each.encode() for each in secrets if each}, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)))
        self._undecided = b""
        self._end, self._skipped = bytearray(), 0
        self.disk_was_full = False
        self._times, self._marked_at = -1, 0.0
        if times:
            with suppress(OSError):
                self._times = os.open(times, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)

    def write(self, data: bytes) -> None:
        if (
            self._times >= 0
            and self._room > 0
            and abs(time.time() - self._marked_at) >= MARK_SECONDS
        ):
            self._marked_at = time.time()
            with suppress(OSError):
                os.write(self._times, TIME_MARK.pack(self._marked_at, os.fstat(self._file).st_size))
        self._keep(self._mask(data) if self._secrets else data)

    def close(self) -> None:
        if self._undecided:
            self._keep(self._pattern.sub(MASK, self._undecided))
        kept = self._kept_end
        if self.disk_was_full and self._reserve:
            self._keep(b"")  # There may be room again.
        if was_full := self.disk_was_full and bool(self._reserve):
            kept = min(kept, RESERVE // 2)
            with suppress(OSError):
                os.unlink(self._reserve)
        skipped = self._skipped + max(len(self._end) - kept, 0)
        if skipped:
            self._append(_GAP % skipped)
        self._append(bytes(self._end[-kept:]))
        self.disk_was_full |= was_full
        os.close(self._file)
        if self._times >= 0:
            os.close(self._times)

    def _mask(self, data: bytes) -> bytes:
        """Masks the secrets. A tail that could start a secret is held back until the next write."""
        text = self._undecided + data
        decided = min(_unfinished_at(text, secret) for secret in self._secrets)
        parts: list[bytes] = []
        done = 0
        for match in self._pattern.finditer(text):
            if match.start() >= decided:
                break
            parts += (text[done : match.start()], MASK)
            done = match.end()
        self._undecided = text[max(done, decided) :]
        return b"".join([*parts, text[done:decided]])

    def _keep(self, data: bytes) -> None:
        self._end += data
        # Write what a full disk has held back, after a note of any bytes that were dropped since.
        if self._room > 0:
            if self._skipped and self._append(_GAP % self._skipped):
                self._skipped = 0
            written = 0 if self._skipped else self._append(self._end[: self._room])
            self._room -= written
            del self._end[:written]
        else:
            os.utime(self._file)  # The file's time is what tells that the job still prints.
        if len(self._end) > 2 * self._kept_end:
            self._skipped += len(self._end) - self._kept_end
            del self._end[: -self._kept_end]

    def _append(self, data: bytes | bytearray) -> int:
        try:
            written = os.write(self._file, data) if data else 0
        except OSError:
            written = 0
        if data:
            self.disk_was_full = written < len(data)
        return written


def _unfinished_at(text: bytes, secret: bytes) -> int:
    start = max(len(text) - len(secret) + 1, 0)
    while (start := text.find(secret[:1], start)) >= 0:
        if secret.startswith(text[start:]):
            return start
        start += 1
    return len(text)
