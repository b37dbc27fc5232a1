"""Looks at the saved files again and again, to tell when a save is over."""

import math
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.tree import Node, Tree
from gpuq_worker.checkpoint.capture import kinds
from gpuq_worker.checkpoint.capture.kinds import SAVED, Kind
from gpuq_worker.checkpoint.capture.rhythm import Rhythms
from gpuq_worker.checkpoint.capture.writers import Writers

QUIET_SECONDS = 10.0
LIGHT_QUIET_SECONDS = 1.0
HELD_OPEN_SECONDS = 60.0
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


class Watch:
    def __init__(
        self,
        root: bytes,
        quiet: float,
        writers: Writers,
        start: Tree,
        clock: Callable[[], float] = time.time,
        scan: Callable[[], Tree] | None = None,
        is_optional: Callable[[bytes], bool] = lambda path: False,
    ) -> None:
        """`scan` lists the files to watch, relative to `root`. By default those are all.

        An optional file is one that the job does not need in order to resume.
        """
        self.is_optional = is_optional
        self.left_out: set[bytes] = set()
        """Files that have been open for so long that checkpoints no longer wait for them."""
        self.reusable: Callable[[bytes], Node | None] = lambda path: None
        """Gives the version of a file that the last capture has, if the next can refer to it."""
        self.scan_all = scan or (lambda: trees.scan(root))
        self.root, self.tree = root, start
        self.poll_seconds = MIN_POLL_SECONDS
        self._quiet, self._writers, self._clock = quiet, writers, clock
        self._rhythms, self._has_weights = Rhythms(), False
        self._open_since: dict[bytes, float] = {}
        self._polled_at = clock()

    @property
    def quiet(self) -> float:
        """Small files wait as long as large ones only if they may be part of the same save."""
        return self._quiet if self._has_weights else min(self._quiet, LIGHT_QUIET_SECONDS)

    def scan(self) -> Tree:
        tree = kinds.without_unfinished_saves(self.scan_all())
        for path in self.left_out & tree.nodes.keys():
            if earlier := self.reusable(path):
                tree.nodes[path] = earlier
            else:
                del tree.nodes[path]
        return tree

    def kind(self, path: bytes, node: Node) -> Kind:
        kind = kinds.by_name(path, node)
        held = self._polled_at - self._open_since.get(path, math.inf) > HELD_OPEN_SECONDS
        # A running torch.save, too, only grows and stays open, however long it takes.
        if held and kind is not Kind.LOG and not kinds.is_checkpoint_format(path):
            return Kind.OPEN
        return kind

    def changed_at(self, path: bytes, node: Node | None) -> float:
        """For a path that is gone, the time of the nearest folder that is not."""
        if node:
            return node.ctime_ns / 1e9
        while path:
            path = os.path.dirname(path)
            # Afresh: a scan takes a folder's time before it lists the folder.
            with suppress(OSError):
                return os.stat(os.path.join(self.root, path)).st_ctime
        return math.inf

    def is_hurried(self, path: bytes) -> bool:
        """The job writes this file, or its like, more often than the quiet period."""
        return self._rhythms.is_hurried(path, self.quiet)

    def being_written(self) -> list[bytes]:
        """The files of a save in progress, as of the last poll."""
        return [p for p in self._open_since if self.kind(p, self.tree.nodes[p]) in SAVED]

    def poll(self) -> str:
        """Scans, and says what stands in the way of a capture now, if anything."""
        began, now = time.thread_time(), self._clock()
        self._leave_out_open_files(now)
        old, self.tree = self.tree, self.scan()
        changed, was_open = differences(old, self.tree), set(self._open_since)
        changed = [path for path in changed if path not in self.left_out]
        self._probe({*changed, *was_open}, now)
        if changed and not self._has_weights:
            self._has_weights = any(
                kinds.by_name(*f) is Kind.HEAVY for f in self.tree.nodes.items()
            )
        inodes = {node.inode for node in self.tree.nodes.values()} if changed else set()
        # A stalled writer's last act may be to close its file, which changes no time.
        closed = was_open - self._open_since.keys()
        for path in {*changed, *closed}:
            before, node = old.nodes.get(path), self.tree.nodes.get(path)
            if (kind := self.kind(path, node or old.nodes[path])) not in SAVED:
                continue
            # The file's own time is the more exact, unless it moved here with its folder.
            at = now if before == node else self.changed_at(path, node)
            at = min(max(at, self._polled_at), now)
            goes_on = path in was_open or (before and not node and before.inode in inodes)
            replaces = before.mtime_ns / 1e9 if before and not goes_on else -math.inf
            self._rhythms.note_change(path, at, replaces, small=kind is Kind.LIGHT and not goes_on)
        self._polled_at = now
        self.poll_seconds = max(MIN_POLL_SECONDS, 20 * (time.thread_time() - began))

        if writing := self.being_written():
            self._rhythms.skip(now)
            return f"{os.fsdecode(writing[0])!r} is open for writing"
        return "" if self._rhythms.are_settled(now, self.quiet) else "its saved files keep changing"

    def _leave_out_open_files(self, now: float) -> None:
        self.left_out = {p for p in self.left_out if self._writers.is_open(self.root + b"/" + p)}
        for path in self.being_written():
            if self.is_optional(path) and now - self._open_since[path] > self._quiet:
                self.left_out.add(path)
                del self._open_since[path]

    def _probe(self, paths: set[bytes], now: float) -> None:
        for path in paths:
            node = self.tree.nodes.get(path)
            blocks = node and node.is_file and kinds.by_name(path, node) in SAVED
            if blocks and self._writers.is_open(self.root + b"/" + path):
                self._open_since.setdefault(path, now)
            else:
                self._open_since.pop(path, None)
