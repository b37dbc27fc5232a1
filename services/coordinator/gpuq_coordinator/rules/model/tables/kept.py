"""The folders that failed jobs have left on their nodes."""

from collections.abc import Callable
from typing import NamedTuple


class Kept(NamedTuple):
    """One folder. Its job may have left memory, so this repeats what is needed of the record."""

    generation: int
    until: float
    keeps_node: bool


class KeptTable(dict[str, dict[int, Kept]]):
    """The folders by worker, and then by job. A new leader learns them from the workers' hellos."""

    def __init__(self, dispatch: Callable[[str], None]) -> None:
        self._dispatch = dispatch

    def of(self, worker: str) -> dict[int, Kept]:
        return self.get(worker, {})

    def add(self, worker: str, job_id: int, kept: Kept) -> None:
        self.setdefault(worker, {})[job_id] = kept
        self._dispatch(worker)

    def discard(self, worker: str, job_id: int) -> None:
        if self.of(worker).pop(job_id, None) is not None:
            self._dispatch(worker)
            if not self[worker]:
                del self[worker]
