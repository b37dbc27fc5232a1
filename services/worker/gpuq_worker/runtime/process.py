"""Turns a command into an Order, which is the request that the keeper carries out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from gpuq_worker.keeper.run import Order


@dataclass(frozen=True)
class Command:
    """A program to run in the job's folder."""

    arguments: Sequence[str]
    variables: Mapping[str, str]


class Runtime(Protocol):
    """A way of running commands."""

    def make_order(self, command: Command, base: Order) -> Order:
        """Returns `base`, which has the attempt's folder, log and locks, with the command filled in."""


class ProcessRuntime:
    """Runs commands as plain processes of the node, under the worker's own user."""

    def make_order(self, command: Command, base: Order) -> Order:
        return replace(base, command=list(command.arguments), env=dict(command.variables))
