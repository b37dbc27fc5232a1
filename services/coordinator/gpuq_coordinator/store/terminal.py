"""Turns the end of a log into the lines that a terminal would show.

The emulator handles about a megabyte a second, and a progress bar can write gigabytes. So redraws
that later ones cover are dropped first, and lines that hold only text go around the emulator.
"""

import re
import time
from collections import Counter
from contextlib import suppress

import pyte

from gpuq_sdk.units import KIB

MAX_COLUMNS = 4000
MAX_REACH = 100
"""How many rows the cursor is taken to move up."""
MAX_EMULATED = 256 * KIB
EMULATION_SECONDS = 1.5
# The last drawing may be shorter than those before it, or may only move the cursor.
KEPT_REDRAWS = 3

_COLOUR = re.compile(rb"\x1b\[[0-9;:]*m|\x1b\(B")
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]")
_UP = re.compile(rb"\x1b\[([0-9]{0,3})[AF]")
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
    data = _COLOUR.sub(b"", data)
    if b"\r" not in data:
        return data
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
    while end and time.thread_time() < deadline:
        start, size = end - 1, len(lines[end - 1])
        if is_live[start]:
            while start and is_live[start - 1] and size < MAX_EMULATED:
                start -= 1
                size += len(lines[start])
            drawn, moves = _emulate(b"\n".join(lines[start:end])[-MAX_EMULATED:])
            cursor = moves if end == len(lines) else cursor
            rows += reversed(drawn)
        else:
            rows.append(lines[start])
        end = start
    *whole, last = reversed(rows)
    return [*(row + b"\n" for row in whole), *([last] if last else [])], cursor, end > 0


def _rows_up(data: bytes) -> int:
    return sum(int(count or 1) for count in _UP.findall(data))


def _live(lines: list[bytes]) -> list[bool]:
    """Which lines have control codes, or may be overwritten by a line that has."""
    is_live = [False] * len(lines)
    for index, line in enumerate(lines):
        if _CONTROL.search(line.rstrip(b"\r")):
            reach = min(_rows_up(line), MAX_REACH)
            start, end = max(index - reach, 0), min(index + reach + 1, len(lines))
            is_live[start:end] = [True] * (end - start)
    return is_live


def _emulate(data: bytes) -> tuple[list[bytes], bytes]:
    widest = max(map(len, re.split(rb"[\r\n]", data.expandtabs())))
    screen = pyte.Screen(
        min(widest + 80, MAX_COLUMNS), data.count(b"\n") + len(data) // MAX_COLUMNS + 1
    )
    screen.set_mode(
        pyte.modes.LNM
    )  # A job writes to a pipe, so nothing has added carriage returns.
    stream = pyte.ByteStream(screen)
    for part in re.split(rb"(\x1b\[[0-9;?]*[@-~])", data):
        # The emulator raises these for a code with parameters that it does not expect.
        with suppress(TypeError, ValueError, UnboundLocalError):
            stream.feed(part)
    texts = {
        y: "".join(row[x].data for x in range(max(row, default=-1) + 1)).rstrip(" ")
        for y, row in screen.buffer.items()
    }
    bottom = max([screen.cursor.y, *(y for y, text in texts.items() if text)])
    up = b"\x1b[%dA" % (bottom - screen.cursor.y) if bottom > screen.cursor.y else b""
    is_at_end = not up and screen.cursor.x == len(texts.get(bottom, ""))
    moves = b"" if is_at_end else up + b"\x1b[%dG" % (screen.cursor.x + 1)
    return [texts.get(y, "").encode() for y in range(bottom + 1)], moves
