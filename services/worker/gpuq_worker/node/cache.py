"""A node's cache, which all its workers share: inputs, environments, and jobs' saved files.

Each entry is a folder KEY.RANDOM. An input or an environment is built once. Its file `seal` holds a
hash of every file's inode and times. The files are read-only, but a job that runs as root can still
change them. The hash then differs, and the entry is never handed out again.

Saved files are never handed out whole, so their seal is empty; see save_cache.py.
"""

import ctypes
import errno
import os
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from gpuq_sdk.contract.units import GIB, format_size
from gpuq_sdk.files import try_lock, write_private
from gpuq_sdk.snapshot import tree as trees
from gpuq_worker.node.state_folder import DISK_RESERVE, Node

INPUT = "input-"
SAVED = "saved-"
ENVIRONMENT = "env-"
MAX_SAVED_ENTRIES = 32
# A builder that shows no sign of life for this long is frozen, and is no longer waited for.
STALL_SECONDS = 30
Build = Callable[[Path, Callable[[], None]], None]
"""Fills a folder. It must call its callback often, to show other workers that it is not frozen."""
Suits = Callable[[Path], bool]
"""Tells whether a folder will do, of several that have one key."""


class Cache:
    """An entry is handed out only if it is as it was built, and is never evicted while it is in use."""

    def __init__(self, node: Node, limit: int) -> None:
        self._node, self._folder = node, node.cache
        self._built = 0
        self._grown: set[Path] = set()
        self._counting = threading.Lock()
        self.changes = 0
        """It rises when an entry is handed out or sealed, and the agent then lists the digests again."""
        disk = shutil.disk_usage(node.root).total
        self.limit = limit or disk // 2
        self.margin = min(4 * GIB, disk // 10)
        """Saved files are evicted to keep this much of the disk free."""

    def digests(self) -> list[bytes]:
        """The digests of the cached snapshots, most recently used first."""
        used = {}
        for seal in self._folder.glob("*/seal"):
            if seal.parent.name.startswith((INPUT, SAVED)):
                with suppress(FileNotFoundError):
                    used[bytes.fromhex(seal.parent.stem.rpartition("-")[2])] = seal.stat().st_mtime
        return sorted(used, key=used.__getitem__, reverse=True)

    def entries(self, pattern: str = "*") -> list[Path]:
        """The entries whose keys match a glob pattern, most recently used first."""
        found = (entry for entry in self._folder.glob(f"{pattern}.*") if entry.is_dir())
        return sorted(found, key=_last_use, reverse=True)

    def size_of(self, pattern: str) -> int:
        return sum(map(_size, self.entries(pattern)))

    def copy_locks(self) -> list[int]:
        """New descriptors for the locks with which this process keeps entries from eviction."""
        copies = []
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):  # It has been closed since it was listed.
                file = descriptor.readlink()
                if file.name == "use" and file.parents[1].samefile(self._folder):
                    copies.append(os.dup(int(descriptor.name)))
        return copies

    def get(
        self,
        key: str,
        size: int,
        build: Build,
        check: Callable[[], None],
        uses: ExitStack,
        suits: Suits = lambda folder: True,
    ) -> Path:
        """Returns the entry's folder, which is built if need be, and is not evicted until `uses`
        closes.

        `check` is called during the wait and the build, and may raise an error to call them off.
        """
        if (folder := self.find(key, uses, suits)) is None:
            # If this build breaks off, its entry is freed before the lock, so the next builder can
            # resume it.
            with self.building(key, check) as alive, ExitStack() as claim:
                folder = self.find(key, claim, suits) or self._build(key, size, build, alive, claim)
                uses.push(claim.pop_all())
        self.changes += 1
        return folder

    @contextmanager
    def downloads(self, user_key: str) -> Iterator[Path]:
        """The installers' own download cache, for one confined user or for all admins."""
        with self._open_entry(f"downloads{user_key}") as entry:
            built_before = self._built
            try:
                yield entry / "data"
            finally:
                if self._built != built_before:  # Only a build downloads much.
                    self.recount(entry)

    def of_user(self, user_key: str) -> AbstractContextManager[Path]:
        """A user's GPUQ_CACHE_DIR."""
        return self._filled_by_jobs(f"user{user_key}")

    def bytecode(self, user_key: str) -> AbstractContextManager[Path]:
        """What Python has compiled of the environments' packages."""
        return self._filled_by_jobs(f"bytecode{user_key}")

    @contextmanager
    def _filled_by_jobs(self, key: str) -> Iterator[Path]:
        entry = None
        try:
            with self._open_entry(key) as entry:
                yield entry / "data"
        finally:
            if entry is not None and _has_entries(entry / "data"):
                self._grown.add(entry)
                threading.Thread(target=self._count_grown, daemon=True).start()

    def _count_grown(self) -> None:
        """One thread at a time walks the folders, however quickly jobs end."""
        if self._counting.acquire(blocking=False):
            try:
                with suppress(OSError):
                    while self._grown:
                        began = time.monotonic()
                        self.recount(self._grown.pop())
                        self.trim()
                        time.sleep(10 * (time.monotonic() - began))
            finally:
                self._counting.release()

    @contextmanager
    def _open_entry(self, key: str) -> Iterator[Path]:
        """An entry that its users go on changing. It is evicted whole while not in use."""
        entry = self._folder / f"{key}.0"
        with ExitStack() as use:
            while True:
                with suppress(FileNotFoundError):  # Evicted before it was claimed.
                    entry.mkdir(exist_ok=True)
                    if self._claim(entry, use):
                        break
            (entry / "data").mkdir(exist_ok=True)
            (entry / "seal").touch()  # The seal's mtime records the entry's last use.
            yield entry

    @contextmanager
    def building(self, key: str, check: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Waits until nobody else builds this key, and yields the callback that a Build needs."""
        lock_file = self._folder / f"{key}.lock"
        with ExitStack() as turn:
            give_up_at = time.time() + STALL_SECONDS
            while (lock := try_lock(lock_file)) is None and not _has_stalled(lock_file, give_up_at):
                check()
                time.sleep(0.02)
            if lock is not None:
                turn.callback(os.close, lock)
                turn.callback(lock_file.unlink, missing_ok=True)

            def alive() -> None:
                check()
                lock_file.touch()

            alive()
            yield alive

    def create(self, key: str, uses: ExitStack) -> Path:
        """Returns a new entry with an empty folder `data`. It is not evicted until `uses` closes."""
        while True:
            entry = self._folder / f"{key}.{secrets.token_hex(4)}"
            with suppress(FileNotFoundError):  # Evicted before it was claimed.
                entry.mkdir()
                if self._claim(entry, uses):
                    (entry / "data").mkdir()
                    return entry

    def recount(self, entry: Path) -> None:
        """Records an entry's size after its files have changed."""
        with suppress(OSError):
            (entry / "size").write_text(str(disk_use(entry)))

    def spoil(self, folder: Path) -> None:
        """Has the entry with this folder evicted once nobody uses it."""
        folder.with_name("spoiled").touch()

    def seal_saved(self, entry: Path) -> None:
        """Marks an entry of saved files as complete, so that its digest is reported."""
        self.recount(entry)
        (entry / "seal").touch()
        self.changes += 1

    def give_way(self, free: int, pattern: str = f"{SAVED}*") -> None:
        """Evicts the least recently used of these entries until so many bytes of the disk are free."""
        if self._node.disk_free() < free:
            self._node.empty_trash()
            self._node.delete_kept_folders(free)
            for entry in reversed(self.entries(pattern)):
                if self._node.disk_free() < free:
                    self._evict(entry)

    def make_room(self, size: int, cached: bool = False) -> None:
        """Raises ENOSPC unless `size` more bytes fit on the disk, after evictions if need be.

        With `cached`, the bytes also count towards the cache's limit.
        """
        if cached or self._node.disk_free() < size + DISK_RESERVE:
            self._node.empty_trash()
            self.trim(size, cached)
            self._node.delete_kept_folders(size + DISK_RESERVE)
        if (free := self._node.disk_free()) < size + DISK_RESERVE:
            raise OSError(
                errno.ENOSPC, f"{format_size(size)} are needed, and {format_size(free)} free"
            )

    def trim(self, incoming: int = 0, cached: bool = True) -> None:
        """Evicts every spoiled entry, and then the least recently used until `incoming` more bytes fit.

        An entry that is in use stays. With `cached`, the new bytes count towards the cache's limit.
        """
        for entry in self.entries(f"{SAVED}*")[MAX_SAVED_ENTRIES:]:
            self.discard(entry)
        entries = sorted((_last_use(e), _size(e), e) for e in self._folder.iterdir() if e.is_dir())
        total = sum(size for _, size, _ in entries) + (incoming if cached else 0)
        for _, size, entry in entries:
            fits = total <= self.limit and self._node.disk_free() >= incoming + DISK_RESERVE
            spoiled = (entry / "spoiled").exists()
            if (spoiled or not fits) and self._evict(entry):
                total -= size

    def find(self, key: str, uses: ExitStack, suits: Suits = lambda folder: True) -> Path | None:
        """Returns the entry's folder as get() does, or None if it would have to be built."""
        for seal in self._folder.glob(f"{key}.*/seal"):
            entry = seal.parent
            with ExitStack() as claim, suppress(FileNotFoundError):
                if (lock := try_lock(entry / "use", shared=True)) is None:
                    continue
                claim.callback(os.close, lock)
                if not suits(entry / "data"):
                    continue
                if self._is_as_sealed(entry):
                    os.utime(seal)
                    uses.push(claim.pop_all())
                    return entry / "data"
                seal.rename(entry / "spoiled")
        return None

    def _is_as_sealed(self, entry: Path) -> bool:
        with suppress(FileNotFoundError):  # A power cut may have left a seal on incomplete files.
            if (entry / "unsynced").read_text() != self._node.boot_id:
                return False
        return (entry / "seal").read_text() == _fingerprint(entry)

    def _build(
        self, key: str, size: int, build: Build, alive: Callable[[], None], uses: ExitStack
    ) -> Path:
        entry, bytes_present = self._start(key, uses)
        (entry / "size").write_text(str(bytes_present))
        self.make_room(max(size - bytes_present, 0), cached=True)
        (entry / "size").write_text(str(size))
        self._built += 1
        build(entry / "data", alive)
        root = os.fsencode(entry / "data")
        tree = trees.scan(root)
        for path, node in tree.nodes.items():
            if not stat.S_ISLNK(node.mode) and node.mode & 0o7222:
                os.chmod(os.path.join(root, path), node.mode & 0o555)
        os.chmod(root, 0o555)
        write_private(entry / "unsynced", self._node.boot_id)
        # File times are coarse. After one tick, any write changes a time that the seal has recorded.
        time.sleep(trees.CLOCK_TICK_NS / 1e9)
        (entry / "size").write_text(str(tree.size))
        write_private(entry / "seal", _fingerprint(entry, tree))
        threading.Thread(target=_sync, args=[entry], daemon=True).start()
        self.trim()
        return entry / "data"

    def _start(self, key: str, uses: ExitStack) -> tuple[Path, int]:
        """Returns a folder to build in, and how many bytes it already holds.

        An input whose download was interrupted goes on in its old folder.
        """
        broken_off = (e for e in self._folder.glob(f"{key}.*/") if key.startswith(INPUT))
        for entry in broken_off:
            with suppress(FileNotFoundError):
                untouched = {"seal", "spoiled"}.isdisjoint(os.listdir(entry))
                lock = try_lock(entry / "use") if untouched and (entry / "data").exists() else None
                if lock is not None:
                    os.close(lock)
                    is_unfinished = os.stat(entry / "data").st_mode & stat.S_IWUSR
                    if is_unfinished and self._claim(entry, uses):
                        return entry, trees.scan(os.fsencode(entry / "data")).size
        return self.create(key, uses), 0

    @staticmethod
    def _claim(entry: Path, uses: ExitStack) -> bool:
        if (lock := try_lock(entry / "use", shared=True)) is None:
            return False
        uses.callback(os.close, lock)
        return entry.exists()

    def discard(self, entry: Path) -> bool:
        """Moves an entry to the trash, unless it is in use. Returns whether it did."""
        with ExitStack() as alone, suppress(FileNotFoundError):
            if claim_alone(entry, alone):
                entry.rename(self._node.trash / entry.name)
                return True
        return False

    def _evict(self, entry: Path) -> bool:
        if is_evicted := self.discard(entry):
            self._node.empty_trash()
        return is_evicted


def claim_alone(entry: Path, uses: ExitStack) -> bool:
    """Keeps everyone else from using or evicting an entry. Returns False if it is in use, or gone."""
    with suppress(FileNotFoundError):
        if (lock := try_lock(entry / "use")) is not None:
            uses.callback(os.close, lock)
            return True
    return False


def _fingerprint(entry: Path, tree: trees.Tree | None = None) -> str:
    """`tree` is a scan from before the files were made read-only.

    An environment's files are hard links. Their ctime changes whenever another environment links them,
    so it does not count.
    """
    is_linked = entry.name.startswith(ENVIRONMENT)
    if tree is None or not is_linked:
        tree = trees.scan(os.fsencode(entry / "data"), _is_sealed)
    hasher = blake3()
    for path, node in tree.nodes.items():
        if not is_linked:
            hasher.update(
                b"%s\0%d\0" % (path, node.mode if stat.S_ISDIR(node.mode) else node.stamp)
            )
        elif b"__pycache__" not in path:
            marks = (0, 0) if stat.S_ISDIR(node.mode) else (node.size, node.mtime_ns)
            hasher.update(b"%s\0%d %d %d\0" % (path, node.inode, *marks))
    return hasher.hexdigest()


def _is_sealed(path: bytes, is_folder: bool) -> bool:
    """Python writes __pycache__ by itself, and checks it against the sources."""
    return not path.endswith(b"__pycache__")


def _sync(entry: Path) -> None:
    """This runs beside the job, which need not wait for the disk."""
    with suppress(OSError):
        sync_disk(os.fsencode(entry))
        (entry / "unsynced").unlink()


def sync_disk(folder: bytes) -> None:
    """Flushes all files of the folder's file system to disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        ctypes.CDLL(None).syncfs(descriptor)
    finally:
        os.close(descriptor)


def _has_stalled(lock_file: Path, not_before: float) -> bool:
    try:
        return time.time() > max(lock_file.stat().st_mtime + STALL_SECONDS, not_before)
    except FileNotFoundError:
        return False


def disk_use(folder: Path, since: float = 0) -> int:
    """The size of a folder's files that have changed since then, less those that go meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                found = os.lstat(os.path.join(parent, name))
                total += found.st_size if found.st_ctime >= since else 0
    return total


def _has_entries(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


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
