"""Works out how long files must have been still before a capture.

Normally that is the quiet period. A job that rewrites a file more often than that would never get a
checkpoint, so for such a file the wait is 60% of the longest pause that has been seen between its
writes. Files whose names differ only in numbers form a *family*, and are judged together.
"""

import math
import re
from collections import Counter, deque

from gpuq_worker.checkpoint import kinds

_NUMBERED = re.compile(rb"[A-Za-z]*[0-9][0-9A-Za-z]*")
_SHARD = b"#-of-#"
_SAVE_FOLDER = re.compile(
    rb"(.*/)?((checkpoint|ckpt|(global_?)?step|epoch|iter)[-_=]?\d+|[^/]*\.(ckpt|zarr))/",
    re.I | re.S,
)
# A family that has been idle for this many quiet periods is forgotten.
MEMORY = 3
# A family must have been scanned this often before its pace is trusted, however slow the scans are.
MIN_LOOKS = 8
# Files that keep coming or growing for this many quiet periods are not one save. The second limit is
# for those that are sure to be a save: shards, a folder such as step-9/, or one model file.
LONGEST_STREAM = 12
LONGEST_SAVE = 360
MAX_FAMILIES_IN_FOLDER = 20


def save_folder_of(path: bytes) -> bytes:
    match = _SAVE_FOLDER.match(path)
    return match[0] if match else b""


class Rhythm:
    """The pace of one family of files, such as step-N/model.pt."""

    def __init__(self, since: float, save: bytes) -> None:
        self.save = save
        """The one save that its files have so far been part of, if their names tell that."""
        self.since = self.changed_at = since
        self.repeats = False
        """Whether the family rewrites its files, so that its writes are not one long save."""
        self.looks = 0
        self.idle = 0.0
        """How long it has been still while no other file was open either."""
        self._watched = 0.0
        """How long the family was watched for pauses, without stalls and times with a file open."""
        self._longest: deque[tuple[float, float]] = deque()
        """When pauses were seen, in watched time, and their lengths, the longest first."""

    def note_pause(self, now: float, elapsed: float, quiet: float) -> None:
        self._watched += min(elapsed, quiet / MIN_LOOKS)
        pause = now - self.changed_at
        self.idle = min(self.idle + elapsed, pause)
        while self._longest and self._longest[-1][1] <= pause:
            self._longest.pop()
        self._longest.append((self._watched, pause))
        while self._longest[0][0] < self._watched - MEMORY * quiet:
            self._longest.popleft()

    def is_known(self, quiet: float) -> bool:
        """Whether the family has been watched long enough to wait less than the quiet period."""
        age = quiet * (1 if self.repeats else LONGEST_SAVE if self.save else LONGEST_STREAM)
        return (
            self.changed_at - self.since >= age and self.looks > MIN_LOOKS and bool(self._longest)
        )

    def needed(self, quiet: float, discount: float) -> float:
        """How long the family must have been still. `discount` is a factor of at most 1."""
        if not self.is_known(quiet):
            return quiet
        longest = self._longest[0][1]
        return discount * (quiet if longest >= quiet else 0.6 * longest)


class Rhythms:
    """The pace of each family. They are kept apart, so that a busy progress file does not shorten
    the wait for the weights.
    """

    def __init__(self) -> None:
        self._families: dict[tuple[bytes, bytes], Rhythm] = {}
        self._families_in_folder: Counter[bytes] = Counter()
        self._blocked_seconds = 0.0
        self._looked_at = math.inf

    def note_change(self, path: bytes, at: float, replaces: float) -> None:
        """Records a write. `replaces` is when the replaced file was written, or -inf if none was."""
        family = self._family(path)
        save = save_folder_of(path) or (family[1] if _SHARD in family[1] else b"")
        save = save or (path if kinds.is_checkpoint_format(path) else b"")
        if family not in self._families:
            self._families[family] = Rhythm(at, save)
            self._families_in_folder[family[0]] += 1
        else:
            rhythm = self._families[family]
            rhythm.repeats |= replaces >= rhythm.since - 1
            rhythm.changed_at = max(rhythm.changed_at, at)
            if save != rhythm.save:
                rhythm.save = b""

    def is_rewritten_often(self, path: bytes, quiet: float) -> bool:
        rhythm = self._families.get(self._family(path))
        return rhythm is not None and rhythm.needed(quiet, 1) < quiet

    def skip(self, now: float) -> None:
        """Records a poll at which a file was being written, and which so counts as no pause."""
        self._look(now)

    def are_settled(self, now: float, quiet: float) -> bool:
        elapsed, in_the_way = self._look(now), []
        # Two busy families may never pause at the same time for long enough. So the longer they block
        # a capture, the less stillness is asked of them, until the longest pause they share will do.
        discount = min(1, MEMORY * quiet / max(self._blocked_seconds, 1e-9)) ** 2
        for family, rhythm in list(self._families.items()):
            rhythm.note_pause(now, elapsed, quiet)
            if now - rhythm.changed_at < rhythm.needed(quiet, discount):
                in_the_way.append(rhythm)
            if rhythm.idle > MEMORY * quiet:
                del self._families[family]
                self._families_in_folder -= Counter([family[0]])
        if not in_the_way:
            self._blocked_seconds = 0
        elif all(rhythm.is_known(quiet) for rhythm in in_the_way):
            self._blocked_seconds += min(elapsed, quiet)
        return not in_the_way

    def _look(self, now: float) -> float:
        """Returns the time since the last look."""
        elapsed, self._looked_at = max(now - self._looked_at, 0), now
        for rhythm in self._families.values():
            rhythm.looks += 1
        return elapsed

    def _family(self, path: bytes) -> tuple[bytes, bytes]:
        folder, _, name = _NUMBERED.sub(b"#", path).rpartition(b"/")
        # Random names would each make a family, so a crowded folder's files are grouped by
        # extension.
        crowded = (
            self._families_in_folder[folder] > MAX_FAMILIES_IN_FOLDER
            and (folder, name) not in self._families
        )
        return folder, b"*." + name.partition(b".")[2] if crowded else name
