"""Learns whether anyone has read some files, from their access times or else from inotify."""

import ctypes
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

_IN_ACCESS, _IN_MODIFY, _IN_CLOSE_NOWRITE, _IN_OPEN = 0x1, 0x2, 0x10, 0x20
_IN_Q_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")


class Reads(Protocol):
    """Watches some files from the moment it is made."""

    def any_read(self) -> bool: ...

    def close(self) -> None: ...


def watch(files: Sequence[bytes], scratch: Path) -> Reads | None:
    """Starts to watch for reads, or returns None if they cannot be detected here.

    `scratch` is a folder on the same file system as the files.
    """
    try:
        return _AccessTimes(files) if has_access_times(scratch) else _Inotify(files)
    except OSError:
        return None


def has_access_times(scratch: Path) -> bool:
    probe = scratch / "atime-probe"
    probe.write_bytes(b"x")
    os.utime(probe, (1, 1))
    probe.read_bytes()
    moved = probe.stat().st_atime > 1
    probe.unlink()
    return moved


class _AccessTimes:
    """Compares access times. It holds the files open, since the job may replace or delete them."""

    def __init__(self, files: Sequence[bytes]) -> None:
        self._before: dict[int, int] = {}
        for file in files:
            descriptor = os.open(file, os.O_PATH | os.O_NOFOLLOW)
            self._before[descriptor] = os.fstat(descriptor).st_atime_ns

    def any_read(self) -> bool:
        return any(os.fstat(file).st_atime_ns != before for file, before in self._before.items())

    def close(self) -> None:
        while self._before:
            os.close(self._before.popitem()[0])


class _Inotify:
    """Watches with inotify.

    A read through a memory map sends no event, so a file that is opened and not written counts as
    read.
    """

    def __init__(self, files: Sequence[bytes]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._events: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events < 0:
            raise OSError(ctypes.get_errno(), "inotify is not available")
        wanted = _IN_ACCESS | _IN_MODIFY | _IN_CLOSE_NOWRITE | _IN_OPEN
        if any(libc.inotify_add_watch(self._events, file, wanted) < 0 for file in files):
            self.close()
            raise OSError(ctypes.get_errno(), "inotify has no watch to spare")
        self._read = False
        self._opened: set[int] = set()
        self._written: set[int] = set()

    def any_read(self) -> bool:
        with suppress(BlockingIOError):
            while data := os.read(self._events, 1 << 16):
                # A watch on a file gets events without names, which are all of one size.
                for file, event, _, _ in _EVENT.iter_unpack(data):
                    self._take(file, event)
        return self._read or bool(self._opened - self._written)

    def _take(self, file: int, event: int) -> None:
        if event & _IN_MODIFY:
            self._written.add(file)
        elif event & _IN_OPEN:
            self._opened.add(file)
        elif event & (_IN_ACCESS | _IN_CLOSE_NOWRITE | _IN_Q_OVERFLOW):
            self._read |= file not in self._written

    def close(self) -> None:
        os.close(self._events)
