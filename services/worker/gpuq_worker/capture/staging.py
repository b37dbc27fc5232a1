"""Copies what has changed in output/ to a staging folder, and makes sure that the copy is whole."""

import fcntl
import itertools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from gpuq_sdk.errors import StateError
from gpuq_sdk.files import remove_tree, try_lock
from gpuq_sdk.snapshot import cuts
from gpuq_sdk.snapshot.tree import CLOCK_TICK_NS, Node, Tree, open_file
from gpuq_sdk.snapshot.writer import Writer
from gpuq_sdk.units import MIB
from gpuq_worker.capture.kinds import Kind
from gpuq_worker.capture.watch import Watch, differences
from gpuq_worker.capture.writers import Writers

SPOILED_BEFORE_HOLDING = 3
MAX_HELD = 500
SMALL_ROUNDS = 4
_FICLONE = 0x40049409


class Deferred(Exception):
    """No whole copy can be had right now. The text says why."""


@dataclass(frozen=True)
class Copy:
    node: Node
    stamp: int
    was_open: bool
    file: Path
    offset: int
    size: int


@dataclass
class Staged:
    folder: Path
    tree: Tree = field(default_factory=Tree)
    copies: dict[bytes, Copy] = field(default_factory=dict)
    """The other files are as in the capture before."""
    logs_only: bool = False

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


