"""Copies the saved files that have changed to a staging folder, and makes sure that the copy is whole."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import StateError
from gpuq_sdk.files import clone, data_spans, remove_tree, reserve, try_lock
from gpuq_sdk.snapshot import cuts
from gpuq_sdk.snapshot.layout import home_of
from gpuq_sdk.snapshot.tree import FileStat, IsAllowed, Tree, check_source, is_any, open_file
from gpuq_sdk.snapshot.writer import Writer
from gpuq_sdk.v1.manifest_pb2 import Entry, Manifest
from gpuq_worker.checkpoint.capture.watch import Watch, differences
from gpuq_worker.checkpoint.capture.writers import Writers
from gpuq_worker.checkpoint.kinds import SAVED, FileKind
from gpuq_worker.threads import lower_priority

SPOILED_BEFORE_HOLDING = 3
MAX_HELD = 500
COPY_THREADS = 4
MISSED_BEFORE_ANY_MOMENT = 8
OPEN_FILE_TRIES = 4
BUSY_FILE_TRIES = 500


class Deferred(Exception):
    """No whole copy can be had right now. The text says why."""


@dataclass(frozen=True)
class Copy:
    """One file as it was captured, and where its bytes lie in the staging folder."""

    node: FileStat
    stamp: int
    was_open: bool
    file: Path
    offset: int
    size: int


@dataclass
class Staged:
    """A capture that waits in its staging folder to be uploaded."""

    folder: Path
    tree: Tree = field(default_factory=Tree)
    copies: dict[bytes, Copy] = field(default_factory=dict)
    """The files that were copied. All others are unchanged since the previous capture."""
    round: int = 0
    """The round that it was staged for, which is 0 on a node that is alone."""

    def write(self, writer: Writer) -> None:
        with ExitStack() as stack:
            shared = stack.enter_context((self.folder / "small").open("rb"))
            for path, node in self.tree.nodes.items():
                if not node.is_file:
                    writer.add(node.entry(path))
                elif (copy := self.copies.get(path)) is not None:
                    entry = copy.node.entry(path, copy.stamp)
                    entry.was_open = copy.was_open
                    if copy.file.name == "small":
                        shared.seek(copy.offset)
                        writer.add_file(entry, shared, cuts.fixed(copy.size))
                    else:
                        with copy.file.open("rb", buffering=0) as file:
                            writer.add_file(entry, file, cuts.pieces(file, copy.size))
                elif not writer.reuse(path, node.stamp):
                    raise StateError("the checkpoint before this one cannot be built upon")

    def describe(self, manifest: Manifest) -> list[Entry]:
        """The staging folder's files with their pieces, given the manifest that write() led to."""
        stored = {home_of(entry): entry for entry in manifest.entries}
        files: dict[Path, Entry] = {}
        for path, copy in sorted(self.copies.items(), key=lambda item: item[1].offset):
            if path in stored:
                file = files.setdefault(copy.file, Entry(path=os.fsencode(copy.file.name)))
                if copy.offset > file.size:  # A copy that was made again has left a gap.
                    file.pieces.add(size=copy.offset - file.size)
                file.pieces.extend(stored[path].pieces)
                file.size = copy.offset + copy.size
        return list(files.values())


