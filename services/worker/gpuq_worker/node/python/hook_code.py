"""Puts a copy of gpuq_hook where jobs and their containers can read it.

A job keeps its copy to the end, even if the worker is upgraded meanwhile.
"""

import logging
import secrets
import shutil
from pathlib import Path

import gpuq_hook

log = logging.getLogger(__name__)

VARIABLE = "GPUQ_HOOK_CODE"
PATH_FILE = (
    f'import os, sys; "{VARIABLE}" in os.environ and sys.path.insert(0, os.environ["{VARIABLE}"])\n'
)
"""For a layer's site-packages. It leads Python to the hook even if the job has replaced PYTHONPATH."""


class HookCode:
    """A folder with the package, and its startup.py as sitecustomize.py."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"hook-{secrets.token_hex(4)}"
        self._is_there = False
        self.provide()

    def provide(self) -> bool:
        """Returns whether the copy is there. On a full disk, a later job tries again."""
        if not self._is_there:
            source = Path(gpuq_hook.__file__).parent
            try:
                shutil.copytree(source, self.folder / source.name, dirs_exist_ok=True)
                shutil.copy(source / "startup.py", self.folder / "sitecustomize.py")
                self._is_there = True
            except OSError as error:
                log.warning("jobs run without the hook, since it cannot be copied: %s", error)
        return self._is_there
