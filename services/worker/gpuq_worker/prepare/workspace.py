"""One attempt's places on the node, and what the steps of its preparation have found out."""

import asyncio
import errno
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuq_sdk.contract.images import full_name
from gpuq_sdk.contract.limits import AHEAD
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_sdk.snapshot.remote import Remote, StoppedError
from gpuq_sdk.snapshot.restore import Restore
from gpuq_sdk.snapshot.tree import Node
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.manifest_pb2 import Entry
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_sdk.v1.worker_service_pb2 import Fence, Launch
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.checkpoint.saves import Save
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.keeper.run import Exit, Order
from gpuq_worker.keeper.spool import Spool
from gpuq_worker.node.python.layer import Environment
from gpuq_worker.prepare.cell import Cell
from gpuq_worker.resources import Resources
from gpuq_worker.runtime.container import SCRIPTS
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command, ProcessRuntime, Runtime

RunCommand = Callable[[Command, Callable[[], None]], bool]
"""Runs a command in the job's folder under the keeper, and says whether it succeeded. It calls the
function often meanwhile, and raises if the attempt is stopped."""
RANK = "rank"
"""The file in an attempt's folder that tells a restarted worker its rank, unless that is 0."""
CONFINED_USER = "confined-user"
"""Likewise for its user, unless that is an admin."""


@dataclass
class Restored:
    """What a checkpoint has put in the job's folder. Paths are relative to that folder."""

    stored: Stored
    entries: dict[bytes, Entry] = field(default_factory=dict)
    """What has been moved in so far."""
    progress: dict[bytes, Node] = field(default_factory=dict)
    """The restored files that are neither logs nor settings."""
    save: Save | None = None
    """The save to hand to the job."""


@dataclass
class Fetched:
    """A checkpoint that has been downloaded and verified, and is not in the job's folder yet."""

    restored: Restored
    entries: list[Entry]
    folder: Path
    claim: ExitStack
    """Keeps `folder` in the cache."""


@dataclass
class Base:
    """The shared part of a job's environment, and the requirements that it was built from."""

    prefix: Path
    requirements: Requirements


class Workspace:
    """The steps of the preparation fill this in, and the rest of the attempt reads it."""

    def __init__(self, resources: Resources, fence: Fence, launch: Launch, remote: Remote) -> None:
        self.resources, self.fence, self.launch, self.remote = resources, fence, launch, remote
        self.spec, self.scope = launch.spec, Scope(fence=fence)
        self.is_ahead = fence.generation == AHEAD
        """It belongs to no attempt, and serves only to fill the cache for a job that may come."""
        self.folder = resources.attempts / f"{fence.job_id}.{fence.generation}"
        self.job_dir = resources.node.jobs / str(fence.job_id)
        """Where the keeper puts `work` while a command runs."""
        if self.is_ahead:
            # The job itself may be running in its folder on this node.
            self.folder = resources.ahead / os.urandom(8).hex()
            self.job_dir = resources.node.jobs / f"ahead-{resources.name}"
        self.work, self.log = self.folder / "work", self.folder / "log"
        self.log_times = self.folder / "log-times"
        self.beside = self.folder / "beside"
        """What a namespace shows as the folder above the job's."""
        self.save_lock = self.folder / "save.lock"
        self.rounds = Rounds(lambda: resources.report(urgent=True))
        self.handed_over = threading.Event()
        """Ends the downloads once the chunks on their way have arrived, so that others can go on."""
        self.downloaded: list[int] = []
        """The bytes that each download took from the store."""
        self.inputs: dict[str, Path] = {}
        """Where the inputs lie in the cache."""
        self.fetched: Fetched | None = None
        self.base: Base | None = None
        self.uses = ExitStack()
        """Keeps the job's inputs and environment in the cache."""
        self.layer_use = ExitStack()
        """Keeps the job's layer over the node's Python from the next job."""
        self.needs_container = (
            bool(self.spec.image) and full_name(self.spec.image) != resources.image
        )
        self.image: tuple[str, dict[str, str]] | None = None
        """The id and the variables of the container's image."""
        self.runtime: Runtime = ProcessRuntime()
        user = launch.confined_user
        with suppress(OSError):
            user = user or (self.folder / CONFINED_USER).read_text()
        self.cell = Cell(resources, user, self.folder, self.job_dir)
        self.inherited = self.cell.variables()
        """The variables that the job gets from the node, or from its container."""
        self.selection = Selection(self.spec.save, self.spec.exclude)
        self.restored: Restored | None = None
        self.paths = [str(self.job_dir)]
        """The path at which the job sees its folder, and then the others that are to lead there."""
        self.is_moved = False
        """A container or a namespace shows the job its folder at those paths."""
        self.disk_free_at_start = 0
        self.environment = Environment()
        self.versions = ""
        """What was installed, if no earlier attempt had decided that."""
        self.damaged: list[str] = []
        self.notes: list[str] = []
        """The notes that the job's status is to show."""

    def check(self) -> None:
        """Raises StoppedError if no more should be downloaded."""
        self.remote.check()
        if self.handed_over.is_set():
            raise StoppedError("the download was handed over")

    def make_order(self, command: Command, base: Order) -> Order:
        """A container confines its commands itself."""
        order = self.runtime.make_order(command, base)
        if not order.container and (limits := self.cell.confinement(command.writable)):
            order.confinement = vars(limits)
        return order

    def place(
        self, keeper: KeeperClient, variables: Mapping[str, str], ended: asyncio.Future[Exit]
    ) -> Place:
        scripts = self.folder / SCRIPTS
        return Place(keeper, self.runtime, self.job_dir, variables, ended, self.cell, scripts)

    def inside(self, path: str | Path) -> Path:
        """A path in the job's folder that gpuq may write to. No command may be running."""
        place = self.work / path
        is_inside = Path(os.path.realpath(place)).is_relative_to(os.path.realpath(self.work))
        if self.cell.user and not is_inside:
            raise OSError(errno.EACCES, f"{path} leads out of the job's folder, through a link")
        return place

    def download(self, restore: Restore, input_digest: bytes = b"") -> None:
        downloads = self.resources.downloads
        try:
            if self.is_ahead:
                downloads.run_ahead(restore, self.check, input_digest)
            else:
                downloads.run(restore, self.check)
        finally:
            self.downloaded.append(restore.downloaded)

    def say(self, text: str) -> None:
        """Adds a line of gpuq's own to the job's log."""
        with open(self.log, "rb") as log:
            size = os.fstat(log.fileno()).st_size
            in_line = size > 0 and os.pread(log.fileno(), 1, size - 1) != b"\n"
        spool = Spool(str(self.log), self.secrets)
        spool.write((b"\n" if in_line else b"") + os.fsencode(f"[gpuq] {text}\n"))
        spool.close()

    def tell(self, text: str) -> None:
        """Adds a note to both the job's log and its status."""
        self.notes.append(text)
        self.say(text)

    @property
    def secrets(self) -> Sequence[str]:
        return list(self.spec.secrets.values())

    def end_of_log(self, start: int = 0) -> bytes:
        """Returns the log's last few kilobytes, but nothing before `start`, to explain a
        failure.
        """
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - 8192))
            return file.read()
        return b""
