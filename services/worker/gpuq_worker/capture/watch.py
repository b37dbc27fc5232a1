"""Looks at output/ again and again, to tell when a save is over."""

import math
import os
import stat
import time
from collections import Counter, deque
from collections.abc import Callable

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.tree import Node, Tree
from gpuq_worker.capture import kinds
from gpuq_worker.capture.kinds import Kind
from gpuq_worker.capture.writers import Writers

QUIET_SECONDS = 10.0
LIGHT_QUIET_SECONDS = 1.0
HELD_OPEN_SECONDS = 60.0
RESTLESS_POLLS = 8
MIN_POLL_SECONDS = 0.05


def quiet_period(checkpoint_every: float) -> float:
    return min(QUIET_SECONDS, checkpoint_every / 2) if checkpoint_every else QUIET_SECONDS


def differences(old: Tree, new: Tree) -> list[bytes]:
    """The paths that were added, changed or removed. A folder's own times do not count."""
    before, after = old.nodes, new.nodes
    changed = [
        path
        for path, node in after.items()
        if (was := before.get(path)) != node
        and not (was is not None and stat.S_ISDIR(node.mode) and was.mode == node.mode)
    ]
    return changed + [path for path in before if path not in after]


class Rhythm:
    """How long one kind of file must have been still, given how often it changes."""

    def __init__(self, quiet: float) -> None:
        self._quiet = quiet
        self.changed_at = -math.inf
        self._restless_since = math.inf
        self._longest: deque[tuple[float, float]] = deque()
        """Times at which pauses were seen and their lengths, the longest first."""
        self._repeats = False

    def note_change(self, at: float, repeats: bool) -> None:
        """`repeats`: a file that was finished not long ago is being replaced."""
        if at - self.changed_at >= self._quiet:
            self._restless_since, self._repeats = at, False
            self._longest.clear()
        self.changed_at = max(at, self.changed_at)
        self._repeats |= repeats

    def note_pause(self, now: float) -> None:
        pause = now - self.changed_at
        while self._longest and self._longest[-1][1] <= pause:
            self._longest.pop()
        self._longest.append((now, pause))
        while self._longest[0][0] < now - 3 * self._quiet:
            self._longest.popleft()

    def is_recent(self, node: Node) -> bool:
        return node.mtime_ns / 1e9 >= self._restless_since

    def quiet(self, now: float) -> float:
        """If saves come faster than the quiet period, most of the longest pause between them.

        One long save of many files looks the same at first, but replaces none of its own files.
        """
        evidence = (2 if self._repeats else 12) * self._quiet
        if now - self._restless_since < evidence or not self._longest:
            return self._quiet
        return min(self._quiet, 0.6 * self._longest[0][1])

    def is_settled(self, now: float) -> bool:
        return now - self.changed_at >= self.quiet(now)


class Watch:
    def __init__(
        self,
        root: bytes,
        quiet: float,
        writers: Writers,
        start: Tree,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.root, self.tree = root, start
        self.heavy, self.light = Rhythm(quiet), Rhythm(min(quiet, LIGHT_QUIET_SECONDS))
        self.poll_seconds = MIN_POLL_SECONDS
        self._writers, self._clock = writers, clock
        self._open_since: dict[bytes, float] = {}
        self._streaks: Counter[bytes] = Counter()
        self._polled_at = clock()

    def scan(self) -> Tree:
        return kinds.without_unfinished_saves(trees.scan(self.root))

    def kind(self, path: bytes, node: Node) -> Kind:
        kind = kinds.by_name(path, node)
        held = self._polled_at - self._open_since.get(path, math.inf) > HELD_OPEN_SECONDS
        # A running torch.save, too, only grows and stays open, however long it takes.
        if held and kind is not Kind.LOG and not kinds.is_checkpoint_format(path):
            return Kind.OPEN
        restless = kind is Kind.LIGHT and self._streaks[path] >= RESTLESS_POLLS
        return Kind.RESTLESS if restless else kind

    def being_written(self) -> list[bytes]:
        """The files of a save in progress, as of the last poll."""
        nodes = self.tree.nodes
        return [p for p in self._open_since if self.kind(p, nodes[p]) in (Kind.HEAVY, Kind.LIGHT)]

    def poll(self) -> str:
        """Scans, and says what stands in the way of a capture now, if anything."""
        began, now = time.thread_time(), self._clock()
        old, self.tree = self.tree, self.scan()
        changed = differences(old, self.tree)
        self._streaks = Counter({path: self._streaks[path] + 1 for path in changed})
        was_open = set(self._open_since)
        self._probe({*changed, *was_open}, now)
        inodes = {node.inode for node in self.tree.nodes.values()} if changed else set()
        for path in changed:
            before = old.nodes.get(path)
            renamed = before is not None and path not in self.tree.nodes and before.inode in inodes
            self._note_change(path, before, path in was_open or renamed, now)
        # A stalled writer's last act may be to close its file, which changes no time.
        for path in was_open - self._open_since.keys():
            if (node := self.tree.nodes.get(path)) and (rhythm := self._rhythm(path, node)):
                rhythm.note_change(now, repeats=False)
        self._polled_at = now
        self.poll_seconds = max(MIN_POLL_SECONDS, 20 * (time.thread_time() - began))

        if writing := self.being_written():
            return f"{os.fsdecode(writing[0])!r} is open for writing"
        for rhythm in (self.heavy, self.light):
            rhythm.note_pause(now)
        settled = self.heavy.is_settled(now) and self.light.is_settled(now)
        return "" if settled else "output/ keeps changing"

    def _probe(self, paths: set[bytes], now: float) -> None:
        for path in paths:
            node = self.tree.nodes.get(path)
            blocks = node and node.is_file and kinds.by_name(path, node) in (Kind.HEAVY, Kind.LIGHT)
            if blocks and self._writers.is_open(self.root + b"/" + path):
                self._open_since.setdefault(path, now)
            else:
                self._open_since.pop(path, None)

    def _rhythm(self, path: bytes, node: Node) -> Rhythm | None:
        return {Kind.HEAVY: self.heavy, Kind.LIGHT: self.light}.get(self.kind(path, node))

    def _note_change(self, path: bytes, before: Node | None, goes_on: bool, now: float) -> None:
        """`goes_on`: the change continues the save that made `before`."""
        node = self.tree.nodes.get(path)
        if (either := node or before) is None or (rhythm := self._rhythm(path, either)) is None:
            return
        # The file's own time is the more exact, unless it moved here with its folder.
        at = now if node is None else min(max(node.ctime_ns / 1e9, self._polled_at), now)
        replaced = before is not None and not goes_on and rhythm.is_recent(before)
        rhythm.note_change(at, repeats=replaced or rhythm is self.light)
