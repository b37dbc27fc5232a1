"""Finds the values of one --metric in the job's log, in which the secrets are already masked."""

import math
import os
import re
import time
from bisect import bisect_right
from pathlib import Path

from gpuq_sdk.contract.patterns import Pattern
from gpuq_sdk.contract.units import KIB
from gpuq_worker.keeper.spool import TIME_MARK
from gpuq_worker.metrics.curves import Curve

BLOCK = 64 * KIB
# Each match may search to the end of its line, so longer lines are cut into pieces of this size.
LONGEST_LINE = 8 * KIB
SAMPLES = 20
SAMPLE = 2 * KIB
_CODES = re.compile(rb"\x1b\[[0-9;:?]*[A-Za-z]|\x1b\(B")
_LINE_WITH_CODES = re.compile(rb"^[^\n\x1b]*+\x1b.*", re.M)
_LONG_LINE = re.compile(rb"^[^\n]{%d,}" % LONGEST_LINE, re.M)
_LINE_ENDS = bytes.maketrans(b"\r", b"\n")
_DECORATION = re.compile(rb"""^(?:[\s'"(\[]|tensor\(|np\.float\d+\()+|(?<=\d),(?=\d{3}\b)""")
_NUMBER = re.compile(rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b)", re.I)
_MULTIPLES = {b"k": 1e3, b"K": 1e3, b"M": 1e6}
_MULTIPLE = re.compile(rb"[kKM]\b")


class LogReader:
    """Reads on from where it stopped. What it has no time for, it only samples."""

    def __init__(
        self, pattern: Pattern, curve: Curve, log: Path, times: Path, started_at: float
    ) -> None:
        self._pattern, self._curve, self._started_at = pattern, curve, started_at
        self._log, self._times = log, times
        self._offset: int | None = None
        self._count = 0
        self._marks = _Marks()
        self.unreadable = b""
        """The last match that held no number."""

    def read(self, seconds: float, is_last: bool) -> bool:
        """Takes about `seconds` of processor time at most, and returns whether it found a value."""
        deadline, before = time.thread_time() + seconds, self._count
        with self._log.open("rb", buffering=0) as log, self._times.open("rb", buffering=0) as times:
            size = os.fstat(log.fileno()).st_size
            if not self._marks.open(times.fileno()):
                return False
            # What the installer and --setup printed comes before the first mark.
            first = offset = self._marks.first if self._offset is None else self._offset
            while offset < size and time.thread_time() < deadline:
                data = os.pread(log.fileno(), min(BLOCK, size - offset), offset)
                if not (is_last and offset + len(data) == size):
                    data = _whole_lines(data) or (data if len(data) == BLOCK else b"")
                if not data:
                    break
                offset += self._search(data, offset, deadline)
            if time.thread_time() >= deadline and size - offset > 2 * SAMPLE:
                density = (self._count - before) / max(offset - first, 1)
                offset = self._sample(log.fileno(), offset, size, density)
            elif is_last and offset < size:
                offset += self._search(
                    os.pread(log.fileno(), size - offset, offset), offset, deadline + 1
                )
            self._offset = offset
        return self._count > before

    def _sample(self, log: int, offset: int, size: int, density: float) -> int:
        """Reads some short stretches, the last of them at the end. Skipped matches are estimated."""
        self._curve.is_thinned = True
        gap = max((size - offset) // SAMPLES, SAMPLE)
        for end in range(offset + (size - offset) % gap + gap, size + 1, gap):
            skipped, _, data = (
                os.pread(log, SAMPLE, end - SAMPLE).translate(_LINE_ENDS).partition(b"\n")
            )
            start, data = end - SAMPLE + len(skipped) + 1, _whole_lines(data)
            self._count += round((start - offset) * density)
            self._search(data, start, time.thread_time() + 0.02)
            offset = min(start + len(data), size)
        return offset

    def _search(self, data: bytes, offset: int, deadline: float) -> int:
        """Adds the values in whole lines of the log, and returns how many bytes it got through."""
        regex, value_group, step_group = self._pattern
        # Each line stays at its offset, by which its time is found.
        text = data.translate(_LINE_ENDS)
        if b"\x1b" in text:
            text = _LINE_WITH_CODES.sub(_without_codes, text)
        if len(text) > LONGEST_LINE:
            text = _LONG_LINE.sub(_cut_up, text)
        add, seconds, next_mark = self._curve.add, 0.0, 0.0
        for found, match in enumerate(regex.finditer(text), 1):
            start, end = match.span(value_group)
            try:
                value = _number(text[start:end])
                step = int(match[step_group].replace(b",", b"")) if step_group else self._count + 1
            except (ValueError, AttributeError):
                self.unreadable = match[0]
            else:
                self._count += 1
                if offset + start >= next_mark:
                    printed_at, next_mark = self._marks.find(offset + start)
                    seconds = printed_at - self._started_at
                add(step, value, seconds)
            if found % 16 == 0 and time.thread_time() > deadline:
                return text.find(b"\n", match.end()) + 1 or len(data)
        return len(data)


class _Marks:
    """Tells when a byte of the log was printed. It holds only a window of the keeper's marks."""

    WINDOW = 4096

    def __init__(self) -> None:
        self.first = self._file = self._index = 0
        self._times: tuple[float, ...] = ()
        self._offsets: tuple[int, ...] = ()

    def open(self, file: int) -> bool:
        """Returns False if the job has printed nothing yet."""
        self._file = file
        self._load(self._index)
        if self._offsets and not self._index:
            self.first = self._offsets[0]
        return bool(self._offsets)

    def find(self, offset: int) -> tuple[float, float]:
        """The time of this offset, and the offset from which another time holds."""
        while offset >= self._offsets[-1] and len(self._offsets) == self.WINDOW:
            self._load(self._index + self.WINDOW - 1)
        after = bisect_right(self._offsets, offset)
        until = self._offsets[after] if after < len(self._offsets) else math.inf
        return self._times[max(after - 1, 0)], until

    def _load(self, index: int) -> None:
        data = os.pread(self._file, self.WINDOW * TIME_MARK.size, index * TIME_MARK.size)
        if marks := list(TIME_MARK.iter_unpack(data[: len(data) - len(data) % TIME_MARK.size])):
            self._index, (self._times, self._offsets) = index, zip(*marks, strict=True)


def _whole_lines(data: bytes) -> bytes:
    return data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]


def _without_codes(line: re.Match[bytes]) -> bytes:
    return _CODES.sub(b"", line[0]).ljust(len(line[0]), b"\n")


def _cut_up(line: re.Match[bytes]) -> bytes:
    pieces = bytearray(line[0])
    pieces[LONGEST_LINE::LONGEST_LINE] = b"\n" * len(pieces[LONGEST_LINE::LONGEST_LINE])
    return bytes(pieces)


def _number(text: bytes) -> float:
    """A group such as (\\S+) also takes what is around the number, like quotes, brackets or a unit."""
    try:
        return float(text)
    except ValueError:
        if match := _NUMBER.match(text := _DECORATION.sub(b"", text)):
            multiple = _MULTIPLE.match(text, match.end())
            return float(match[0]) * (_MULTIPLES[multiple[0]] if multiple else 1)
        raise
