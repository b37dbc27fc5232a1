"""Turns the end of a log into the lines that a terminal would show.

The emulator handles about a megabyte a second, and a progress bar can write gigabytes. So redraws
that later ones cover are dropped first, and lines that hold only text go around the emulator.
"""

import re
import time
import unicodedata
from collections import Counter
from contextlib import suppress

import pyte

from gpuq_sdk.contract.units import KIB

MAX_COLUMNS = 4000
ROWS = 100
"""The height of the screen, and so the furthest that the cursor can move up."""
MAX_EMULATED = 256 * KIB
EMULATED_WHEN_LATE = 8 * KIB
EMULATION_SECONDS = 1.0
# The last drawing may be shorter than those before it, or may only move the cursor.
KEPT_REDRAWS = 3

# Colours, and the control characters beyond ASCII.
_COLOUR = re.compile(rb"\x1b\[[0-9;:]*m|\x1b\(B|\xc2[\x80-\x9f]")
# What `clear` prints. A log is a record, so the lines before it stay.
_CLEAR = re.compile(rb"\x1b\[H\x1b\[2J\x1b\[3J|\x1b\[3J\x1b\[H\x1b\[2J")
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]")
_UP = re.compile(rb"\x1b\[([0-9]{0,3})[AF]")
# How rich erases the rows of its last frame, from the lowest up.
_ERASURE = re.compile(rb"(\r\x1b\[2K(?:\x1b\[1A\x1b\[2K)*)")
_DRAWING = rb"\r(?:[^\r\n\x1b]|\x1b\[[0-2]?K)*+"
# A redraw leaves the cursor on its row. A nested bar goes down some rows, draws, and goes up again.
_REDRAW = re.compile(
    b"|".join(
        [
            *(b"(\n{%d}%s(?:\x1b\\[A){%d})" % (n, _DRAWING, n) for n in (4, 3, 2, 1)),
            b"(%s)" % _DRAWING,
        ]
    )
)


def condense(data: bytes) -> bytes:
    """Drops the colours, and of each run of redraws all but the last few of each row."""
    data = _CLEAR.sub(b"", _COLOUR.sub(b"", data))
    if b"\r" not in data:
        return data
    if b"\r\x1b[2K" in data:
        data = _without_erased(data)
    kept: list[bytes] = []
    seen: Counter[int | None] = Counter()
    end = len(data)
    for redraw in reversed(list(_REDRAW.finditer(data))):
        if redraw.end() < end:
            kept.append(data[redraw.end() : end])
            seen.clear()
        end = redraw.start()
        if seen[redraw.lastindex] < KEPT_REDRAWS:
            kept.append(redraw[0])
        seen[redraw.lastindex] += bool(redraw[0].strip(b"\r\n"))
    return b"".join([data[:end], *reversed(kept)])


def _without_erased(data: bytes) -> bytes:
    """Carries out each erasure of rows that hold only text. The others are left to the emulator."""
    first, *rest = _ERASURE.split(data)
    kept, floor = bytearray(first), 0
    for erasure, text in zip(rest[::2], rest[1::2], strict=True):
        start = len(kept)
        for _ in range(rows := erasure.count(b"K")):
            start = kept.rfind(b"\n", floor, max(start, 0))
        if start < 0 and floor and kept.count(b"\n", floor) == rows - 1:
            start = floor - 1  # The frame began right after an erasure that was left in.
        if start < 0 or _CONTROL.search(kept, start + 1):
            kept += erasure
            floor = len(kept)
        else:
            del kept[start + 1 :]
        kept += text
    return bytes(kept)


def count_rows(data: bytes) -> int:
    """How far this output moves the cursor down."""
    return data.count(b"\n") - _rows_up(data)


