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

    def __init__(self, job_id: int, tell: Callable[[str], None]) -> None:
        """`tell` gets a note if the job starts over."""
        self.start = StartingPoint()
        self.was_read = False
        self.number = 0
        """The checkpoint's number, which is 0 for another job's."""
        self.why_started_over = ""
        self._job_id = job_id
        self._tell = tell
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
        """It replaces an earlier watch."""
        self.close()
        self._entries = entries
        self._root, self._save, self._on_resume = root, save, on_resume
        self._restored = {path: look_up(root, path) for path in save.alike}
        files = [os.path.join(root, path) for path in save.alike[:MAX_WATCHED]]
        self._reads = reads.watch(files, scratch)
        self._began = now()
        if self._reads is not None:
            self.start = StartingPoint(number=self.number)

    @property
    def is_undecided(self) -> bool:
        return self._reads is not None

    @property
    def warning(self) -> str:
        if self.why_started_over and self.number:
            job = self._job_id
            return (
                f"to go on from checkpoint {self.number}, cancel this job and run `gpuqctl rerun {job} "
                f"--resume-from {job} --resume-checkpoint {self.number}` with {REMEDY}"
            )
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
            self.note_resumed()
        elif self._has_saved_anew(tree):
            despite = ", although its --on-resume was added" if self._on_resume else ""
            self.note_started_over(f"it saved anew without reading the restored {name}{despite}")
        elif self._has_deleted(tree):
            self.note_started_over(f"it deleted the restored {name} unread")

    def note_resumed(self) -> None:
        self.close()
        self.start = StartingPoint()
        self.why_started_over = ""

    def note_started_over(self, why: str) -> None:
        self.close()
        if self.start.ignored:
            return
        self.start = StartingPoint(number=self.number, ignored=True)
        self.why_started_over = why
        kept = f"checkpoint {self.number} is kept" if self.number else f"submit it with {REMEDY}"
        self._tell(f"the job has started over, since {why}; {kept}")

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


def _family(path: bytes) -> bytes:
    return _NUMBERS.sub(b"", os.path.basename(path))
