"""Limits the calling thread, and all that it starts, to some paths. It uses Linux's Landlock."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable

from gpuq_worker.keeper.paths import check, libc

MIN_VERSION = 2
"""Version 1 forbids every rename from one folder to another, which trainers need."""
_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 1 << 1, 1 << 2, 1 << 3
_TRUNCATE, _CONNECT_TO_SOCKET = 1 << 14, 1 << 16
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT_TO_SOCKET
_OF_VERSION_2 = (1 << 14) - 1
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_PR_SET_NO_NEW_PRIVS, _CAPABILITIES_VERSION = 38, 0x20080522
_SINCE = {"files": MIN_VERSION, "truncation": 3, "signals": 6, "sockets": 9}


def enforced() -> list[str]:
    """What this kernel can keep from a job."""
    version = libc.syscall(_CREATE, None, ctypes.c_size_t(0), 1)
    return [name for name, since in _SINCE.items() if version >= since]


def restrict(
    readable: Iterable[str], writable: Iterable[str], listable: Iterable[str] = ()
) -> None:
    """A path that does not exist is passed over. The thread also loses root's capabilities."""
    has = enforced()
    everything = _OF_VERSION_2
    everything |= _TRUNCATE if "truncation" in has else 0
    everything |= _CONNECT_TO_SOCKET if "sockets" in has else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if "signals" in has else 0
    settings = struct.pack("=QQQ", everything, 0, scopes)
    ruleset = libc.syscall(_CREATE, settings, ctypes.c_size_t(len(settings)), 0)
    check(ruleset < 0)
    try:
        reading = everything & (_EXECUTE | _READ_FILE | _READ_FOLDER)
        for paths, rights in (
            (readable, reading),
            (writable, everything),
            (listable, _READ_FOLDER),
        ):
            for path in paths:
                _allow(ruleset, path, rights)
        check(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        check(libc.capset(struct.pack("=Ii", _CAPABILITIES_VERSION, 0), bytes(24)))
        check(libc.syscall(_RESTRICT, ruleset, 0))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _OF_FILES
        check(libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0))
    finally:
        os.close(descriptor)