class Stager:
    def __init__(
        self,
        watch: Watch,
        writers: Writers,
        folder: Path,
        save_lock: Path,
        make_room: Callable[[int], None],
    ) -> None:
        self._watch, self._writers, self._folder = watch, writers, folder
        self._save_lock, self._make_room = save_lock, make_room
        self._names = itertools.count()
        self._spoiled = 0
        self.saved = watch.tree
        """output/ as of the last capture, or as it was restored."""
        self.stamps: dict[bytes, int] = {}
        """Of the files that the next upload can reuse."""
        self._unsure = False

    @property
    def has_news(self) -> bool:
        """As of the watch's last poll. An empty output/ is never a checkpoint."""
        tree = self._watch.tree
        news = self._unsure or bool(differences(self.saved, tree))
        return news and any(node.is_file or node.target for node in tree.nodes.values())

    def accept(self, staged: Staged) -> None:
        """This capture will be uploaded, so the next builds on it."""
        self.saved, copies = staged.tree, staged.copies
        files = {path: node for path, node in staged.tree.nodes.items() if node.is_file}
        self.stamps = {p: copies[p].stamp if p in copies else n.stamp for p, n in files.items()}
        self._unsure = any(not (copy.stamp or copy.was_open) for copy in copies.values())

    def forget(self) -> None:
        """An upload has failed, so the next capture must stand by itself."""
        self.stamps, self._unsure = {}, True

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
            self._spoiled += 1
            try:
                self._copy_all(staged, small, stack)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise Deferred("output/ keeps changing") from None
            small.flush()
            on_failure.pop_all()
        self._spoiled = 0
        nodes = self.saved.nodes | staged.tree.nodes
        news = {self._watch.kind(p, nodes[p]) for p in differences(self.saved, staged.tree)}
        staged.logs_only = bool(self.stamps) and news <= {Kind.LOG}
        return staged

    def _copy_all(self, staged: Staged, small: IO[bytes], stack: ExitStack) -> None:
        watch, first = self._watch, self._watch.tree
        wanted = self._wanted(first, staged)
        self._make_room(sum(first.nodes[path].size for path in wanted))
        heavy = [path for path, kind in wanted.items() if kind is Kind.HEAVY]
        # A held lease stalls the job's next save, so it is the last resort.
        hasty = watch.heavy.quiet(time.time()) < 2 * CLOCK_TICK_NS / 1e9
        hold = (self._spoiled > SPOILED_BEFORE_HOLDING or hasty) and len(heavy) <= MAX_HELD
        if hold:
            stack.enter_context(self._writers.standstill())
        held = {path: stack.enter_context(self._open_closed(path)) for path in heavy if hold}
        for path in () if hold else heavy:
            self._open_closed(path).close()
            with open_file(watch.root + b"/" + path) as file:
                self._copy(staged, small, path, file)

        # Small files last, and again if need be: they may change far more often than large ones.
        staged.tree = first
        for _ in range(SMALL_ROUNDS):
            with self._writers.standstill():
                if self._copy_small(staged, small, [] if hold else heavy):
                    break
            self._await_small_pause(staged)
        else:
            raise Deferred("small files in output/ keep changing")

        for path, file in held.items():
            self._copy(staged, small, path, file)
            # Renamed or deleted since, it is still the file that was there; rewritten, it is not.
            before, after = first.nodes[path], Node.of(file.fileno())
            if (after.inode, after.size, after.mtime_ns) != (
                before.inode,
                before.size,
                before.mtime_ns,
            ):
                raise Deferred(f"{os.fsdecode(path)!r} changed while it was being copied")
        with self._writers.standstill():
            self._copy_loose(staged, small)

    def _copy_small(self, staged: Staged, small: IO[bytes], to_probe: list[bytes]) -> bool:
        """True if the tree is now as `staged` has it. Raises if a large file has changed."""
        watch, tree = self._watch, staged.tree
        with suppress(FileNotFoundError):  # The scan below shows it gone.
            for path, kind in self._wanted(tree, staged).items():
                if kind is Kind.LIGHT:
                    with self._open_closed(path) as file:
                        self._copy(staged, small, path, file)
        for path in to_probe:
            self._open_closed(path).close()
        self._rescan(staged)
        nodes = tree.nodes | staged.tree.nodes
        return all(
            watch.kind(p, nodes[p]) is not Kind.LIGHT for p in differences(tree, staged.tree)
        )

    def _await_small_pause(self, staged: Staged) -> None:
        """A small file has changed, which may be the start of a save: lets that come to its end."""
        watch = self._watch
        for _ in range(4 * SMALL_ROUNDS):
            time.sleep(watch.light.quiet(time.time()) / 4)
            newest = max(
                (
                    n.ctime_ns
                    for p, n in self._rescan(staged).items()
                    if watch.kind(p, n) is Kind.LIGHT
                ),
                default=0,
            )
            if time.time() - newest / 1e9 >= watch.light.quiet(time.time()):
                return
        raise Deferred("small files in output/ keep changing")

    def _rescan(self, staged: Staged) -> dict[bytes, Node]:
        """Brings `staged` up to the tree as it is now. Raises if a large file has changed."""
        before, staged.tree = staged.tree, self._watch.scan()
        nodes = before.nodes | staged.tree.nodes
        if any(
            self._watch.kind(p, nodes[p]) is Kind.HEAVY for p in differences(before, staged.tree)
        ):
            raise Deferred("a save began while the last one was being copied")
        return {path: node for path, node in staged.tree.nodes.items() if node.is_file}

    def _copy_loose(self, staged: Staged, small: IO[bytes]) -> None:
        """Logs, and files that are always open or always changing: none of them spoils a capture."""
        for path, kind in self._wanted(staged.tree, staged).items():
            if kind in (Kind.HEAVY, Kind.LIGHT):
                if path not in staged.copies:
                    raise Deferred("output/ keeps changing")
                continue
            try:
                with self._open_loose(path, kind) as file:
                    was_open = kind is Kind.OPEN and not self._writers.exclude(file.fileno())
                    for _ in range(SMALL_ROUNDS if was_open else 1):
                        self._copy(staged, small, path, file, was_open)
                        if Node.of(file.fileno()) == staged.copies[path].node:
                            break
            except FileNotFoundError:
                staged.tree.nodes.pop(path)

    def _wanted(self, tree: Tree, staged: Staged) -> dict[bytes, Kind]:
        """The files of which neither the last capture nor this one has the present content."""
        return {
            path: self._watch.kind(path, node)
            for path, node in tree.nodes.items()
            if node.is_file
            and (
                staged.copies[path].node != node
                if path in staged.copies
                else self.stamps.get(path) != node.stamp
            )
        }

    def _open_closed(self, path: bytes) -> IO[bytes]:
        """Opens a file that nobody is writing, and keeps writers out until it is closed."""
        file = open_file(self._watch.root + b"/" + path)
        if not self._writers.exclude(file.fileno()):
            file.close()
            raise Deferred(f"{os.fsdecode(path)!r} is open for writing")
        return file

    def _open_loose(self, path: bytes, kind: Kind) -> IO[bytes]:
        if kind is not Kind.RESTLESS:
            return open_file(self._watch.root + b"/" + path)
        for _ in range(500):
            with suppress(Deferred):
                return self._open_closed(path)
            time.sleep(0.0005)
        return self._open_closed(path)

    def _copy(
        self,
        staged: Staged,
        small: IO[bytes],
        path: bytes,
        source: IO[bytes],
        was_open: bool = False,
    ) -> None:
        node = Node.of(source.fileno())
        if not node.is_file:
            raise Deferred("output/ keeps changing")
        # Writes through a memory map change no time, so an open file is never skipped.
        stamp = 0 if was_open else node.settled_stamp()
        if node.size <= MIB:
            # In one file: making thousands would cost more than all the rest.
            file, offset = staged.folder / "small", small.tell()
            size = small.write(os.pread(source.fileno(), node.size, 0))
        else:
            earlier = staged.copies.get(path)
            reusable = earlier is not None and earlier.file.name != "small"
            file = earlier.file if earlier and reusable else staged.folder / str(next(self._names))
            offset, size = 0, _copy_large(source.fileno(), file, node.size)
        staged.copies[path] = Copy(node, stamp, was_open, file, offset, size)


def _copy_large(source: int, target: Path, size: int) -> int:
    """Copies the first `size` bytes, or as many as there are."""
    with target.open("wb", buffering=0) as file:
        with suppress(OSError):
            fcntl.ioctl(file.fileno(), _FICLONE, source)
            return min(size, os.fstat(file.fileno()).st_size)
        done = 0
        while done < size and (count := os.sendfile(file.fileno(), source, done, size - done)):
            done += count
        return done
