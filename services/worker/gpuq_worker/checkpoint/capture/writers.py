"""Tells whether anyone has a file open for writing.

The kernel refuses a read lease on a file that is open for writing, and holds back new writers while
the lease is held. Comparing stat or reading /proc can miss a writer, so /proc is used only where
there are no leases.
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
        """Keeps writers out until the descriptor is closed. Returns False if there is one already.

        Without leases it only checks for writers, and job_paused() is what keeps them out.
        """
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
    """Whether the folder is on NFS or SMB, which may refuse a lease on a file with no writer."""
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    kind = next((mounts[path] for path in (real, *real.parents) if path in mounts), "")
    return kind.startswith(("nfs", "cifs", "smb"))


def _lease(descriptor: int) -> bool | None:
    """Takes a read lease. Returns False if the file has a writer, and None if leases do not work."""
    try:
        # A writer's arrival is signalled to us. SIGIO would kill us; SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
