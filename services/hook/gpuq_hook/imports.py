"""Applies an adapter once the job has imported its framework.

Every Python of a job runs this at its start, so it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import os
import sys

from gpuq_hook import devices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ARGUMENTS = list(sys.argv)
FIRST_VARIABLES = dict(os.environ)
FIRST_FOLDER = os.getcwd()
"""These three are as the process was started."""
parsers: list[Any] = []
"""The ArgumentParsers that have parsed anything, each with its result."""
MAX_PARSERS = 8
_LAUNCHERS = ("accelerate", "accelerate-launch", "deepspeed", "ds", "torchrun", "-m")


def start() -> None:
    devices.keep_to_own()
    names = os.listdir(os.path.join(os.path.dirname(__file__), "adapters"))
    finder: Any = _Finder({name[:-3] for name in names if not name.startswith("_")})
    sys.meta_path.insert(0, finder)
    for name in finder.adapters & sys.modules.keys():  # A .pth file has imported it.
        finder.load(name)
    entry = os.path.basename(ARGUMENTS[0])
    if entry in _LAUNCHERS and ("GPUQ_NODE_ADDRESSES" in os.environ or entry == "deepspeed"):
        from gpuq_hook import channel, launchers

        channel.carefully(launchers.complete_own_arguments)
    if entry and entry in os.environ.get("GPUQ_HOOK_PROGRAMS", "").split("/"):
        from gpuq_hook import channel, guessing

        channel.carefully(guessing.add_resume_arguments)


class _Finder:
    """An adapter is the file in adapters/ that has a package's name. Its PATCHES name that package's
    modules, each with the function that is to patch it.
    """

    def __init__(self, adapters: set[str]) -> None:
        self.adapters = adapters
        self._patches: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.adapters and name not in self._patches:
            return None
        following = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in following:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None

    def load(self, name: str) -> None:
        """Reads a package's adapter, and patches those of its modules that are there already."""
        if name in self.adapters:
            self.adapters.remove(name)
            try:
                adapter = __import__(f"gpuq_hook.adapters.{name}", fromlist=["PATCHES"])
                self._patches.update(adapter.PATCHES)
            except Exception:
                return
        for each in [each for each in self._patches if _is_imported(each, name)]:
            try:
                self._patches.pop(each)(sys.modules[each])
            except Exception as error:
                from gpuq_hook import channel

                channel.step_aside(error, f"this version of {each.partition('.')[0]}")


def _is_imported(name: str, just_now: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and (name == just_now or not getattr(spec, "_initializing", False))


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, finder: _Finder) -> None:
        self._spec = spec
        self._real: Any = spec.loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        self._finder.load(self._spec.name)