def shown(data: bytes) -> tuple[list[bytes], bytes, bool]:
    """Returns the lines that condensed output leaves, each with its line end if it has one.

    With them come the codes that move the cursor from their end to where the output left it, and
    whether earlier lines were left out to save time.
    """
    lines = data.split(b"\n")
    is_live = _live(lines)
    rows: list[bytes] = []
    cursor, end, deadline = b"", len(lines), time.thread_time() + EMULATION_SECONDS
    is_cut = False
    while end and not is_cut:
        start = end - 1
        if is_live[start]:
            while start and is_live[start - 1]:
                start -= 1
            text = b"\n".join(lines[start:end])
            screen = _emulate(text[-MAX_EMULATED:], deadline)
            if is_cut := not screen.is_complete:
                screen = _emulate(text[-EMULATED_WHEN_LATE:], deadline + EMULATION_SECONDS)
            is_cut |= len(text) > MAX_EMULATED
            cursor = screen.moves() if end == len(lines) else cursor
            rows += (row.encode() for row in reversed(screen.rows()))
        else:
            rows.append(lines[start])
        end = start
    *whole, last = reversed(rows)
    return [*(row + b"\n" for row in whole), *([last] if last else [])], cursor, is_cut


def _rows_up(data: bytes) -> int:
    return sum(int(count or 1) for count in _UP.findall(data))


def _live(lines: list[bytes]) -> list[bool]:
    """Which lines have control codes, or may be overwritten by a line that has."""
    is_live = [False] * len(lines)
    for index, line in enumerate(lines):
        if _CONTROL.search(line.rstrip(b"\r")):
            reach = min(_rows_up(line), ROWS)
            start, end = max(index - reach, 0), min(index + reach + 1, len(lines))
            is_live[start:end] = [True] * (end - start)
    return is_live


class _Screen(pyte.Screen):
    """A screen that keeps the rows which scroll off its top."""

    def __init__(self, columns: int, lines: int) -> None:
        super().__init__(columns, lines)
        self.set_mode(pyte.modes.LNM)  # A job writes to a pipe, so nothing adds carriage returns.
        self.is_complete = False
        self._scrolled: list[str] = []

    def index(self) -> None:
        if self.cursor.y == self.lines - 1:
            self._scrolled.append(self._row(0))
        super().index()

    def draw(self, data: str) -> None:
        # pyte drops the rest of the text after a character without width, such as a joiner.
        for part in [data] if data.isascii() else data:
            if part.isascii() or unicodedata.category(part) not in ("Cf", "Mn", "Me"):
                super().draw(part)
            elif self.cursor.x:
                row, x = self.buffer[self.cursor.y], self.cursor.x - 1
                row[x] = row[x]._replace(data=row[x].data[:8] + part)

    def rows(self) -> list[str]:
        return [*self._scrolled, *map(self._row, range(self._bottom() + 1))]

    def moves(self) -> bytes:
        """The codes that move a cursor from the end of rows() to where it is here."""
        up = self._bottom() - self.cursor.y
        if not up and self.cursor.x == len(self._row(self.cursor.y)):
            return b""
        return (b"\x1b[%dA" % up if up else b"") + b"\x1b[%dG" % (self.cursor.x + 1)

    def _bottom(self) -> int:
        return max([self.cursor.y, *(y for y in list(self.buffer) if self._row(y))])

    def _row(self, y: int) -> str:
        row = self.buffer[y]
        return "".join(row[x].data for x in range(max(row, default=-1) + 1)).rstrip(" ")


def _emulate(data: bytes, deadline: float) -> _Screen:
    widest = max(map(len, re.split(rb"[\r\n]|\x1b\[[01]?G", data.expandtabs())))
    screen = _Screen(min(widest + 80, MAX_COLUMNS), min(data.count(b"\n") + 1, ROWS))
    stream = pyte.ByteStream(screen)
    for part in re.finditer(rb"\x1b\[[0-9;?]*[@-~]|\x1b?[^\x1b]{0,200}", data):
        if time.thread_time() > deadline:
            return screen
        # The emulator raises these for a code with parameters that it does not expect.
        with suppress(TypeError, ValueError, UnboundLocalError):
            stream.feed(part[0])
    screen.is_complete = True
    return screen
