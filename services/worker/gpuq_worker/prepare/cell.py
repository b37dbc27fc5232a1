"""One job's confinement: its own places on the node, and the agent's work on its behalf.

The agent is not confined. So whatever it runs of such a job's, or opens by a path that the job has
chosen, must go through here.
"""

import json
import os
import secrets
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from gpuq_hook import names
from gpuq_host import in_place
from gpuq_worker.keeper import landlock
from gpuq_worker.keeper.confinement import Confinement
from gpuq_worker.node.python.interpreter import PROBE_SECONDS, run_quietly
from gpuq_worker.resources import Resources

T = TypeVar("T")


class Cell:
    """For an admin's job, or on a worker with --trust-users, it has no user and limits nothing."""

    def __init__(self, resources: Resources, user: str, folder: Path, job_dir: Path) -> None:
        """`folder` is the attempt's."""
        self._resources, self._guests = resources, resources.guests
        self.user = "" if self._guests.trusts_users else user
        self.key = _key_of(self.user)
        """It ends the keys of the cache's entries that only this user's jobs may use."""
        self.home, self.tmp = folder / "home", folder / "tmp"
        self.cache = self.home / ".cache"
        """The user's folder that outlasts the job. A confined job has it as ~/.cache too."""
        self._work = (folder / "work", job_dir)
        self.readable = [folder, resources.hook_code.folder]
        self.writable = [self.home, self.tmp, folder / "env", folder / "save.lock"]
        self.writable.append(folder / names.WRITABLE)
        self._is_enforced = bool(self.user and self._guests.enforced)
        self._has_namespace = self._is_enforced and resources.has_namespaces
        self.has_own_tmp = self._has_namespace and not self._guests.needs_nodes_tmp
        # A socket's path can have only 108 bytes, and PyTorch's data loaders put theirs in TMPDIR.
        self._short_tmp = Path("/tmp" if self.has_own_tmp else f"/tmp/gpuq-{secrets.token_hex(6)}")

    def variables(self) -> dict[str, str]:
        """What the job inherits from the node."""
        if not self.user:
            return self._resources.job_env | self._guests.passed
        own = {"HOME": str(self.home), "TMPDIR": str(self._short_tmp)}
        own["HF_TOKEN_PATH"] = str(self.home / ".hf-token")  # ~/.cache outlasts the job.
        return own | self._guests.variables(self._resources.job_env)

    def furnish(self, uses: ExitStack, owner: str) -> None:
        """Opens the owner's cache, and makes a confined job's home and its temporary folder."""
        cache = self.cache = uses.enter_context(self._resources.cache.of_user(_key_of(owner)))
        if not self.user:
            return
        for folder in (self.home, self.tmp, self.tmp.with_name("env")):
            folder.mkdir(exist_ok=True)
        self.writable.append(cache)
        if not os.path.lexists(self.home / ".cache"):
            (self.home / ".cache").symlink_to(cache)
        if not self.has_own_tmp:
            self._short_tmp.symlink_to(self.tmp)
            uses.callback(self._short_tmp.unlink, missing_ok=True)

    def confinement(self, also_writable: Sequence[Path] = ()) -> Confinement | None:
        if not self._is_enforced:
            return None
        return Confinement(
            readable=[*self._guests.readable(), *map(str, self.readable)],
            writable=[*map(str, (*self.writable, *also_writable))],
            devices=self._guests.devices,
            has_namespace=self._has_namespace,
            tmp=str(self.tmp) if self.has_own_tmp else "",
        )

    def call(self, work: Callable[[], T], also_writable: Sequence[Path] = ()) -> T:
        """Does the work in a thread that can open only the job's files, and blocks until it is done.

        It must start no program, which could then read this process's memory.
        """
        if (limits := self.confinement([*self._work, *also_writable])) is None:
            return work()

        def confined() -> T:
            landlock.restrict(limits.readable, limits.writable, listable=["/proc"])
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, confined).result()

    def run(self, command: list[str], env: Mapping[str, str]) -> bytes:
        """Returns what a short command prints, or raises as subprocess.check_output() does."""
        if (limits := self.confinement()) is None:
            return run_quietly(command, env)
        order = {
            "confinement": vars(limits),
            "folder": str(self.tmp),
            "command": command,
            "env": dict(env),
        }
        return subprocess.check_output(
            [*in_place.PYTHON, "-m", "gpuq_worker.keeper.confinement"],
            input=json.dumps(order).encode(),
            cwd="/",  # An empty entry in PYTHONPATH must not lead to files of the job's.
            stderr=subprocess.DEVNULL,
            timeout=PROBE_SECONDS,
        )

    def on_node(self, path: bytes) -> bytes:
        """Where the node has what the job sees at this path."""
        if self.has_own_tmp and (path + b"/").startswith(b"/tmp/"):
            return os.fsencode(self.tmp) + path.removeprefix(b"/tmp")
        return path

    def holds(self, path: bytes | str | Path, *, to_read: bool = False) -> bool:
        """Whether the path, with all its links followed, leads to a file of the job's own."""
        if not self.user:
            return True
        real = Path(os.path.realpath(os.fsdecode(path)))
        places = (*self._work, *self.writable, *(self.readable if to_read else ()))
        return any(real.is_relative_to(place) for place in places)


def _key_of(user: str) -> str:
    return "-" + sha256(user.encode()).hexdigest()[:12] if user else ""
