"""Scans a folder, and feeds it to a writer."""

import errno
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from blake3 import blake3

from gpuq_sdk.files import BINARY, NO_BLOCK, NO_FOLLOW
from gpuq_sdk.snapshot import cuts
from gpuq_sdk.snapshot.manifest import check_count
from gpuq_sdk.snapshot.writer import Writer
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_FOLDER, ENTRY_KIND_SYMLINK, Entry

# File times come from a coarse clock: a second write within one tick leaves them as they are.
CLOCK_TICK_NS = 20_000_000
IsAllowed = Callable[[bytes], bool]
"""Tells whether what a path leads to may be read."""
_KINDS = {
    stat.S_IFREG: ENTRY_KIND_FILE,
    stat.S_IFDIR: ENTRY_KIND_FOLDER,
    stat.S_IFLNK: ENTRY_KIND_SYMLINK,
}


class FileStat(NamedTuple):
    """What stat tells of a path. Two are equal if nothing has changed in between."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    target: bytes = b""

    @classmethod
    def of(cls, path: bytes | int, folder: int | None = None) -> "FileStat":
        if isinstance(path, int):
            found = os.fstat(path)
        else:
            found = os.stat(path, dir_fd=folder, follow_symlinks=False)
        is_link = stat.S_ISLNK(found.st_mode) and isinstance(path, bytes)
        target = os.readlink(path, dir_fd=folder) if is_link and isinstance(path, bytes) else b""
        size = found.st_size if stat.S_ISREG(found.st_mode) else 0
        return cls(found.st_mode, size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino, target)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def stamp(self) -> int:
        return int.from_bytes(blake3(b"%d %d %d %d %d" % self[:5]).digest(8)) or 1

    def settled_stamp(self) -> int:
        """Returns the stamp, or 0 if the file is so new that a write might leave the stamp as it
        is.

        Call it before reading the file.
        """
        # A time of whole seconds suggests a file system whose clock is far coarser.
        tick = CLOCK_TICK_NS if self.ctime_ns % 10**9 else 2 * 10**9
        return self.stamp if abs(time.time_ns() - self.ctime_ns) > tick else 0

    def entry(self, path: bytes, stamp: int = 0) -> Entry:
        return Entry(
            path=path,
            kind=_KINDS[stat.S_IFMT(self.mode)],
            mode=self.mode & 0o777,
            mtime_ns=self.mtime_ns,
            target=self.target,
            stamp=stamp,
        )


@dataclass
class Tree:
    """The result of scanning a folder."""

    nodes: dict[bytes, FileStat] = field(default_factory=dict)
    """Each entry by its relative path. An entry always comes after its folder."""
    skipped: list[bytes] = field(default_factory=list)
    """Sockets, FIFOs and devices."""
    deleted: list[bytes] = field(default_factory=list)
    """The paths that a job's folder had before the job ran, and that the job has deleted."""
    sources: dict[bytes, bytes] = field(default_factory=dict)
    """The real paths of the files that stand in for symlinks."""

    @property
    def size(self) -> int:
        return sum(node.size for node in self.nodes.values())


def look_up(root: bytes, path: bytes) -> FileStat | None:
    try:
        return FileStat.of(root + b"/" + path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def scan(root: bytes, keep: Callable[[bytes, bool], bool] | None = None) -> Tree:
    """Follows no symlink below the root. What vanishes meanwhile is left out."""
    tree, folders = Tree(), [b""]
    while folders:
        folder = folders.pop()
        try:
            names = sorted(os.listdir(os.path.join(root, folder)))
        except (FileNotFoundError, NotADirectoryError):
            continue
        for relative in (folder + name for name in names):
            try:
                node = FileStat.of(root + b"/" + relative)
            except (FileNotFoundError, NotADirectoryError):
                continue
            is_folder = stat.S_ISDIR(node.mode)
            if keep is not None and not keep(relative, is_folder):
                continue
            if stat.S_IFMT(node.mode) not in _KINDS:
                tree.skipped.append(relative)
                continue
            tree.nodes[relative] = node
            if is_folder:
                folders.append(relative + b"/")
        check_count(len(tree.nodes))
    return tree


def open_file(path: bytes) -> IO[bytes]:
    """Neither follows a symlink nor hangs on a FIFO that has taken a file's place.

    It leaves the access time alone, since that tells whether a job has read its checkpoint.
    """
    flags = os.O_RDONLY | NO_FOLLOW | NO_BLOCK | BINARY
    try:
        descriptor = os.open(path, flags | getattr(os, "O_NOATIME", 0))
    except PermissionError:  # Only a file's owner may use O_NOATIME.
        descriptor = os.open(path, flags)
    return open(descriptor, "rb", buffering=0)


def is_any(path: bytes) -> bool:
    return True


def check_source(file: IO[bytes], is_allowed: IsAllowed) -> None:
    """Asks about the open file itself, since a folder on its path may have become a link meanwhile."""
    if not is_allowed(b"/proc/self/fd/%d" % file.fileno()):
        file.close()
        raise FileNotFoundError(errno.ENOENT, "it lies outside the folder")


def write(
    root: bytes, tree: Tree, writer: Writer, rename: str = "", is_allowed: IsAllowed = is_any
) -> list[bytes]:
    """Adds a tree as it is now. Returns the files that changed while they were being read."""
    changed = []
    for relative, node in tree.nodes.items():
        name = rename.encode() or relative
        if not node.is_file:
            writer.add(node.entry(name))
        elif not writer.reuse(name, node.stamp):
            try:
                file = open_file(tree.sources.get(relative) or os.path.join(root, relative))
                check_source(file, is_allowed)
            except FileNotFoundError:
                changed.append(relative)
                continue
            with file:
                before = FileStat.of(file.fileno())
                entry = before.entry(name, before.settled_stamp())
                writer.add_file(entry, file, cuts.pieces(file, before.size))
                if FileStat.of(file.fileno()) != before:
                    changed.append(relative)
    return changed
