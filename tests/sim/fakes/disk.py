"""Real files with virtual times, and locks that end with the simulated process that took them.

A file's times change when its size has, when they are set, and when a job says that it has written.
"""

import fcntl
import os
import stat as modes
from contextlib import suppress
from operator import attrgetter

from tests.sim.fakes import kernel
from tests.sim.fakes.kernel import EPOCH, current, loop

_stat, _fstat, _utime, _listdir, _scandir = os.stat, os.fstat, os.utime, os.listdir, os.scandir
_flock, _fcntl = fcntl.flock, fcntl.fcntl
_LATEST_NS = (EPOCH + 10**8) * 10**9
_DEVICE = _stat("/dev/shm").st_dev
_inodes = {}
_locked_by = {}


def time_ns():
    return EPOCH * 10**9 + int(loop.now * 1e9)


class _Inode:
    def __init__(self, size):
        self.serial, self.size = len(_inodes) + 1, size
        self.atime = self.mtime = self.ctime = time_ns()


class _Stat:
    def __init__(self, real):
        inode = _inode_of(real)
        self._real, self.st_mode, self.st_size = real, real.st_mode, real.st_size
        self.st_ino, self.st_atime_ns = real.st_ino, inode.atime
        self.st_mtime_ns, self.st_ctime_ns = inode.mtime, inode.ctime

    def __getattr__(self, name):
        if name.endswith("time"):
            return getattr(self, f"{name}_ns") / 1e9
        return getattr(self._real, name)


def _inode_of(real):
    if real.st_dev != _DEVICE:  # The numbers in /proc come and go, and may be those of files here.
        return _Inode(real.st_size)
    inode = _inodes.get(real.st_ino)
    if inode is None:
        inode = _inodes[real.st_ino] = _Inode(real.st_size)
    elif inode.size != real.st_size and modes.S_ISREG(real.st_mode):
        inode.size = real.st_size
        inode.mtime = inode.ctime = time_ns()
    return inode


def serial_of(number):
    """Stands for an inode's number, which differs in each run."""
    return _inodes[number].serial if number else 0


def stat(path, *, dir_fd=None, follow_symlinks=True):
    return _Stat(_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks))


def lstat(path, *, dir_fd=None):
    return _Stat(_stat(path, dir_fd=dir_fd, follow_symlinks=False))


def fstat(descriptor):
    return _Stat(_fstat(descriptor))


def utime(path, times=None, *, ns=None, **where):
    inode = _inode_of(_stat(path, **where))
    inode.mtime = inode.ctime = time_ns()
    if ns and ns[1] < _LATEST_NS:  # os.scandir() gives real times, which shutil copies.
        inode.mtime = ns[1]
    _utime(path, ns=(inode.mtime, inode.mtime), **where)


def note_read(descriptor):
    _inode_of(_fstat(descriptor)).atime = time_ns()


def listdir(path="."):
    return sorted(_listdir(path))


class SortedEntries:
    """What os.scandir() returns, in an order that does not depend on the kernel."""

    def __init__(self, path="."):
        with _scandir(path) as entries:
            self._entries = iter(sorted(entries, key=attrgetter("name")))

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._entries)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self._entries = iter(())


def flock(file, operation):
    _flock(file, operation)
    process = current()
    _locked_by[file if isinstance(file, int) else file.fileno()] = process
    if process not in _lockers:
        _lockers.add(process)
        process.on_exit.append(lambda: _unlock_all(process))


_lockers = set()


def _unlock_all(process):
    for descriptor, owner in _locked_by.items():
        if owner is process:
            with suppress(OSError):  # It has been closed since.
                _flock(descriptor, fcntl.LOCK_UN)


def control(descriptor, command, argument=0):
    """A lease is refused as the kernel refuses one, but it holds no later writer back."""
    if command != fcntl.F_SETLEASE:
        return _fcntl(descriptor, command, argument)
    number = _fstat(descriptor).st_ino
    if any(number in each.open_for_writing for each in kernel.processes.values()):
        raise BlockingIOError
    return 0
