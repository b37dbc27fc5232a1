"""The node's own Python, as jobs without --requirements get it."""

import os
import secrets
import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from gpuq_sdk.files import write_private
from gpuq_worker.node.python import interpreter, layer
from gpuq_worker.node.python.interpreter import Interpreter
from gpuq_worker.node.python.layer import Environment


@dataclass(frozen=True)
class _Layer:
    """A layer that has been made, and how to tell whether a job has installed anything since."""

    folder: Path
    environment: Environment
    watched: list[str]
    """The folders that an install changes, in the layer and on the node."""
    original_mtimes: list[int]
    """The modification times of those folders when the layer was made."""


class NodePython:
    """Gives each job a *layer*: a thin virtual environment on top of the node's Python.

    If the job installs nothing, that user's next job gets the same layer.
    """

    def __init__(self, python: str, folder: Path, discard: Callable[[Path], None]) -> None:
        self.program, self._folder, self._discard = python, folder, discard
        self.interpreter = interpreter.probe(python, interpreter.inherited())
        self._free: dict[str | None, list[_Layer]] = {None: []}
        """By the confined user who has had them, which is "" for admins and None for nobody yet."""
        # Make a layer now, so that the first job need not wait. On a full disk, that job tries again.
        with suppress(OSError):
            self._free[None] += [self._make(self.interpreter)] if self.interpreter else []

    @property
    def places(self) -> list[str]:
        """What a job must be able to read in order to run this Python."""
        if (found := self.interpreter) is None:
            return [os.path.dirname(self.program), str(self._folder)]
        return [*found.places, *found.packages, *found.scripts, os.path.dirname(found.executable)]

    def lend(self, uses: ExitStack, user: str) -> Environment:
        """The layer is the caller's alone until `uses` closes."""
        if self.interpreter is None:
            return self._without_layer()
        own = self._free.setdefault(user, [])
        free = own or self._free[None]
        found = free.pop() if free else self._make(self.interpreter)
        if found.original_mtimes != _times(found.watched):
            self._discard(found.folder)
            return self.lend(uses, user)
        uses.callback(own.append, found)
        return found.environment

    def _make(self, base: Interpreter) -> _Layer:
        folder, interpreter_folder = (
            self._folder / secrets.token_hex(4),
            os.path.dirname(base.executable),
        )
        on_path = interpreter_folder in os.environ.get("PATH", os.defpath).split(os.pathsep)
        environment = layer.make(folder, base, [] if on_path else [interpreter_folder])
        own = (folder, folder / "bin", layer.site_packages(folder, base))
        watched = [*map(str, own), *base.scripts]
        return _Layer(folder, environment, watched, _times(watched))

    def _without_layer(self) -> Environment:
        """Makes `python` and `python3` scripts for an interpreter that cannot have a layer, such as
        Python 2.
        """
        for name in ("python", "python3"):
            if not (self._folder / name).exists():
                write_private(
                    self._folder / name, f'#!/bin/sh\nexec {shlex.quote(self.program)} "$@"\n'
                )
                (self._folder / name).chmod(0o700)
        return Environment([str(self._folder)])


def _times(folders: list[str]) -> list[int]:
    times = []
    for folder in folders:
        with suppress(FileNotFoundError):
            times.append(os.stat(folder).st_mtime_ns)
    return times
