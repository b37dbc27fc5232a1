import threading
from types import SimpleNamespace

import pytest

from gpuq_sdk.snapshot.reader import THREADS
from gpuq_worker.node.downloads import Downloads
from tests.rig import background


class PausedError(Exception):
    pass


class Restore:
    """Fetches one chunk, and raises rather than wait for its turn."""

    def __init__(self, meanwhile=lambda: None, size=1 << 30):
        self._meanwhile, self.entries = meanwhile, [SimpleNamespace(size=size)]

    def run(self):
        with self.turn():
            self._meanwhile()

    def advance(self, count):
        raise PausedError


def test_a_warming_pauses_for_an_attempts_download_unless_an_attempt_needs_its_input(tmp_path):
    ours, neighbours = (Downloads(SimpleNamespace(cache=tmp_path)) for _ in range(2))

    def warm():
        with neighbours.needing(b"dataset"):
            ours.run_ahead(Restore(), tuple, b"dataset")
            with pytest.raises(PausedError):
                ours.run_ahead(Restore(), tuple, b"other")

    neighbours.run(Restore(warm), tuple)
    ours.run_ahead(Restore(), tuple, b"other")


def test_the_code_does_not_wait_behind_a_checkpoints_chunks(tmp_path):
    downloads = Downloads(SimpleNamespace(cache=tmp_path))
    begun, arrived = threading.Barrier(THREADS + 1), threading.Event()
    chunk = Restore(lambda: (begun.wait(), arrived.wait()))
    with background() as threads:
        for _ in range(THREADS):
            threads.submit(downloads.run, chunk, tuple)
        begun.wait()
        try:
            threads.submit(downloads.run, Restore(size=2000), tuple).result(30)
        finally:
            arrived.set()