class Stager:
    """Makes captures. Each has every saved file exactly as one poll of the watch saw it, or is deferred."""

    def __init__(
        self,
        watch: Watch,
        writers: Writers,
        folder: Path,
        save_lock: Path,
        make_room: Callable[[int], None],
        is_own: IsAllowed = is_any,
    ) -> None:
        self._is_own = is_own
        self._watch = watch
        self._writers = writers
        self._folder = folder
        self._save_lock = save_lock
        self._make_room = make_room
        self._names = itertools.count()
        self._spoiled = self._missed = 0
        self._last = watch.last
        self.repack: set[bytes] = set()
        """Unchanged files to copy all the same, so that the packs which hold them can be freed."""
        self.is_urgent = False
        """The job is about to be stopped, so copying no longer yields to it."""

    @property
    def has_news(self) -> bool:
        """Whether the last poll found anything to capture. Folders alone are never a checkpoint."""
        tree = self._watch.tree
        news = not self._last.is_sure or bool(differences(self._last.tree, tree))
        return news and any(node.is_file or node.target for node in tree.nodes.values())

    def accept(self, staged: Staged) -> None:
        """Makes this capture, which will be uploaded, the base of the next one."""
        last, copies = self._last, staged.copies
        files = {path: node for path, node in staged.tree.nodes.items() if node.is_file}
        last.tree = staged.tree
        last.stamps = {p: copies[p].stamp if p in copies else n.stamp for p, n in files.items()}
        last.is_sure = all(copy.stamp or copy.was_open for copy in copies.values())

    def is_locked(self) -> bool:
        if (save_lock := try_lock(self._save_lock)) is not None:
            os.close(save_lock)
        return save_lock is None

    def take(self) -> Staged:
        """Call it right after a poll that found nothing in the way."""
        if (save_lock := try_lock(self._save_lock)) is None:
            raise Deferred("the job holds GPUQ_SAVE_LOCK")
        staged = Staged(self._folder / f"staging-{next(self._names)}")
        with ExitStack() as stack, ExitStack() as on_failure:
            stack.callback(os.close, save_lock)
            on_failure.callback(remove_tree, staged.folder)
            staged.folder.mkdir()
            small = stack.enter_context((staged.folder / "small").open("wb"))
            try:
                self._copy_all(staged, small, stack)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise Deferred("its saved files keep changing") from None
            small.flush()
            on_failure.pop_all()
        self._spoiled = self._missed = 0
        return staged

    def _copy_all(self, staged: Staged, small: IO[bytes], stack: ExitStack) -> None:
        """Gets each saved file exactly as the last poll saw it, which was a moment between saves."""
        watch, nodes = self._watch, self._watch.tree.nodes
        staged.tree = Tree(dict(nodes), deleted=watch.tree.deleted)
        repack = self.repack - watch.left_out.keys() - watch.bulk.files.keys()
        wanted = {
            path: watch.kind(path, node)
            for path, node in nodes.items()
            if node.is_file and (self._last.stamps.get(path) != node.stamp or path in repack)
            if self._last.bulk.get(path) != node
        }
        sizes = [_size_on_disk(watch.root + b"/" + path, nodes[path]) for path in wanted]
        # Room for the largest file once more, which the job's next save may need before it frees any.
        self._make_room(sum(sizes) + max(sizes, default=0))
        # Copy the newest files first, since they are the likeliest to change again.
        saved = sorted((p for p in wanted if wanted[p] in SAVED), key=lambda p: -nodes[p].ctime_ns)
        large = [path for path in saved if nodes[path].size > MIB]

        # Holding a lease makes the job's next save wait, so that is done only after several spoiled copies.
        insist = self._spoiled >= SPOILED_BEFORE_HOLDING
        to_hold = [path for path in large if insist or not nodes[path].settled_stamp()][:MAX_HELD]
        with ExitStack() as moment:
            (stack if to_hold else moment).enter_context(self._writers.job_paused())
            held = {path: stack.enter_context(self._open_closed(path)) for path in to_hold}
            self._missed += 1
            for path in saved:
                if nodes[path].size <= MIB:
                    self._copy_small(staged, small, path)
            self._missed -= 1
        self._spoiled += 1

        def copy_large(path: bytes) -> None:
            with held.get(path) or open_file(watch.root + b"/" + path) as file:
                self._copy(staged, small, path, file)
                with self._writers.job_paused():
                    closed = path in held or self._writers.exclude(file.fileno())
                    if not (closed and _is_same_content(FileStat.of(file.fileno()), nodes[path])):
                        raise Deferred(f"{os.fsdecode(path)!r} changed while it was being copied")

        # A copy that the job may be waiting for keeps the normal priority.
        start = None if self.is_urgent or to_hold else lower_priority
        count = COPY_THREADS if self._writers.has_leases else 1
        with ThreadPoolExecutor(count, initializer=start) as threads:
            list(threads.map(copy_large, large))
        if not insist:
            self._check_that_no_save_goes_on()
        for path in wanted.keys() - {*saved}:
            self._copy_as_it_is(staged, small, path, wanted[path])

    def _copy_small(self, staged: Staged, small: IO[bytes], path: bytes) -> None:
        # A file that changes faster than a scan is never as the poll saw it. Take any whole version.
        any_moment = self._missed > MISSED_BEFORE_ANY_MOMENT and self._watch.is_rewritten_often(
            path
        )
        for _ in range(BUSY_FILE_TRIES if any_moment else 0):
            try:
                with self._open_closed(path) as file:
                    return self._copy(staged, small, path, file)
            except FileNotFoundError:
                del staged.tree.nodes[path]
                return None
            except Deferred:
                time.sleep(0.0005)
        with self._open_closed(path) as file:
            if not _is_same_content(FileStat.of(file.fileno()), staged.tree.nodes[path]):
                raise Deferred(f"{os.fsdecode(path)!r} keeps changing")
            return self._copy(staged, small, path, file)

    def _check_that_no_save_goes_on(self) -> None:
        """Defers the capture if a saved file changed during the copy.

        The change may belong to the same save, if that paused for longer than the quiet period.
        """
        watch = self._watch
        tree = self._watch.scan()
        nodes = watch.tree.nodes | tree.nodes
        for path in differences(watch.tree, tree):
            if watch.kind(path, nodes[path]) in SAVED and not watch.is_rewritten_often(path):
                raise Deferred("a save began while the last one was being copied")

    def _copy_as_it_is(self, staged: Staged, small: IO[bytes], path: bytes, kind: FileKind) -> None:
        """Copies a log or an always-open file. A write during the copy does not defer the capture."""
        try:
            with open_file(self._watch.root + b"/" + path) as file:
                was_open = kind is FileKind.OPEN and not self._writers.exclude(file.fileno())
                for _ in range(OPEN_FILE_TRIES if was_open else 1):
                    self._copy(staged, small, path, file, was_open)
                    if FileStat.of(file.fileno()) == staged.copies[path].node:
                        break
        except FileNotFoundError:
            del staged.tree.nodes[path]

    def _open_closed(self, path: bytes) -> IO[bytes]:
        """Opens a file that nobody is writing, and keeps writers out until it is closed."""
        file = open_file(self._watch.root + b"/" + path)
        if not self._writers.exclude(file.fileno()):
            file.close()
            raise Deferred(f"{os.fsdecode(path)!r} is open for writing")
        return file

    def _copy(
        self,
        staged: Staged,
        small: IO[bytes],
        path: bytes,
        source: IO[bytes],
        was_open: bool = False,
    ) -> None:
        check_source(source, self._is_own)
        node = FileStat.of(source.fileno())
        if not node.is_file:
            raise Deferred("its saved files keep changing")
        # Writes through a memory map change no time, so an open file is never skipped.
        stamp = 0 if was_open else node.settled_stamp()
        if node.size <= MIB and staged.tree.nodes[path].size <= MIB:
            # Small files share one staging file, since creating thousands would be the slowest part.
            file = staged.folder / "small"
            offset = small.tell()
            size = small.write(os.pread(source.fileno(), node.size, 0))
        else:
            earlier = staged.copies.get(path)
            reusable = earlier is not None and earlier.file.name != "small"
            file = earlier.file if earlier and reusable else staged.folder / str(next(self._names))
            offset = 0
            size = _copy_large(source.fileno(), file, node.size)
        staged.copies[path] = Copy(node, stamp, was_open, file, offset, size)


def _is_same_content(now: FileStat, before: FileStat) -> bool:
    """Compares two versions of a file without their ctime, which a rename or a delete changes."""
    return (now.inode, now.size, now.mtime_ns) == (before.inode, before.size, before.mtime_ns)


def _copy_large(source: int, target: Path, size: int) -> int:
    """Copies the first `size` bytes, or as many as there are."""
    with target.open("wb", buffering=0) as file:
        if clone(source, file.fileno()):
            return min(size, os.fstat(file.fileno()).st_size)
        spans = list(data_spans(source, size))
        if spans == [(0, size)]:
            reserve(file.fileno(), size)
        for done, end in spans:
            file.seek(done)
            while done < end and (count := os.sendfile(file.fileno(), source, done, end - done)):
                done += count
        file.truncate(size := min(size, os.fstat(source).st_size))
        return size


def _size_on_disk(path: bytes, node: FileStat) -> int:
    """The bytes that a file takes on disk, which are fewer than its size if it has holes."""
    if node.size <= MIB:
        return node.size
    with open_file(path) as file:
        return sum(end - start for start, end in data_spans(file.fileno(), node.size))
