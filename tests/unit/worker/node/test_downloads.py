from types import SimpleNamespace

import pytest

from gpuq_worker.node.downloads import Downloads


class PausedError(Exception):
    pass


class Restore:
    """Fetches one chunk, and raises rather than wait for its turn."""

    def __init__(self, meanwhile=lambda: None):
        self._meanwhile = meanwhile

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
