"""Holds a submission to its --max-parallel, by letting only so many of its ready jobs into lanes.

The jobs that are let in share their lanes with all other jobs of equal needs. So a thousand such
submissions cost a placement no more than one does.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sortedcontainers import SortedList

from gpuq_coordinator.rules.model.lanes import Needs


@dataclass(slots=True)
class _Group:
    """Ready jobs with equal needs. Every admitted one comes before every one that is held back."""

    admitted: SortedList[int]
    held_back: SortedList[int]


class Throttle:
    """The ready jobs of one submission.

    Each group of equal needs may fill all the free places, since another group may fit no worker.
    """

    def __init__(self, turn_of: Callable[[int], float]) -> None:
        self._turn_of = turn_of
        self.needs: dict[int, Needs] = {}
        """The needs of each ready job."""
        self._groups: dict[Needs, _Group] = {}

    def add(self, job_id: int, needs: Needs) -> None:
        self.needs[job_id] = needs
        if needs not in self._groups:
            self._groups[needs] = _Group(
                SortedList(key=self._turn_of), SortedList(key=self._turn_of)
            )
        self._groups[needs].held_back.add(job_id)

    def remove(self, job_id: int) -> None:
        needs = self.needs.pop(job_id)
        group = self._groups[needs]
        group.admitted.discard(job_id)
        group.held_back.discard(job_id)
        if not (group.admitted or group.held_back):
            del self._groups[needs]

    def next_held_back(self) -> int:
        """The job that gets the next free place, or 0."""
        firsts = (each.held_back[0] for each in self._groups.values() if each.held_back)
        return min(firsts, key=self._turn_of, default=0)

    def rebalance(self, free_places: int) -> tuple[list[int], list[int]]:
        """Returns the jobs that must leave their lanes, and then those that must enter them."""
        leaving, entering = [], []
        for group in self._groups.values():
            admitted, held_back = group.admitted, group.held_back
            while admitted and (
                len(admitted) > free_places
                or (held_back and self._turn_of(held_back[0]) < self._turn_of(admitted[-1]))
            ):
                leaving.append(admitted.pop())
                held_back.add(leaving[-1])
            while held_back and len(admitted) < free_places:
                entering.append(held_back.pop(0))
                admitted.add(entering[-1])
        return leaving, entering
