"""Confines a command of a user who is no admin, between its fork and its exec.

Landlock decides what it can open. Where the node allows a mount namespace, the job also gets a /tmp,
a /dev/shm and terminals of its own, and all else is read-only, which stops chmod and utime too.

Run as a program, this starts one such command for the agent, which cannot do so between a fork and an
exec, since it has threads.
"""

import ctypes
import json
import os
import struct
import sys
from dataclasses import dataclass, field

from gpuq_worker.keeper import landlock
from gpuq_worker.keeper.paths import BIND, check, libc, mount, show, unshare

_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
# Root may write to these even without capabilities. CUDA needs the rest of /proc to be writable.
_KERNELS_OWN = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs")


@dataclass(frozen=True)
class Confinement:
    """All that a command may reach."""

    readable: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    """Devices and sockets, which it may use although their mounts are read-only."""
    has_namespace: bool = False
    tmp: str = ""
    """The folder that is its /tmp in that namespace, if any."""


def enter(confinement: Confinement | None, folder: str, paths: list[str], beside: str) -> None:
    """The last three arguments are for show(), if there are any paths."""
    has_mounts = confinement is not None and confinement.has_namespace
    if paths or has_mounts:
        unshare()
    if confinement is not None and confinement.tmp:
        mount(confinement.tmp, "/tmp", BIND)
    if paths:
        show(folder, paths, beside)
    if confinement is None:
        return
    here = os.getcwd()
    writable = [*confinement.writable, here, "/dev/shm", *(["/tmp"] if confinement.tmp else [])]
    if has_mounts:
        _make_read_only_but(writable)
        os.chdir(here)
    terminal = ["/proc/self/fd/0"] if os.isatty(0) else []
    devices = [*confinement.devices, *terminal, "/proc"]
    landlock.restrict(confinement.readable, [*writable, *devices])


def _make_read_only_but(writable: list[str]) -> None:
    check(libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), _shared_memory_size()))
    check(libc.mount(b"devpts", b"/dev/pts", b"devpts", ctypes.c_ulong(0), b"ptmxmode=666"))
    present = list(filter(os.path.exists, writable))
    for path in (*present, *filter(os.path.exists, _KERNELS_OWN)):
        mount(path, path, BIND)
    _change_mount("/", _AT_RECURSIVE, add=_READ_ONLY)
    for path in (*present, "/proc"):
        _change_mount(path, 0, clear=_READ_ONLY)


def _shared_memory_size() -> bytes:
    found = os.statvfs("/dev/shm")
    return b"size=%d" % (found.f_blocks * found.f_frsize)


def _change_mount(path: str, flags: int, add: int = 0, clear: int = 0) -> None:
    change = struct.pack("=QQQQ", add, clear, 0, 0)
    size = ctypes.c_size_t(len(change))
    check(libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, change, size))


if __name__ == "__main__":
    order = json.load(sys.stdin)
    os.chdir(order["folder"])
    enter(Confinement(**order["confinement"]), os.getcwd(), [], "")
    os.execve(order["command"][0], order["command"], order["env"])
