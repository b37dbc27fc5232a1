"""Turns a command into an Order, which is the request that the keeper carries out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from gpuq_worker.keeper.run import Order
from gpuq_worker.keeper.visits import Visit


@dataclass(frozen=True)
class Command:
    """A program to run in the job's folder."""

    arguments: Sequence[str]
    variables: Mapping[str, str]
    paths: Sequence[str] = ()
    """The paths at which a namespace is to show it that folder, if any."""
    writable: Sequence[Path] = ()
    """What it may write to beside the job's own places, if the job is confined."""


class Runtime(Protocol):
    """A way of running commands."""

    def make_order(self, command: Command, base: Order) -> Order:
        """Returns `base`, which has the attempt's folder, log and locks, with the command filled in."""

    def make_visit(self, command: Command, base: Visit) -> Visit:
        """The same for a user's command that is to run beside the job."""

    def root(self) -> str | None:
        """What to put before the job's absolute paths to reach them, or None if that is not known yet."""

    def first_process(self) -> int | None:
        """The id of the process that the job's descend from, if that is not the keeper."""

    def close(self) -> None:
        """Removes what the commands have left outside the attempt's folder. It may block."""


class ProcessRuntime:
    """Runs commands as plain processes of the node, under the worker's own user."""

    def make_order(self, command: Command, base: Order) -> Order:
        arguments, paths = list(command.arguments), list(command.paths)
        return replace(base, command=arguments, env=dict(command.variables), paths=paths)

    def make_visit(self, command: Command, base: Visit) -> Visit:
        return replace(base, command=list(command.arguments), env=dict(command.variables))

    def root(self) -> str | None:
        return ""

    def first_process(self) -> int | None:
        return None

    def close(self) -> None:
        """The keeper has ended every process, and nothing else is left."""
