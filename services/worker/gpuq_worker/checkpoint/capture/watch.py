"""Looks at the saved files again and again, to tell when a save is over."""

import math
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint import kinds, saves
from gpuq_worker.checkpoint.capture import formats
from gpuq_worker.checkpoint.capture.bulk import Bulk
from gpuq_worker.checkpoint.capture.last import LastCapture
from gpuq_worker.checkpoint.capture.rhythm import Rhythms, save_folder_of
from gpuq_worker.checkpoint.capture.wholeness import Wholeness
from gpuq_worker.checkpoint.capture.writers import Writers
from gpuq_worker.checkpoint.kinds import SAVED, FileKind

QUIET_SECONDS = 10.0
LIGHT_QUIET_SECONDS = 1.0
HELD_OPEN_SECONDS = 60.0
# A file that stays open for longer than this is not being saved, and is no longer waited for. The
# second limit is for one that is not named like a save, such as an HDF5 file of predictions.
LONGEST_WRITE_SECONDS, LONGEST_OTHER_WRITE_SECONDS = 3600.0, 150.0
MIN_POLL_SECONDS = 0.05
# The quiet period of a save that the job has been seen to go on from.
ENDED_QUIET_SECONDS = 0.2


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
    """Says that a capture may go ahead only when the saved files are closed, still and whole."""

    def __init__(
        self,
        root: bytes,
        quiet: float,
        writers: Writers,
        start: Tree,
        clock: Callable[[], float] | None = None,
        scan: Callable[[], Tree] | None = None,
        rank: int | None = None,
    ) -> None:
        """`scan` lists the files to watch, relative to `root`. By default those are all.

        `clock` must not step, and must agree with the files' times.
        `rank` is given if the job runs on several nodes, so that each writes only part of a save.
        """
        self._rank = rank
        self.left_out: dict[bytes, FileStat | None] = {}
        """The files that checkpoints no longer wait for.

        A file is left out until it differs from the version given here. If that is None, the file
        is left out until it is closed.
        """
        self.wholeness = Wholeness(root, quiet, start)
        if rank is None:
            self.wholeness.learn_from_restored()
        self.last = LastCapture(start)
        self.bulk = Bulk(self.last.version_of)
        self.scan_all = scan or (lambda: trees.scan(root))
        self.root, self.tree = root, start
        self.poll_seconds = MIN_POLL_SECONDS
        self._quiet, self._writers, self._start = quiet, writers, start
        # A step of the wall clock must neither stop captures nor hurry them.
        self._clock, self._wall_clock = clock or time.monotonic, clock or time.time
        self._rewritten: set[bytes] = set()
        """Tables that have shrunk, and so are no logs."""
        self._resized_at: dict[bytes, float] = {}
        self._rhythms, self._has_weights = Rhythms(), False
        self._open_since: dict[bytes, float] = {}
        self._polled_at = self._clock()
        self.save_ended_at = 0.0
        """When the job last took a step after a save, by the wall clock, if the hook has told."""

    @property
    def quiet(self) -> float:
        """The quiet period in force. It is shorter while the job has written no heavy file."""
        return self._quiet if self._has_weights else min(self._quiet, LIGHT_QUIET_SECONDS)

    def scan(self) -> Tree:
        tree = self.bulk.hide(self.scan_all())
        if self._rank is None:
            tree = kinds.without_unfinished_saves(tree)
        for path in self.left_out.keys() & tree.nodes.keys():
            if earlier := self.last.version_of(path):
                tree.nodes[path] = earlier
            else:
                del tree.nodes[path]
        return tree

    def kind(self, path: bytes, node: FileStat) -> FileKind:
        kind = self._kind_if_closed(path, node)
        held = self._polled_at - self._open_since.get(path, math.inf) > HELD_OPEN_SECONDS
        if not held or kind is FileKind.LOG:
            return kind
        if not kinds.is_checkpoint_format(path):
            return FileKind.OPEN
        # A slow torch.save also stays open for long, but its file grows, and a mapped file does not.
        steady = self._polled_at - self._resized_at[path] > HELD_OPEN_SECONDS
        mapped = steady and kinds.may_be_mapped(path)
        return (
            FileKind.OPEN if mapped and not formats.is_cut_short(self.root + b"/" + path) else kind
        )

    def changed_at(self, path: bytes, node: FileStat | None) -> float:
        """When the path last changed. For one that is gone, that is the time of the nearest folder."""
        if node:
            return node.ctime_ns / 1e9
        while path:
            path = os.path.dirname(path)
            # The scan's value may be too early, since it reads a folder's time before it lists the folder.
            with suppress(OSError):
                return os.stat(os.path.join(self.root, path)).st_ctime
        return math.inf

    def is_rewritten_often(self, path: bytes) -> bool:
        """The job writes this file, or its like, more often than the quiet period."""
        return self._rhythms.is_rewritten_often(path, self.quiet)

    def has_unfinished_save(self, tree: Tree) -> bool:
        """Of several nodes, only that of rank 0 can tell, since it writes a save's last file."""
        return not self._rank and kinds.without_unfinished_saves(tree) is not tree

    def has_saved_since(self, before: Tree) -> bool:
        """Scans, and tells whether a saved file differs. A small one that changes all the time is no save."""
        tree = self.scan()
        nodes = before.nodes | tree.nodes
        for path in differences(before, tree):
            kind = self.kind(path, nodes[path])
            is_noise = (
                kind is FileKind.LIGHT and self._has_weights and self.is_rewritten_often(path)
            )
            if kind in SAVED and not is_noise:
                return True
        return False

    def being_written(self) -> list[bytes]:
        """The files of a save in progress, as of the last poll."""
        return [p for p in self._open_since if self.kind(p, self.tree.nodes[p]) in SAVED]

    def poll(self, is_locked: Callable[[], bool] = lambda: False) -> str:
        """Scans, and says what stands in the way of a capture now, if anything."""
        began, now = time.thread_time(), self._clock()
        self._take_back_files()
        aside = self.bulk.files
        old, self.tree = self.tree, self.scan()
        self.bulk.release_rewritten(aside)
        if self.bulk.add_data(self.tree, self._growing(), is_locked):
            self.tree = self.scan()
        changed, was_open = differences(old, self.tree), set(self._open_since)
        changed = [p for p in changed if p not in self.left_out and p not in self.bulk.files]
        self._note_sizes(old, changed, now)
        self._probe({*changed, *was_open}, now)
        if changed and not self._has_weights:
            self._has_weights = any(
                kinds.by_name(path, node) is FileKind.HEAVY or save_folder_of(path)
                for path, node in self.tree.nodes.items()
            )
        inodes = {node.inode for node in self.tree.nodes.values()} if changed else set()
        # A stalled writer's last act may be to close its file, which changes no time.
        closed = was_open - self._open_since.keys()
        offset = self._clock() - self._wall_clock()
        for path in {*changed, *closed}:
            before, node = old.nodes.get(path), self.tree.nodes.get(path)
            if (kind := self.kind(path, node or old.nodes[path])) not in SAVED:
                continue
            # The file's own time is the more exact, unless it moved here with its folder.
            at = now if before == node else self.changed_at(path, node) + offset
            at = min(max(at, self._polled_at), now)
            is_renamed = before and not node and before.inode in inodes
            # A large file that has grown in place may be one save that is written in several goes.
            has_grown = before and node and before.inode == node.inode and before.size < node.size
            goes_on = path in was_open or is_renamed or (has_grown and kind is FileKind.HEAVY)
            replaces = before.mtime_ns / 1e9 + offset if before and not goes_on else -math.inf
            self._rhythms.note_change(path, at, replaces)
            self.wholeness.note_change(path)
        self._polled_at = now
        self.poll_seconds = max(MIN_POLL_SECONDS, 20 * (time.thread_time() - began))
        return self._obstacle(now)

    def set_aside_burst(self, before: Tree) -> bool:
        """Call when the files have settled. A burst that changed what was there is part of a save."""
        nodes, changed = before.nodes | self.tree.nodes, differences(before, self.tree)
        for path in before.nodes.keys() & changed:
            if self.kind(path, nodes[path]) in SAVED and not self.is_rewritten_often(path):
                return False
        new = {path: nodes[path] for path in changed if path in self.tree.nodes}
        if is_set_aside := self.bulk.add_burst(before.nodes, new, is_shard=self._rank is not None):
            self.tree = self.scan()
        return is_set_aside

    def settled_bulk(self) -> dict[bytes, FileStat]:
        """The files that are set aside, less logs and those that are still being written."""
        since = (self._wall_clock() - self._quiet) * 1e9
        return {
            path: node
            for path, node in self.bulk.files.items()
            if kinds.by_name(path, node) is not FileKind.LOG or node.size > MIB
            if not since < node.ctime_ns < since + 2e9 * self._quiet
        }

    def _growing(self) -> list[bytes]:
        nodes = self.tree.nodes
        held = (
            p for p in self._open_since if p in nodes and self.kind(p, nodes[p]) is FileKind.OPEN
        )
        return [p for p in held if self._polled_at - self._resized_at[p] < HELD_OPEN_SECONDS]

    def _obstacle(self, now: float) -> str:
        if writing := self.being_written():
            self._rhythms.skip(now)
            for path in writing:
                is_save = saves.is_named_like_a_save(path)
                longest = LONGEST_WRITE_SECONDS if is_save else LONGEST_OTHER_WRITE_SECONDS
                if now - self._open_since[path] > longest:
                    self.left_out[path] = None
                    del self._open_since[path], self._resized_at[path]
            return f"{os.fsdecode(writing[0])!r} is open for writing"
        has_ended = self._has_save_ended()
        if not (self._rhythms.are_settled(now, self.quiet) or has_ended):
            return "its saved files keep changing"
        if self._rank == 0 and self.has_unfinished_save(self.tree):
            return "its last save still lacks trainer_state.json"
        closed = (
            Tree({p: n for p, n in self.tree.nodes.items() if p not in self._open_since})
            if self._open_since
            else self.tree
        )
        obstacle, left_out = self.wholeness.judge(closed, now, has_ended=has_ended)
        self.left_out |= left_out
        return obstacle or (f"{os.fsdecode(min(left_out))!r} is cut short" if left_out else "")

    def _has_save_ended(self) -> bool:
        """Whether all that has been saved since the last capture was written before that step."""
        if not self.save_ended_at:
            return False
        nodes = self.last.tree.nodes | self.tree.nodes
        times = [
            self.changed_at(path, self.tree.nodes.get(path))
            for path in differences(self.last.tree, self.tree)
            if (kind := self.kind(path, nodes[path])) in SAVED
            and not stat.S_ISDIR(nodes[path].mode)
            if kind is FileKind.HEAVY or not self.is_rewritten_often(path)
        ]
        latest = min(self.save_ended_at, self._wall_clock() - ENDED_QUIET_SECONDS)
        return bool(times) and max(times) <= latest

    def _kind_if_closed(self, path: bytes, node: FileStat) -> FileKind:
        return FileKind.LIGHT if path in self._rewritten else kinds.by_name(path, node)

    def _take_back_files(self) -> None:
        present = self.scan_all().nodes if any(self.left_out.values()) else {}
        for path, node in list(self.left_out.items()):
            is_open = node is None and self._writers.is_open(self.root + b"/" + path)
            if not (is_open or (node is not None and present.get(path) == node)):
                del self.left_out[path]

    def _note_sizes(self, old: Tree, changed: list[bytes], now: float) -> None:
        for path in changed:
            before, node = old.nodes.get(path), self.tree.nodes.get(path)
            if before is None or node is None or before.size == node.size:
                continue
            if path in self._resized_at:
                self._resized_at[path] = now
            # A job that starts a restored log afresh has not shown that it rewrites it.
            is_own = before != self._start.nodes.get(path)
            if node.size < before.size and is_own and kinds.is_table(path):
                self._rewritten.add(path)

    def _probe(self, paths: set[bytes], now: float) -> None:
        for path in paths:
            node = self.tree.nodes.get(path)
            blocks = node and node.is_file and self._kind_if_closed(path, node) in SAVED
            if blocks and self._writers.is_open(self.root + b"/" + path):
                self._open_since.setdefault(path, now)
                self._resized_at.setdefault(path, now)
            else:
                self._open_since.pop(path, None)
                self._resized_at.pop(path, None)
