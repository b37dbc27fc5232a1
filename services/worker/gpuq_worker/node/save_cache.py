"""Keeps jobs' checkpoints and results in the node's cache, so that they are not downloaded again.

Nothing is copied for this. An entry is made of files that were on the disk anyway: a download, the
staging folder of the last capture, or the saved files of an attempt that has ended. While a job
runs, an index in its attempt's folder points at the job's own files.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.local import with_offsets
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.restore import Restore, size_on_disk
from gpuq_sdk.v1.manifest_pb2 import Entry
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import SAVED, Cache, claim_alone
from gpuq_worker.node.pieces import Indexed
from gpuq_worker.node.state_folder import Node

RunRestore = Callable[[Restore], None]


class SaveCache:
    """The cache's entries `saved-JOB-DIGEST`. All its methods block."""

    def __init__(self, node: Node, cache: Cache) -> None:
        self._node, self._cache = node, cache
        self._unchecked: pieces.Unchecked = {}
        """What is known of the files that this process last fetched ahead."""

    def fetch(
        self,
        job_id: int,
        digest: bytes,
        reader: Reader,
        entries: Sequence[Entry],
        run: RunRestore,
        check: Callable[[], None],
        uses: ExitStack | None,
    ) -> Path:
        """Puts these files of a checkpoint in a new entry's folder, and returns that folder.

        An attempt gives `uses`, moves the files out before that closes, and the entry is then
        discarded. Without `uses` the files are being fetched ahead, and stay in the cache.
        """
        cache, is_ahead = self._cache, uses is None
        with cache.building(f"{SAVED}{job_id}", check) as alive, ExitStack() as claim:
            own = cache.entries(f"{SAVED}{job_id}-*")
            local = pieces.search(entries, self._places(job_id, own))
            entry = cache.create(_key(job_id, digest), claim)
            # The index is written first, so that a download that is killed can be taken up again.
            pieces.write_index(entry, digest, entries)
            restore = Restore(reader, entry / "data", entries, lambda count: alive(), local)
            try:
                moved = self.take_over(restore, own)
                cache.recount(entry)
                cache.make_room(max(size_on_disk(entries) - moved, 0), cached=is_ahead)
                (entry / "size").write_text(str(size_on_disk(entries)))
                run(restore)
            finally:
                if is_ahead:
                    self._note_checked(restore)
            self.forget(job_id)
            if uses is None:
                cache.seal_saved(entry)
            else:
                uses.callback(cache.discard, entry)
                uses.push(claim.pop_all())
            return entry / "data"

    def take_over(self, restore: Restore, entries: Sequence[Path]) -> int:
        """Moves files of these entries into a restore's folder, and returns their size."""
        with ExitStack() as claims:
            owned = [entry for entry in entries if claim_alone(entry, claims)]
            moved = pieces.take_over(restore, owned, self._unchecked)
            for entry in owned:
                (entry / "seal").unlink(missing_ok=True)
                self._cache.recount(entry)
        return moved

    def keep_capture(self, job_id: int, digest: bytes, folder: Path, files: list[Entry]) -> None:
        """Moves a staging folder into the cache, if it fits. `files` describe what it holds."""
        with suppress(OSError), ExitStack() as claim:
            if self._fits(files):
                entry = self._cache.create(_key(job_id, digest), claim)
                pieces.write_index(entry, digest, files)
                self._move_in(entry, lambda: folder.rename(entry / "data"), claim)

    def keep_files(self, job_id: int, folder: Path, work: Path) -> None:
        """Moves the files that an attempt's index names into the cache, if they fit.

        Call it once the attempt has no process, and nothing more to upload.
        """
        index = pieces.read_index(folder)
        with suppress(OSError), ExitStack() as claim:
            (folder / pieces.INDEX).unlink()
            if self._fits(index.files):
                entry = self._cache.create(_key(job_id, index.digest), claim)
                pieces.write_index(entry, index.digest, index.files)
                self._move_in(entry, lambda: _move_files(index.files, work, entry / "data"), claim)

    def size_of(self, job_id: int) -> int:
        return self._cache.size_of(f"{SAVED}{job_id}-*")

    def forget(self, job_id: int) -> None:
        """Discards the job's entries that are not in use."""
        for entry in self._cache.entries(f"{SAVED}{job_id}-*"):
            self._cache.discard(entry)

    def _move_in(self, entry: Path, move: Callable[[], object], claim: ExitStack) -> None:
        move()
        self._cache.seal_saved(entry)
        claim.close()  # The new entry must go too, if those that are in use leave it no room.
        self._cache.trim()

    def _fits(self, files: Iterable[Entry]) -> bool:
        return pieces.MIN_BYTES <= sum(file.size for file in files) <= self._cache.limit

    def _places(self, job_id: int, own: list[Path]) -> Iterator[Indexed]:
        """Where to look for a job's pieces, the likeliest first."""
        yield from map(Indexed.in_cache, own)
        # A worker that is dead or frozen has not moved its attempt's files into the cache.
        for folder in self._node.root.glob(f"workers/*/attempts/{job_id}.*"):
            work = folder / "work"
            yield Indexed(folder, work if work.exists() else self._node.jobs / str(job_id))
        yield from (Indexed.in_cache(entry) for entry in self._cache.entries() if entry not in own)

    def _note_checked(self, restore: Restore) -> None:
        """Notes which pieces are in place, so that the attempt that follows need not read them."""
        time.sleep(trees.CLOCK_TICK_NS / 1e9)
        nodes = trees.scan(os.fsencode(restore.folder)).nodes
        self._unchecked = {
            node.settled_stamp(): tuple(
                offset
                for offset, _ in with_offsets(entry)
                if (entry.path, offset) not in restore.in_place
            )
            for entry in restore.entries
            if (node := nodes.get(entry.path)) and node.is_file
        }


def _key(job_id: int, digest: bytes) -> str:
    return f"{SAVED}{job_id}-{digest.hex()}"


def _move_files(files: Iterable[Entry], source: Path, target: Path) -> None:
    """Moves regular files that have no other name, and that are not reached through a symlink.

    Any other might be a file from outside the job's folder, which a later restore would overwrite.
    """
    old, new = os.path.realpath(os.fsencode(source)), os.fsencode(target)

    @cache
    def is_real(folder: bytes) -> bool:
        return os.path.realpath(folder) == folder

    for file in files:
        path = os.path.join(old, file.path)
        with suppress(OSError):
            found = os.lstat(path)
            if (
                stat.S_ISREG(found.st_mode)
                and found.st_nlink == 1
                and is_real(os.path.dirname(path))
            ):
                os.makedirs(os.path.dirname(os.path.join(new, file.path)), exist_ok=True)
                os.rename(path, os.path.join(new, file.path))
