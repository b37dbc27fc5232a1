"""Learns whether anyone has read some files, from their access times or else from inotify."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from inotify_simple import INotify, flags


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
        self._events = INotify(nonblocking=True)
        try:
            for file in files:
                self._events.add_watch(
                    file, flags.ACCESS | flags.MODIFY | flags.CLOSE_NOWRITE | flags.OPEN
                )
        except OSError:
            self.close()
            raise
        self._read = False
        self._opened: set[int] = set()
        self._written: set[int] = set()

    def any_read(self) -> bool:
        for event in self._events.read(timeout=0):
            if event.mask & flags.MODIFY:
                self._written.add(event.wd)
            elif event.mask & flags.OPEN:
                self._opened.add(event.wd)
            elif event.mask & (flags.ACCESS | flags.CLOSE_NOWRITE | flags.Q_OVERFLOW):
                self._read |= event.wd not in self._written
        return self._read or bool(self._opened - self._written)

    def close(self) -> None:
        self._events.close()
