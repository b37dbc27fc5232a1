"""Gives each run that a job opens in a tracker the id that it had in an earlier attempt."""

from __future__ import annotations

from typing import Any

from gpuq_hook import channel, program
from gpuq_hook.identity import digest


class Tracker:
    """A run is matched by its name and settings if those have stayed the same, and else by its turn."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._taken: set[str] = set()
        self._turn = 0

    def earlier_id(self, settings: Any) -> str | None:
        runs = [each for each in channel.orders()["tracked"] if self._is_own(each["owner"])]
        free = [each for each in runs if each["id"] not in self._taken]
        alike = [each for each in free if each["settings"] == digest(settings)]
        in_turn = [each for each in free if each in runs[self._turn : self._turn + 1]]
        if not (found := alike or in_turn):
            return None
        self._turn = runs.index(found[0])
        return str(found[0]["id"])

    def note(self, settings: Any, run_id: str) -> None:
        self._taken.add(run_id)
        self._turn += 1
        channel.tell("tracked", owner=self._owner(), settings=digest(settings), id=run_id)

    def _owner(self) -> str:
        run = program.current().identity
        return f"{self._name} {program.place()[0]} {run.exact} {run.first}"

    def _is_own(self, owner: str) -> bool:
        *kind, exact, first = owner.split(" ")
        is_alike = kind == self._owner().split(" ")[:2]
        return is_alike and program.current().identity.is_same_as(exact, first)
