"""Lists all that a job has created or changed in its folder. It follows no symlink but output/.

A folder can hold many thousands of files, and is watched for as long as the job runs. So a scan looks
only at the *active* paths, which are those written lately, and lists a folder again only when its time
has changed. A sweep looks at the rest as well.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Iterable

from gpuq_sdk.snapshot.layout import OUTPUT, is_in_output
from gpuq_sdk.snapshot.manifest import MAX_ENTRIES, ancestors, with_ancestors
from gpuq_sdk.snapshot.tree import FileStat, IsAllowed, Tree, is_any
from gpuq_sdk.tool_folders import is_environment_or_cache
from gpuq_worker.checkpoint import saves
from gpuq_worker.checkpoint.selection import Selection

# With the folder that it is restored or fetched into, a path must stay under the system's 4,096.
MAX_PATH = 3000
MAX_ACTIVE = 2000
ACTIVE_NS = 60 * 10**9
SPECIAL = "is a socket, a pipe or a device"
TOO_LONG = "has too long a path"
UNREADABLE = "cannot be read"
TOO_MANY = f"takes the job past {MAX_ENTRIES:,} files"
GONE = FileStat(0, 0, 0, 0, 0)
"""Stands in a baseline for a path that an earlier attempt has deleted."""


class Written:
    """One job's files. The *baseline* is what its folder held before: its workdir, and what its
    installers and its --setup made. Only one thread may use it at a time.
    """

    def __init__(
        self,
        root: bytes,
        selection: Selection,
        baseline: dict[bytes, FileStat],
        is_own: IsAllowed = is_any,
    ) -> None:
        self._is_own = is_own
        self._root = root
        self.baseline = baseline
        self.select(selection)

    def select(self, selection: Selection) -> None:
        self.selection = selection
        self._seen: dict[bytes, FileStat] = {}
        self._listings: dict[bytes, tuple[int, set[bytes]]] = {}
        """For each folder, its stamp when it was listed, and its entries."""
        self._written: dict[bytes, FileStat] = {}
        self._for_checkpoints: dict[bytes, FileStat] = {}
        self._active = {b""}
        self._deleted = set[bytes]()
        self.size = 0
        """The bytes of the files for the checkpoints."""
        self.unstorable: dict[bytes, str] = {}
        """The entries that no snapshot can hold, each with the reason."""
        self.caches: set[bytes] = set()
        """The environments and caches that were left out."""

    def scan(self) -> Tree:
        """What a checkpoint is to hold."""
        self._look_at(self._active)
        deleted = filter(self.selection.is_for_checkpoints, self._deleted)
        return Tree(dict(self._for_checkpoints), deleted=sorted(deleted))

    def sweep(self, folders_only: bool = False) -> bool:
        """Finds new files in any folder, and unless `folders_only` every changed file too.

        Returns whether it has found any for the checkpoints that a scan would have missed.
        """
        self._look_at(self._active)
        before = len(self._active), len(self._for_checkpoints)
        self._look_at((self._listings if folders_only else self._seen).keys() - self._active)
        has_found = before != (len(self._active), len(self._for_checkpoints))
        if len(self._active) > MAX_ACTIVE and not folders_only:
            since = time.time_ns() - ACTIVE_NS
            nodes = ((path, self._seen[path]) for path in self._active if path)
            recent = [p for p, n in nodes if n.ctime_ns > since or saves.is_likely_a_save(p)]
            self._active = {b"", *with_ancestors(recent)}
        return has_found

    def result(self) -> Tree:
        self.sweep()
        if self.selection.is_only_output:
            return self.scan()
        return Tree(dict(self._written), deleted=sorted(self._deleted))

    def take_baseline(self) -> dict[bytes, FileStat]:
        """Returns all that the folder holds now, to be the baseline of another Written."""
        nodes = {}
        folders = [b""]
        for folder in folders:
            for path in self._entries_of(folder):
                if (node := self._admit(path)) is not None:
                    nodes[path] = node
                    if stat.S_ISDIR(node.mode):
                        folders.append(path)
        return nodes

    def _look_at(self, paths: Iterable[bytes]) -> None:
        is_first = not self._listings
        due = deque(sorted(paths))
        while due:
            path = due.popleft()
            if path and path.rpartition(b"/")[0] not in self._listings:
                continue  # Its folder has gone meanwhile.
            before = self._seen.get(path)
            node = self._stat(path)
            if path and node != before:
                node = self._admit(path, node)
                if before and not (node and stat.S_IFMT(node.mode) == stat.S_IFMT(before.mode)):
                    self._forget(path)
                if node is not None:
                    self._note(path, node)
            if node is not None and stat.S_ISDIR(node.mode):
                due += self._list_if_changed(path, node)
        if is_first:
            unseen = self.baseline.keys() - self._seen.keys()
            self._deleted = {p for p in unseen if self._stat(p) is None and not is_in_output(p)}

    def _list_if_changed(self, folder: bytes, node: FileStat) -> list[bytes]:
        """Returns the folder's entries that were not in it, or were left out, when it was last listed."""
        stamp, known = self._listings.get(folder, (0, set()))
        if stamp == node.stamp:
            return []
        stamp = node.settled_stamp()
        present = self._entries_of(folder)
        if len(self._written) + len(set(present) - known - self.baseline.keys()) > MAX_ENTRIES:
            self.unstorable[folder] = TOO_MANY
            present = sorted(known)
        for path in known.difference(present):
            self._forget(path)
        self._listings[folder] = stamp, set(present)
        return [path for path in present if path not in self._seen]

    def _entries_of(self, folder: bytes) -> list[bytes]:
        try:
            names = sorted(os.listdir(self._root + b"/" + folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError:
            self.unstorable[folder] = UNREADABLE
            return []
        return [folder + b"/" + name for name in names] if folder else names

    def _stat(self, path: bytes) -> FileStat | None:
        try:
            # A job may make output/ a link, to have a folder that lies elsewhere kept.
            whole = self._root + b"/" + path
            is_followed = not path or (path == OUTPUT and self._is_own(whole))
            return FileStat.of(whole + b"/." if is_followed else whole)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            self.unstorable[path] = UNREADABLE
            return None

    def _admit(self, path: bytes, node: FileStat | None = None) -> FileStat | None:
        """Returns the path's node, unless it is gone or is left out."""
        if (node := node or self._stat(path)) is None:
            return None
        is_folder = stat.S_ISDIR(node.mode)
        whole = self._root + b"/" + path
        if is_excluded := self.selection.excludes(path, is_folder):
            return None
        is_asked_for = is_excluded is False or (is_folder and self.selection.is_named(path))
        if is_folder and not is_asked_for and is_environment_or_cache(whole):
            self.caches.add(path)
            return None
        if not (is_folder or node.is_file or node.target):
            self.unstorable[path] = SPECIAL
        elif len(path) > MAX_PATH:
            self.unstorable[path] = TOO_LONG
        else:
            return node
        return None

    def _note(self, path: bytes, node: FileStat) -> None:
        shipped = self.baseline.get(path)
        self._seen[path] = shipped if shipped == node else node
        self._deleted.discard(path)
        self.unstorable.pop(path, None)
        is_same = shipped == node or (shipped and stat.S_ISDIR(node.mode & shipped.mode))
        if is_same and path not in self._written and not self.selection.is_named(path):
            return
        if node.is_file and not os.access(self._root + b"/" + path, os.R_OK):
            self._forget(path)
            self.unstorable[path] = UNREADABLE
            return
        self._add(self._written, path)
        if self.selection.is_for_checkpoints(path):
            self.size += node.size - self._for_checkpoints.get(path, GONE).size
            self._add(self._for_checkpoints, path)
        if path in self._for_checkpoints or stat.S_ISDIR(node.mode):
            has_active_folder = path.rpartition(b"/")[0] in self._active
            self._active |= {path} if has_active_folder else with_ancestors([path])

    def _add(self, table: dict[bytes, FileStat], path: bytes) -> None:
        """Each path comes after its folder."""
        missing = () if path.rpartition(b"/")[0] in table else ancestors(path)
        table |= {each: self._seen[each] for each in (*missing, path)}

    def _forget(self, top: bytes) -> None:
        paths = [top]
        for path in paths:
            paths += self._listings.pop(path, (0, ()))[1]
            self.size -= self._for_checkpoints.pop(path, GONE).size
            for table in (self._seen, self._written, self.unstorable):
                table.pop(path, None)
            self._active.discard(path)
            self.caches.discard(path)
            if path in self.baseline and not is_in_output(path) and self._stat(path) is None:
                self._deleted.add(path)
