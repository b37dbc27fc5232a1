"""File operations that need more care than the standard library gives them."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Windows, where people only submit and fetch, lacks O_NOFOLLOW and O_NONBLOCK, and needs O_BINARY.
NO_FOLLOW, NO_BLOCK, BINARY = (
    getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
)
_FICLONE = 0x40049409


def write_private(path: Path, content: bytes | str) -> None:
    """Replaces a file whole or not at all, readable by its owner alone."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with open(
        os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | BINARY, 0o600), "wb"
    ) as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def remove_tree(path: Path | str | bytes) -> None:
    """Removes whatever is at `path`, read-only folders included, and follows no symlink."""
    path = os.fsdecode(path)
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        shutil.rmtree(path)
    except FileNotFoundError:
        return
    except (PermissionError, RecursionError):
        _remove_flat(path)


def _remove_flat(root: str) -> None:
    """Moves each folder up to the root before it is emptied, so that no depth is too great."""
    os.chmod(root, 0o700)
    folders = [root]
    while folders:
        folder = folders.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, 0o700)
                folders.append(os.path.join(root, os.urandom(8).hex()))
                os.rename(entry.path, folders[-1])
            else:
                os.unlink(entry.path)
        if folder != root:
            os.rmdir(folder)
    os.rmdir(root)


def reserve(descriptor: int, size: int) -> None:
    """Gives a large file all its blocks at once, which makes writing it about a tenth quicker."""
    if size >= 1 << 23 and hasattr(os, "posix_fallocate"):
        with suppress(OSError):  # If the disk is full, the writes say so.
            os.posix_fallocate(descriptor, 0, size)


def clone(source: int, target: int) -> bool:
    """Makes `target` share the blocks of `source` (a reflink), if the file system can do that."""
    import fcntl

    try:
        fcntl.ioctl(target, _FICLONE, source)
    except OSError:
        return False
    return True


def data_spans(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each part that is not a hole. It moves the file's position."""
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno != errno.ENXIO:  # ENXIO means that only a hole is left.
                yield end, size
            return
        if start < end:
            yield start, end


def try_lock(path: Path, shared: bool = False) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another holds it."""
    import fcntl  # Imported here, since Windows clients load this module and have no fcntl.

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
