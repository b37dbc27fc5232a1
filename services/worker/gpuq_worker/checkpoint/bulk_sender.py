"""Stores the files that capture/bulk.py has set aside, whenever no checkpoint needs the link."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.manifest import with_ancestors
from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint.capture.watch import MIN_POLL_SECONDS, Watch
from gpuq_worker.checkpoint.uploader import AbandonedError, Uploader
from gpuq_worker.keeper.clock import now
from gpuq_worker.threads import lower_priority

log = logging.getLogger(__name__)


class BulkSender:
    """Has at most one upload under way, in a thread of its own."""

    def __init__(self, uploader: Uploader, must_wait: Callable[[], bool]) -> None:
        self._uploader = uploader
        self._must_wait = must_wait
        self._upload: Future[None] | None = None
        self._sent: dict[bytes, FileStat] = {}
        self._is_wanted = True
        self._not_before = 0.0
        self.trouble = ""

    @property
    def is_busy(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def advance(self, watch: Watch) -> bool:
        """Call after each poll. Returns whether stored files have just joined the checkpoints."""
        if self._upload is None:
            if watch.bulk.files and now() >= self._not_before and (files := watch.settled_bulk()):
                self._begin(watch, files)
        elif self._upload.done():
            return self._end(watch, self._upload)
        else:
            self._check_wanted(watch.bulk.files)
        return False

    def finish(self, wanted: Mapping[bytes, FileStat]) -> None:
        self._check_wanted(wanted)
        wait([self._upload] if self._upload else [])

    def _check_wanted(self, files: Mapping[bytes, FileStat]) -> None:
        """The job may delete the files, and its user may exclude them."""
        left = sum(node.size for path, node in self._sent.items() if files.get(path) == node)
        self._is_wanted &= 2 * left > sum(node.size for node in self._sent.values())

    def _begin(self, watch: Watch, files: dict[bytes, FileStat]) -> None:
        self._sent = files
        self._is_wanted = True
        present = watch.scan_all().nodes
        # What was stored before stays in, since a capture may be about to refer to it.
        paths = with_ancestors(
            p for p, n in (watch.last.bulk | files).items() if present.get(p) == n
        )
        tree = Tree({path: node for path, node in present.items() if path in paths})
        thread = ThreadPoolExecutor(1, initializer=lower_priority)
        store = self._uploader.store_bulk
        self._upload = thread.submit(copy_context().run, store, tree, self._give_way)
        thread.shutdown(wait=False)

    def _give_way(self) -> None:
        while self._is_wanted and self._must_wait():
            time.sleep(MIN_POLL_SECONDS)
        if not self._is_wanted:
            raise AbandonedError("its files have gone")

    def _end(self, watch: Watch, upload: Future[None]) -> bool:
        self._upload = None
        self.trouble = ""
        if (error := upload.exception()) is not None:
            if not isinstance(error, AbandonedError):
                is_bug = not isinstance(error, GpuqError | OSError)
                log.warning("large files were not stored: %s", error, exc_info=is_bug and error)
                self.trouble = f"its large files could not be stored: {error}"
                self._not_before = now() + self._uploader.pause_when_full
            return False
        assert self._uploader.bulk is not None
        stamps = {entry.stamp for entry in self._uploader.bulk.manifest.entries}
        watch.last.bulk = {
            p: n for p, n in (watch.last.bulk | self._sent).items() if n.stamp in stamps
        }
        watch.bulk.note_stored(self._sent)
        # The watch must not take them for files that the job has just written.
        stored = {p: n for p, n in watch.scan().nodes.items() if watch.last.bulk.get(p) == n}
        watch.tree = Tree(watch.tree.nodes | stored, deleted=watch.tree.deleted)
        return True
