"""Runs a command as on a kernel without Landlock, by failing its first system call."""

import ctypes
import errno
import os
import struct
import sys

LOAD_NUMBER, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
CREATE_RULESET, FAIL, ALLOW = 444, 0x50000, 0x7FFF0000
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2

if __name__ == "__main__":
    steps = [
        (LOAD_NUMBER, 0, 0, 0),
        (IF_EQUAL, 0, 1, CREATE_RULESET),
        (RETURN, 0, 0, FAIL | errno.ENOSYS),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None)
    assert libc.prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
    os.execv(sys.argv[1], sys.argv[1:])
