"""Where an attempt lives on its node: its folders, its log and its confinement."""

import asyncio
import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuq_sdk.contract.limits import AHEAD
from gpuq_sdk.v1.worker_service_pb2 import Fence
from gpuq_worker.keeper.run import Exit, Order
from gpuq_worker.keeper.spool import Spool
from gpuq_worker.prepare.cell import Cell
from gpuq_worker.resources import Resources
from gpuq_worker.runtime.container import SCRIPTS
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command

CONFINED_USER = "confined-user"
"""The file in an attempt's folder that tells a restarted worker its user, unless that is an admin."""


class JobLog:
    """The file that the keeper writes the job's output to, and gpuq its own remarks."""

    def __init__(self, path: Path, secrets: Sequence[str]) -> None:
        self.path = path
        self.times = path.with_name("log-times")
        self.secrets = secrets
        self.notes: list[str] = []
        """The notes that the job's status is to show."""

    def say(self, text: str) -> None:
        is_in_line = not (self.tail() or b"\n").endswith(b"\n")
        spool = Spool(str(self.path), self.secrets)
        spool.write((b"\n" if is_in_line else b"") + os.fsencode(f"[gpuq] {text}\n"))
        spool.close()

    def tell(self, text: str) -> None:
        """Adds a note to both the job's log and its status."""
        self.notes.append(text)
        self.say(text)

    def tail(self, start: int = 0) -> bytes:
        """Returns the last few kilobytes, but nothing before `start`."""
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - 8192))
            return file.read()
        return b""


class Site:
    """It needs nothing but the attempt's fence, so a restarted worker can find a folder again."""

    def __init__(
        self, resources: Resources, fence: Fence, user: str = "", secrets: Sequence[str] = ()
    ) -> None:
        self.resources = resources
        self.fence = fence
        self.folder = resources.attempts / f"{fence.job_id}.{fence.generation}"
        self.job_dir = resources.node.jobs / str(fence.job_id)
        """Where the keeper puts `work` while a command runs."""
        if self.is_ahead:
            # The job itself may be running in its folder on this node.
            self.folder = resources.ahead / os.urandom(8).hex()
            self.job_dir = resources.node.jobs / f"ahead-{resources.name}"
        self.work = self.folder / "work"
        self.beside = self.folder / "beside"
        """What a namespace shows as the folder above the job's."""
        self.save_lock = self.folder / "save.lock"
        self.log = JobLog(self.folder / "log", secrets)
        with suppress(OSError):
            user = user or (self.folder / CONFINED_USER).read_text()
        self.cell = Cell(resources, user, self.folder, self.job_dir)
        self.uses = ExitStack()
        """Keeps the job's inputs and environment in the cache."""
        self.layer_use = ExitStack()
        """Keeps the job's layer over the node's Python from the next job."""

    @property
    def is_ahead(self) -> bool:
        """It belongs to no attempt, and serves only to fill the cache for a job that may come."""
        return self.fence.generation == AHEAD

    def order(self, command: Command, revision: int, gpu_locks: Sequence[str] = ()) -> Order:
        """Of two orders that want a lock, the one with the higher etcd revision wins."""
        base = Order(
            secrets=list(self.log.secrets),
            log=str(self.log.path),
            prepared=str(self.work),
            folder=str(self.job_dir),
            beside=str(self.beside),
            locks=[f"job-{self.job_dir.name}", *gpu_locks],
            rank=revision,
            grace=0,
        )
        return command.runtime.make_order(command, base, self.cell.confinement(command.writable))

    def place(self, keeper: KeeperClient, command: Command, ended: asyncio.Future[Exit]) -> Place:
        scripts = self.folder / SCRIPTS
        # A user's own Python beside the job must not be taken for the job's.
        variables = {n: v for n, v in command.variables.items() if not n.startswith("GPUQ_HOOK")}
        return Place(keeper, command.runtime, self.job_dir, variables, ended, self.cell, scripts)

    def inside(self, path: str | Path) -> Path:
        """A path in the job's folder that gpuq may write to. No command may be running."""
        place = self.work / path
        is_inside = Path(os.path.realpath(place)).is_relative_to(os.path.realpath(self.work))
        if self.cell.user and not is_inside:
            raise OSError(errno.EACCES, f"{path} leads out of the job's folder, through a link")
        return place


def key_of(folder: Path) -> tuple[int, int] | None:
    """The job and the attempt that a folder is named for. A user may have left other names there."""
    job_id, _, generation = folder.name.partition(".")
    is_ours = job_id.isdecimal() and generation.isdecimal() and folder.is_dir()
    return (int(job_id), int(generation)) if is_ours else None
