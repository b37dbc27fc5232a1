"""Sets large downloads aside, so that checkpoints do not wait for them.

They are stored beside the checkpoints, and join those once they are. Until then a checkpoint has the
version of them that was stored before, or none. So only the order of the uploads is decided here.
"""

import os
from collections.abc import Callable, Iterable, Mapping

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot.layout import OUTPUT
from gpuq_sdk.snapshot.manifest import ancestors, with_ancestors
from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint import saves

MIN_BYTES = 256 * MIB
Nodes = Mapping[bytes, FileStat]


class Bulk:
    """`stored` gives the version of a file that the next checkpoint can refer to, if there is one."""

    def __init__(self, stored: Callable[[bytes], FileStat | None]) -> None:
        self._stored = stored
        self._burst: set[bytes] = set()
        """What the job wrote in one go. It may hold a mark that says "done", so it stays together."""
        self._has_save = False
        """A model in the burst has been written again."""
        self._data: set[bytes] = set()
        self.files: dict[bytes, FileStat] = {}
        """The files that are set aside, as the last scan saw them."""
        self.has_just_joined = False
        """Stored bulk waits for a capture, which a job that keeps adding to it must not put off."""

    def hide(self, tree: Tree) -> Tree:
        held = (self._burst | self._data) & tree.nodes.keys()
        self.files = {path: tree.nodes[path] for path in held if tree.nodes[path].is_file}
        if not held:
            return tree
        shown = {p: self._stored(p) if p in held else node for p, node in tree.nodes.items()}
        kept = with_ancestors(filter(shown.get, shown))
        nodes = {p: shown[p] or node for p, node in tree.nodes.items() if p in kept}
        return Tree(nodes, deleted=tree.deleted)

    def add_data(self, tree: Tree, growing: Iterable[bytes], is_locked: Callable[[], bool]) -> bool:
        """Sets aside the downloads that a save would wait for, and returns whether there are any.

        `growing` are the files that have been open and growing for long. What is written under the
        save lock, or into a new save's own folder, belongs to that save.
        """
        unsent = {p: node for p, node in tree.nodes.items() if node.is_file and not self._stored(p)}
        if _size(unsent) < MIN_BYTES and not self.files:
            return False
        new_saves = set(filter(saves.is_likely_a_save, unsent))
        data = {p for p in growing if p in unsent and unsent[p].size >= MIN_BYTES}
        if new_saves or self.files:
            data.update(filter(saves.is_likely_data, unsent))
        own_folders = set(map(os.path.dirname, new_saves)) - {b"", OUTPUT}
        data = {path for path in data - new_saves if own_folders.isdisjoint(ancestors(path))}
        if not data or (not self.files and sum(unsent[path].size for path in data) < MIN_BYTES):
            return False
        if is_locked():
            return False
        self._data |= with_ancestors(data)
        return True

    def add_burst(self, before: Nodes, new: Nodes, is_shard: bool) -> bool:
        """Sets aside what has settled since the last capture, if it is large and is not the job's
        save. `is_shard` says that other nodes may hold the rest of a save.
        """
        if self.files or self.has_just_joined or _size(new) < MIN_BYTES:
            return False
        if (
            is_shard
            and _size({p: n for p, n in new.items() if saves.is_likely_data(p)}) < MIN_BYTES
        ):
            return False
        # A first model may be a pretrained one, and is known as a save once it is written again.
        has_save = is_shard or any(map(saves.is_likely_a_save, before))
        if has_save and any(map(saves.is_likely_a_save, new)):
            return False
        self._burst, self._has_save = set(new), False
        return True

    def release_rewritten(self, earlier: Nodes) -> None:
        """A model that has changed since `earlier` is a save, and takes along what changes from then on."""
        changed = [p for p in self._burst if self.files.get(p) != earlier.get(p, self.files.get(p))]
        self._has_save |= any(map(saves.is_likely_a_save, changed))
        if self._has_save:
            self._burst.difference_update(changed)

    def note_stored(self, sent: Nodes) -> None:
        """Lets checkpoints have these files, and the burst that they were part of."""
        if not self._burst.isdisjoint(sent):
            self._burst.clear()
        unsent = (p for p in self._data if p in self.files and sent.get(p) != self.files[p])
        self._data = with_ancestors(unsent)
        self.has_just_joined = True


def _size(nodes: Nodes) -> int:
    return sum(node.size for node in nodes.values())
