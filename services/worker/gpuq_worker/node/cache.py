"""A node's inputs and environments: built once for all its workers, bounded, and checked for use.

Each entry is a folder KEY.RANDOM. Its seal records every file's inode and times, so an entry that
a job has altered, which a job running as root can, is never given to another.
"""

import ctypes
import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from gpuq_sdk.files import try_lock, write_private
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.units import format_size
from gpuq_worker.node.state_folder import DISK_RESERVE, Node

INPUT = "input-"
DOWNLOADS = "downloads.0"
# A builder that shows no sign of life for this long is frozen, and is no longer waited for.
STALL_SECONDS = 30
Build = Callable[[Path, Callable[[], None]], None]
"""Fills a folder, and calls the function often while it does."""


class Cache:
    """An entry is handed out only if it is as it was built, and is never evicted while it is in use."""

    def __init__(self, node: Node, limit: int) -> None:
        self._node, self._folder = node, node.cache
        self.handed_out = self._built = 0
        self._limit = limit or shutil.disk_usage(node.root).total // 2

    def inputs(self) -> list[bytes]:
        """The digests of the cached inputs, most recently used first."""
        used = {}
        for seal in self._folder.glob(f"{INPUT}*/seal"):
            with suppress(FileNotFoundError):
                used[bytes.fromhex(seal.parent.stem.removeprefix(INPUT))] = seal.stat().st_mtime
        return sorted(used, key=used.__getitem__, reverse=True)

    def get(
        self, key: str, size: int, build: Build, check: Callable[[], None], uses: ExitStack
    ) -> Path:
        """The entry's folder, safe from eviction until `uses` closes. `check` raises to give up."""
        folder = self.find(key, uses) or self._build_once(key, size, build, check, uses)
        self.handed_out += 1
        return folder

    @contextmanager
    def downloads(self) -> Iterator[Path]:
        """The installers' own download cache. It is one entry, evicted whole while not in use."""
        entry = self._folder / DOWNLOADS
        with ExitStack() as use:
            while True:
                with suppress(FileNotFoundError):  # Evicted before it was claimed.
                    entry.mkdir(exist_ok=True)
                    if self._claim(entry, use):
                        break
            (entry / "seal").touch()  # Its time is that of the entry's last use.
            built_before = self._built
            try:
                yield entry / "data"
            finally:
                if self._built != built_before:  # Little is downloaded for anything but a build.
                    with suppress(OSError):
                        (entry / "size").write_text(str(_disk_use(entry)))

    def _build_once(
        self, key: str, size: int, build: Build, check: Callable[[], None], uses: ExitStack
    ) -> Path:
        turn = self._folder / f"{key}.lock"
        with ExitStack() as building:
            give_up_at = time.time() + STALL_SECONDS
            while (lock := try_lock(turn)) is None and not _has_stalled(turn, give_up_at):
                check()
                time.sleep(0.05)
            if lock is not None:
                building.callback(os.close, lock)

            def alive() -> None:
                check()
                turn.touch()

            alive()
            # If this build breaks off, its entry is freed before the lock, so the next builder can resume it.
            with ExitStack() as claim:
                folder = self.find(key, claim) or self._build(key, size, build, alive, claim)
                uses.push(claim.pop_all())
                return folder

    def make_room(self, size: int, cached: bool = False) -> None:
        """Raises ENOSPC unless `size` more bytes fit on the disk, after evictions if need be."""
        if cached or self._node.disk_free() < size + DISK_RESERVE:
            self._node.empty_trash()
            self.trim(size, cached)
        if (free := self._node.disk_free()) < size + DISK_RESERVE:
            raise OSError(
                errno.ENOSPC, f"{format_size(size)} are needed, and {format_size(free)} free"
            )

    def trim(self, incoming: int = 0, cached: bool = True) -> None:
        """Evicts what is not in use, oldest first, until `incoming` more bytes fit."""
        entries = sorted((_last_use(e), _size(e), e) for e in self._folder.iterdir() if e.is_dir())
        total = sum(size for _, size, _ in entries) + (incoming if cached else 0)
        for _, size, entry in entries:
            room = total <= self._limit and self._node.disk_free() >= incoming + DISK_RESERVE
            spoiled = (entry / "spoiled").exists()
            if (spoiled or not room) and self._evict(entry):
                total -= size

    def find(self, key: str, uses: ExitStack) -> Path | None:
        """As `get`, but it builds nothing."""
        for seal in self._folder.glob(f"{key}.*/seal"):
            entry = seal.parent
            with ExitStack() as claim, suppress(FileNotFoundError):
                if (lock := try_lock(entry / "use", shared=True)) is None:
                    continue
                claim.callback(os.close, lock)
                if seal.read_text() == _fingerprint(entry / "data"):
                    os.utime(seal)
                    uses.push(claim.pop_all())
                    return entry / "data"
                seal.rename(entry / "spoiled")
        return None

    def _build(
        self, key: str, size: int, build: Build, alive: Callable[[], None], uses: ExitStack
    ) -> Path:
        entry, had = self._start(key, uses)
        (entry / "size").write_text(str(had))
        self.make_room(max(size - had, 0), cached=True)
        (entry / "size").write_text(str(size))
        self._built += 1
        build(entry / "data", alive)
        root = os.fsencode(entry / "data")
        tree = trees.scan(root)
        for path, node in tree.nodes.items():
            if not stat.S_ISLNK(node.mode):
                os.chmod(os.path.join(root, path), node.mode & 0o555)
        os.chmod(root, 0o555)
        _sync(root)
        # File times are coarse. After one tick, any write changes a time that the seal has recorded.
        time.sleep(trees.CLOCK_TICK_NS / 1e9)
        (entry / "size").write_text(str(tree.size))
        write_private(entry / "seal", _fingerprint(entry / "data"))
        self.trim()
        return entry / "data"

    def _start(self, key: str, uses: ExitStack) -> tuple[Path, int]:
        """A folder to build in, and the bytes that it has: an input goes on where it broke off."""
        broken_off = (e for e in self._folder.glob(f"{key}.*/") if key.startswith(INPUT))
        for entry in broken_off:
            with suppress(FileNotFoundError):
                untouched = {"seal", "spoiled"}.isdisjoint(os.listdir(entry))
                lock = try_lock(entry / "use") if untouched and (entry / "data").exists() else None
                if lock is not None:
                    os.close(lock)
                    if os.stat(entry / "data").st_mode & 0o200 and self._claim(entry, uses):
                        return entry, trees.scan(os.fsencode(entry / "data")).size
        while True:
            entry = self._folder / f"{key}.{secrets.token_hex(4)}"
            with suppress(FileNotFoundError):  # Evicted before it was claimed.
                entry.mkdir()
                if self._claim(entry, uses):
                    (entry / "data").mkdir()
                    return entry, 0

    @staticmethod
    def _claim(entry: Path, uses: ExitStack) -> bool:
        if (lock := try_lock(entry / "use", shared=True)) is None:
            return False
        uses.callback(os.close, lock)
        return entry.exists()

    def _evict(self, entry: Path) -> bool:
        doomed = self._node.trash / entry.name
        try:
            if (lock := try_lock(entry / "use")) is None:
                return False
            try:
                entry.rename(doomed)
            finally:
                os.close(lock)
        except FileNotFoundError:
            return False
        (self._folder / f"{entry.stem}.lock").unlink(missing_ok=True)
        self._node.empty_trash()
        return True


def _fingerprint(folder: Path) -> str:
    # Python writes these by itself when it can. It checks them against their sources.
    tree = trees.scan(
        os.fsencode(folder), lambda path, is_folder: not path.endswith(b"__pycache__")
    )
    hasher = blake3()
    for path, node in tree.nodes.items():
        hasher.update(b"%s\0%d\0" % (path, node.mode if stat.S_ISDIR(node.mode) else node.stamp))
    return hasher.hexdigest()


def _sync(folder: bytes) -> None:
    """A seal that outlives a power cut must not vouch for bytes that did not."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        ctypes.CDLL(None).syncfs(descriptor)
    finally:
        os.close(descriptor)


def _has_stalled(turn: Path, not_before: float) -> bool:
    try:
        return time.time() > max(turn.stat().st_mtime + STALL_SECONDS, not_before)
    except FileNotFoundError:
        return False


def _disk_use(folder: Path) -> int:
    """Of a folder that other installers may be changing."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _size(entry: Path) -> int:
    try:
        return int((entry / "size").read_text())
    except (FileNotFoundError, ValueError):
        return 0


def _last_use(entry: Path) -> float:
    try:
        return (entry / "seal").stat().st_mtime
    except FileNotFoundError:
        return 0
