"""Tells whether anyone has a file open for writing.

The kernel refuses a read lease while anyone has, and holds back a new writer while we keep one.
Comparing stat or reading /proc leaves gaps, so /proc serves only where there are no leases.
"""

import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from gpuq_sdk.snapshot.tree import open_file
from gpuq_worker.keeper import tree as processes


class Writers:
    """Asks about one job's files."""

    def __init__(self, scratch: Path, keeper_pid: Callable[[], int]) -> None:
        """`scratch` is a folder on the same file system as the files."""
        self._keeper_pid = keeper_pid
        self._frozen_writers: set[int] | None = None
        probe = scratch / "lease-probe"
        probe.touch()
        with probe.open("rb") as file:
            self.has_leases = _lease(file.fileno()) is True and not _is_remote(scratch)
        probe.unlink()

    def exclude(self, descriptor: int) -> bool:
        """False if the file is open for writing. Else writers wait until the descriptor is closed."""
        granted = _lease(descriptor) if self.has_leases else None
        if granted is not None:
            return granted
        known = self._frozen_writers
        return os.fstat(descriptor).st_ino not in (self._from_proc() if known is None else known)

    def is_open(self, path: bytes) -> bool:
        try:
            with open_file(path) as file:
                return not self.exclude(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return False

    @contextmanager
    def job_paused(self) -> Iterator[None]:
        """Where there are no leases, this stops the job's processes, so that none can open a file
        meanwhile.
        """
        if self.has_leases or self._frozen_writers is not None:
            yield
            return
        tree = processes.descendants(self._keeper_pid())
        try:
            processes.stop(tree)
            self._frozen_writers = self._from_proc()
            yield
        finally:
            self._frozen_writers = None
            processes.send(tree, signal.SIGCONT)

    def _from_proc(self) -> set[int]:
        tree = processes.descendants(self._keeper_pid())
        return set().union(*(processes.open_for_writing(process.pid) for process in tree))


def _is_remote(folder: Path) -> bool:
    """NFS and SMB refuse a lease whenever the server has not delegated the file, writer or not."""
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    kind = next((mounts[path] for path in (real, *real.parents) if path in mounts), "")
    return kind.startswith(("nfs", "cifs", "smb"))


def _lease(descriptor: int) -> bool | None:
    """None where leases are not to be had, as on another user's file."""
    try:
        # A writer's arrival is signalled to us. SIGIO would kill us; SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
