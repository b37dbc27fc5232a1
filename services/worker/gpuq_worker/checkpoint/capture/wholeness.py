"""Judges whether the files that have settled are a whole save, by their formats and their set.

The waits are bounded. A set that stays incomplete is in the end taken to be all that the job saves, and
a file that stays cut short is left at its last whole version.
"""

import math
import os

from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint import kinds
from gpuq_worker.checkpoint.capture import formats
from gpuq_worker.checkpoint.capture.sets import Sets, family
from gpuq_worker.checkpoint.kinds import FileKind
from gpuq_worker.keeper.run import Exit

# How many quiet periods to wait for the rest of a save. The short wait applies when the missing
# file is small, or its set has been seen only once.
SHORT_WAIT = 6
LONG_WAIT = 60


class Wholeness:
    """Follows one job's saves. A *quiet period* is how long files must be still to count as settled."""

    def __init__(self, root: bytes, quiet: float, start: Tree) -> None:
        self._root, self._quiet = root, quiet
        self._sets, self._start = Sets(), start
        self._fresh: set[bytes] = set()
        """The paths that have changed since the files last settled."""
        self._unfinished: dict[bytes, FileStat] = {}
        """What has been written of a save that is not whole yet."""
        self._torn: set[bytes] = set()
        self._seen_whole: set[bytes] = set()
        """The families of which a whole file has been seen."""
        self._last_whole: set[bytes] = set()
        """The heavy files of the last whole save."""
        self._since = math.inf

    def note_change(self, path: bytes) -> None:
        self._fresh.add(path)

    def judge(
        self, tree: Tree, now: float, *, has_ended: bool = False
    ) -> tuple[str, dict[bytes, FileStat]]:
        """Call when the files have settled. Returns what is in the way, and files to leave out.

        `has_ended` says that the job has gone on since, so that no more of this save is to come.
        """
        if not (self._fresh or self._unfinished):
            return "", {}
        left_out = self._take_in(tree, now)
        waited = (now - self._since) / self._quiet
        if self._torn:
            cut_short = f"{os.fsdecode(min(self._torn))!r} is cut short"
            if waited < LONG_WAIT:
                return cut_short, left_out
            if any(_is_heavy(path, self._unfinished[path]) for path in self._torn):
                if not self._last_whole <= tree.nodes.keys():
                    return cut_short, left_out  # Only the last checkpoint still has a whole save.
                # Leave out the save's other heavy files too: they would not match the older version
                # that is kept of the truncated file.
                left_out |= {p: node for p, node in self._unfinished.items() if _is_heavy(p, node)}
        elif not has_ended and (missing := self._sets.missing_from(self._save())):
            longest_wait = LONG_WAIT if missing.is_sure else SHORT_WAIT
            if waited < longest_wait:
                return f"its last save still lacks {os.fsdecode(missing.family)!r}", left_out
        if not self._torn:
            self._sets.learn(self._save())
            self._last_whole = self._heavy_among(self._unfinished) or self._last_whole
        left_out |= {path: self._unfinished[path] for path in self._torn}
        self._unfinished, self._torn, self._since = {}, set(), math.inf
        return "", left_out

    def is_whole_at_end(self, tree: Tree, exit: Exit, *, has_ended: bool = False) -> bool:
        """Whether the job's last save is whole. Call it once the job has ended and every change is noted."""
        self._take_in(tree, 0)
        if self._torn:
            return False
        # A signal handler often saves fewer files than the periodic save does, on purpose.
        if has_ended or (exit.handled and exit.status == 0):
            return True
        return not self._sets.missing_from(self._save(), heavy_only=exit.handled)

    def _heavy_among(self, nodes: dict[bytes, FileStat]) -> set[bytes]:
        return {p for p, node in nodes.items() if _is_heavy(p, node)}

    def _take_in(self, tree: Tree, now: float) -> dict[bytes, FileStat]:
        """Adds the changed files to the current save.

        Returns the truncated files that a later save of their family has made obsolete.
        """
        fresh = {p: node for p in self._fresh if (node := tree.nodes.get(p)) and node.is_file}
        self._unfinished = {p: n for p, n in self._unfinished.items() if p in tree.nodes}
        was_torn = self._torn
        self._torn = {p for p in was_torn if p in self._unfinished and p not in fresh}
        self._fresh = set()
        if not fresh:
            return {}
        torn = {path for path, node in fresh.items() if self._is_torn(path, node)}
        again = {family(p) for p, node in fresh.items() if _is_heavy(p, node) and p not in torn}
        obsolete = {p: self._unfinished[p] for p in self._torn if family(p) in again}
        if not again.isdisjoint(self._save()):
            # The job has begun another save, so the one before was all that it meant to write.
            if not self._torn:
                self._sets.learn(self._save())
            self._torn -= obsolete.keys()
            self._unfinished = {path: self._unfinished[path] for path in self._torn}
            self._since = self._since if self._torn or torn & was_torn else now
        self._unfinished |= fresh
        self._torn |= torn
        self._since = min(self._since, now)
        return obsolete

    def _is_torn(self, path: bytes, node: FileStat) -> bool:
        if not (path.endswith(b".json") or _is_heavy(path, node)):
            return False
        if node.size < formats.least_telling(path):
            restored = self._start.nodes.get(path, node)
            return family(path) in self._seen_whole or restored.size >= formats.least_telling(path)
        if formats.is_cut_short(self._root + b"/" + path):
            return formats.is_sure(path) or family(path) in self._seen_whole
        self._seen_whole.add(family(path))
        return False

    def _save(self) -> dict[bytes, bool]:
        return {family(path): _is_heavy(path, node) for path, node in self._unfinished.items()}

    def learn_from_restored(self) -> None:
        """The heavy files that were written last, within a quiet period, count as one save."""
        times = {
            p: n.mtime_ns for p, n in self._start.nodes.items() if n.is_file and _is_heavy(p, n)
        }
        since = max(times.values(), default=0) - self._quiet * 1e9
        self._last_whole = {path for path, at in times.items() if at >= since}
        self._sets.learn({family(path): True for path in self._last_whole})


def _is_heavy(path: bytes, node: FileStat) -> bool:
    return kinds.by_name(path, node) is FileKind.HEAVY
