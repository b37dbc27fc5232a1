"""Shares a worker's memory among its downloads, and a node's link between attempts and warming."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from gpuq_sdk.files import try_lock
from gpuq_sdk.snapshot.manifest import MAX_CHUNK
from gpuq_sdk.snapshot.reader import THREADS
from gpuq_sdk.snapshot.restore import Restore
from gpuq_worker.node.state_folder import Node


class _Lane:
    """However many restores share a lane, they hold as few chunks in memory as one does."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(THREADS)
        self._queue = threading.Lock()
        """Held while waiting for a slot, so that a thread which frees one cannot take it straight back."""

    @contextmanager
    def slot(self, check: Callable[[], None]) -> Iterator[None]:
        with self._queue:
            self._slots.acquire()
        try:
            check()
            yield
        finally:
            self._slots.release()


class Downloads:
    """Small snapshots have a lane of their own, because the environment's build waits for the code."""

    def __init__(self, node: Node) -> None:
        self._busy_file = node.cache / "downloading"
        """Each attempt on the node holds a shared lock on it while it downloads."""
        self._small, self._large = _Lane(), _Lane()

    def run(self, restore: Restore, check: Callable[[], None]) -> None:
        """Runs an attempt's restore. `check` may raise an error to end it."""
        restore.turn = partial(self._lane_of(restore).slot, check)
        with self.for_attempt():
            restore.run()

    def for_attempt(self) -> AbstractContextManager[None]:
        """Makes the node's warmings pause."""
        return _shared_lock(self._busy_file)

    def wait_for_attempts(self, check: Callable[[], None], digest: bytes) -> None:
        """Returns once no attempt on the node downloads, or one needs this input."""
        while _is_locked(self._busy_file) and not _is_locked(self._need_file(digest)):
            check()
            time.sleep(0.05)

    def needing(self, digest: bytes) -> AbstractContextManager[None]:
        """Tells the node that an attempt needs this input now, which a warming may be fetching."""
        return _shared_lock(self._need_file(digest))

    def run_ahead(self, restore: Restore, check: Callable[[], None], digest: bytes = b"") -> None:
        """Runs a restore that pauses while any attempt on the node downloads, unless one needs it."""
        lane = self._lane_of(restore)

        def check_alive() -> None:
            check()
            restore.advance(0)

        @contextmanager
        def turn() -> Iterator[None]:
            self.wait_for_attempts(check_alive, digest)
            with lane.slot(check):
                yield

        restore.turn = turn
        restore.run()

    def _need_file(self, digest: bytes) -> Path:
        # Digests share 256 files, so that none has to be deleted. A clash only ends a pause early.
        return self._busy_file.with_name(f"needed-{digest[:1].hex()}")

    def _lane_of(self, restore: Restore) -> _Lane:
        size = sum(entry.size for entry in restore.entries)
        return self._small if size <= MAX_CHUNK else self._large


@contextmanager
def _shared_lock(file: Path) -> Iterator[None]:
    """It goes on without the lock rather than wait, since a worker may be frozen in _is_locked()."""
    lock = try_lock(file, shared=True)
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)


def _is_locked(file: Path) -> bool:
    if (lock := try_lock(file)) is not None:
        os.close(lock)
    return lock is None
