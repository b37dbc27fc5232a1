"""Makes storable what a job has left in a form that no snapshot can hold. Its processes have gone."""

import os
import stat
from contextlib import suppress

from gpuq_sdk.snapshot.layout import OUTPUT
from gpuq_worker.checkpoint.written import TOO_LONG, UNREADABLE, Written

SHORTENED = b"too-long"
MAX_ROUNDS = 100


def make_storable(root: bytes, written: Written) -> list[str]:
    """Lets the worker read every file of its own, and moves up those whose paths are too long.

    Returns the notes for the job's status.
    """
    moved = 0
    with suppress(OSError):
        _move_into_folder(root + b"/" + OUTPUT)
    for _ in range(MAX_ROUNDS):
        written.sweep()
        is_repaired = False
        for path, reason in list(written.unstorable.items()):
            with suppress(OSError):
                if reason == UNREADABLE:
                    is_repaired |= _allow_reading(root, path)
                elif reason == TOO_LONG:
                    # The job may have put a link where that folder is to be.
                    joint = b"-" if os.path.islink(root + b"/" + SHORTENED) else b"/"
                    folder = root + b"/" + SHORTENED + joint + os.urandom(4).hex().encode()
                    os.makedirs(folder)
                    os.rename(root + b"/" + path, folder + b"/" + os.path.basename(path))
                    moved = moved + 1
                    is_repaired = True
        if not is_repaired:
            break
        written.select(written.selection)
    return [f"what had too long a path is kept under {SHORTENED.decode()}/"] if moved else []


def _move_into_folder(output: bytes) -> None:
    """A snapshot's top is output/, so a file that has taken that name goes into such a folder."""
    if stat.S_ISREG(os.lstat(output).st_mode):
        os.rename(output, aside := output + b"." + os.urandom(8).hex().encode())
        os.mkdir(output)
        os.rename(aside, output + b"/" + OUTPUT)


def _allow_reading(root: bytes, path: bytes) -> bool:
    has_changed = False
    for place in (root + b"/" + os.path.dirname(path), root + b"/" + path):
        mode = os.lstat(place).st_mode
        needed = stat.S_IRUSR | (stat.S_IXUSR if stat.S_ISDIR(mode) else 0)
        if mode & needed != needed:
            os.chmod(place, mode | needed)
            has_changed = True
    return has_changed
