"""Finds out whether a job goes on from the save that was restored for it, or starts over."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from blake3 import blake3

from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.snapshot.tree import Tree, look_up, open_file
from gpuq_sdk.v1.manifest_pb2 import Entry
from gpuq_sdk.v1.worker_service_pb2 import StartingPoint
from gpuq_worker.checkpoint import reads
from gpuq_worker.checkpoint.saves import Save
from gpuq_worker.keeper.clock import now

# A job may build its model and load its data for this long before it reads its checkpoint.
WARN_AFTER_SECONDS = 300
MAX_WATCHED = 200
REMEDY = (
    "--on-resume and the arguments that make it resume, like --on-resume '--resume {checkpoint}'"
)
_NUMBERS = re.compile(rb"[0-9][0-9.]*|-v[0-9]+")


class Resumption:
    """The checkpoint that an attempt started from, until the job has read it or gone on without."""

    def __init__(self, job_id: int, number: int, tell: Callable[[str], None]) -> None:
        """`number` is 0 for another job's checkpoint. `tell` gets a note if the job starts over."""
        self.start, self.was_read = StartingPoint(), False
        self._job_id, self._number, self._tell = job_id, number, tell
        self._reads: reads.Reads | None = None
        self._began = now()

    def watch(
        self,
        root: bytes,
        save: Save,
        entries: Mapping[bytes, Entry],
        scratch: Path,
        on_resume: bool,
    ) -> None:
        self._entries = entries
        self._root, self._save, self._on_resume = root, save, on_resume
        self._restored = {path: look_up(root, path) for path in save.alike}
        files = [os.path.join(root, path) for path in save.alike[:MAX_WATCHED]]
        self._reads = reads.watch(files, scratch)
        if self._reads is not None:
            self.start = StartingPoint(number=self._number)

    @property
    def is_undecided(self) -> bool:
        return self._reads is not None

    @property
    def warning(self) -> str:
        if not (
            self.is_undecided and self._save.is_model and now() > self._began + WARN_AFTER_SECONDS
        ):
            return ""
        return (
            f"the job has not read the restored {os.fsdecode(self._save.path)} in its first "
            f"{format_duration(WARN_AFTER_SECONDS)}; if it has started over, it needs {REMEDY}"
        )

    def has_been_read(self) -> bool:
        return self._reads is not None and self._reads.any_read()

    def observe(self, scan: Callable[[], Tree]) -> None:
        if self._reads is None:
            return
        # Scan before the last check for reads, or a job that reads and then saves could seem to
        # have only saved.
        tree = Tree() if self._reads.any_read() else scan()
        name = os.fsdecode(self._save.path)
        self.was_read = self._reads.any_read()
        if self.was_read or self._has_appended(tree):
            self.close()
            self.start = StartingPoint()
        elif self._has_saved_anew(tree):
            self.close()
            despite = ", although its --on-resume was added" if self._on_resume else ""
            self._conclude(
                f"the job saved anew without reading the restored {name}{despite}, so it has started over"
            )
        elif self._has_deleted(tree):
            self.close()
            self._conclude(f"the job deleted the restored {name} unread, so it has started over")

    def close(self) -> None:
        if self._reads is not None:
            self._reads.close()
            self._reads = None

    def _has_saved_anew(self, tree: Tree) -> bool:
        """Whether the job has rewritten a restored file, or written a model with a name like one."""
        changed = (
            p for p, node in tree.nodes.items() if node.is_file and node != self._restored.get(p)
        )
        if not self._save.is_model:
            return self._save.alike[0] in changed
        families = set(map(_family, self._restored))
        alike = (path for path in changed if _family(path) in families)
        return any(path in self._restored or not self._is_as_restored(path, tree) for path in alike)

    def _is_as_restored(self, path: bytes, tree: Tree) -> bool:
        entry, node = self._entries.get(path), tree.nodes[path]
        return entry is not None and (entry.size, entry.mtime_ns) == (node.size, node.mtime_ns)

    def _has_appended(self, tree: Tree) -> bool:
        """Whether the job has added to the restored file, which keeps the work without a read."""
        entry = self._entries[self._save.alike[0]]
        node = tree.nodes.get(entry.path)
        if node is None or not 0 < entry.size < node.size:
            return False
        with open_file(os.path.join(self._root, entry.path)) as file:
            file.seek(entry.size - (last := entry.pieces[-1]).size)
            return blake3(file.read(last.size)).digest() == last.hash

    def _has_deleted(self, tree: Tree) -> bool:
        """None of the restored files is left, under any name."""
        if any(look_up(self._root, path) for path in self._restored):
            return False
        inodes = {node.inode for node in self._restored.values() if node}
        return not any(node.inode in inodes for node in tree.nodes.values())

    def _conclude(self, what_happened: str) -> None:
        self.start = StartingPoint(number=self._number, ignored=True)
        if not self._number:
            self._tell(f"{what_happened}; submit it with {REMEDY}")
            return
        job, number = self._job_id, self._number
        self._tell(
            f"{what_happened}. Checkpoint {number} is kept; to go on from it, cancel this job "
            f"and run `gpuqctl rerun {job} --resume-from {job} --resume-checkpoint {number}` "
            f"with {REMEDY}"
        )


def _family(path: bytes) -> bytes:
    return _NUMBERS.sub(b"", os.path.basename(path))
