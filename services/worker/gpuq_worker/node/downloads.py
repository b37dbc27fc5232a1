"""Shares a worker's memory among its downloads, and a node's link between attempts and warming."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuq_sdk.files import try_lock
from gpuq_sdk.snapshot.reader import THREADS
from gpuq_sdk.snapshot.restore import Restore
from gpuq_worker.node.state_folder import Node


class Downloads:
    """However many restores a worker runs at once, they hold as few chunks in memory as one does."""

    def __init__(self, node: Node) -> None:
        self._busy_file = node.cache / "downloading"
        """Each attempt on the node holds a shared lock on it while it downloads."""
        self._slots = threading.Semaphore(THREADS)
        self._queue = threading.Lock()
        """Held while waiting for a slot, so that a thread which frees one cannot take it straight back."""

    def run(self, restore: Restore, check: Callable[[], None]) -> None:
        """Runs an attempt's restore. `check` may raise an error to end it."""
        restore.turn = lambda: self._slot(check)
        lock = try_lock(self._busy_file, shared=True)
        try:
            restore.run()
        finally:
            if lock is not None:
                os.close(lock)

    def run_ahead(self, restore: Restore, check: Callable[[], None]) -> None:
        """Runs a restore that pauses while any attempt on the node downloads."""

        @contextmanager
        def turn() -> Iterator[None]:
            while (lock := try_lock(self._busy_file)) is None:
                check()
                restore.advance(0)
                time.sleep(0.05)
            os.close(lock)
            with self._slot(check):
                yield

        restore.turn = turn
        restore.run()

    @contextmanager
    def _slot(self, check: Callable[[], None]) -> Iterator[None]:
        with self._queue:
            self._slots.acquire()
        try:
            check()
            yield
        finally:
            self._slots.release()
