"""What the steps of a preparation work on, and the Setting that they lead to."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.remote import Remote, StoppedError
from gpuq_sdk.snapshot.restore import Restore
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import Entry
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_sdk.v1.worker_service_pb2 import AgreeEnvironmentRequest, Fence, Group, Launch
from gpuq_worker.checkpoint.saves import Save
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.node.python.layer import Environment
from gpuq_worker.prepare.site import Site
from gpuq_worker.resources import Resources
from gpuq_worker.runtime.process import ON_NODE, Command, Runtime

RunCommand = Callable[[Command, Callable[[], None]], bool]
"""Runs a command in the job's folder under the keeper, and says whether it succeeded. It calls the
function often meanwhile, and raises if the attempt is stopped."""


class NotAsAgreedError(GpuqError):
    """This node cannot have the packages or the image of the submit's first attempt."""


@dataclass(frozen=True)
class Restored:
    """A checkpoint that has been downloaded and verified. Paths are relative to the job's folder."""

    stored: Stored
    wanted: Sequence[Entry]
    folder: Path
    """Where those files lie until they are moved in."""
    claim: ExitStack
    """Keeps that folder in the cache."""
    entries: Mapping[bytes, Entry] = field(default_factory=dict)
    """What has been moved in so far."""
    progress: Mapping[bytes, FileStat] = field(default_factory=dict)
    """Of that, the files that are neither logs nor settings."""
    save: Save | None = None
    """The save to hand to the job."""


@dataclass(frozen=True)
class Setting:
    """What a job's commands run in. Each step that adds to it returns a new one."""

    inherited: Mapping[str, str]
    """The variables that the job gets from the node, or from its container."""
    paths: Sequence[str]
    """The path at which the job sees its folder, and then the others that are to lead there."""
    is_moved: bool = False
    """A container or a namespace shows the job its folder at those paths."""
    runtime: Runtime = ON_NODE
    may_be_entered: bool = True
    environment: Environment = field(default_factory=Environment)
    versions: Sequence[str] = ()
    """What has been installed."""
    caches: Mapping[str, str] = field(default_factory=dict)
    """The variables that lead libraries to the user's cache on this node."""
    restored: Restored | None = None
    group: Group = field(default_factory=Group)
    """The attempt's nodes, once they have met."""
    hook_variables: Mapping[str, str] = field(default_factory=dict)
    """They load the hook into the Python of the job's own command."""


class Workspace(Site):
    """A site that is being prepared for a job, with the downloads for it."""

    def __init__(self, resources: Resources, fence: Fence, launch: Launch, remote: Remote) -> None:
        super().__init__(resources, fence, launch.confined_user, [*launch.spec.secrets.values()])
        self.launch = launch
        self.spec = launch.spec
        self.selection = Selection(self.spec.save, self.spec.exclude)
        self.scope = Scope(fence=fence)
        self.remote = remote
        self.handed_over = threading.Event()
        """Ends the downloads once the chunks on their way have arrived, so that others can go on."""
        self.downloaded: list[int] = []
        """The bytes that each download took from the store."""
        self.damaged: list[str] = []
        self.progress: dict[str, str] = {}
        """How far each download from a URL has come."""

    def bare_setting(self) -> Setting:
        """An installer that runs on the node is no way into a job that belongs in a container."""
        is_final = not self.resources.needs_container(self.spec.image)
        return Setting(self.cell.variables(), [str(self.job_dir)], may_be_entered=is_final)

    def agree(self, *, versions: Sequence[str] = (), pinned_image: str = "") -> None:
        """Offers what this attempt has. The launch then says what all of the submit's are to have."""
        if not self.is_ahead:
            offer = AgreeEnvironmentRequest(
                fence=self.fence, versions="\n".join(versions), pinned_image=pinned_image
            )
            agreed = self.remote.call(lambda to: to.workers.AgreeEnvironment, offer)
            if versions:
                self.launch.versions = agreed.versions
            if pinned_image:
                self.launch.pinned_image = agreed.pinned_image

    def not_as_agreed(self, what: str, flag: str) -> NotAsAgreedError:
        """`flag` is the option that chooses it anew."""
        job = self.fence.job_id
        resumes = f" --resume-from {job}" if self.launch.checkpoints else ""
        return NotAsAgreedError(
            f"{self.resources.name} cannot have {what}; to choose anew, run "
            f"`gpuqctl rerun {job}{resumes}` with {flag}"
        )

    def check(self) -> None:
        """Raises StoppedError if no more should be downloaded."""
        self.remote.check()
        if self.handed_over.is_set():
            raise StoppedError("the download was handed over")

    def reader_of(self, snapshot: Snapshot) -> Reader:
        return Reader(snapshot, self.remote.download(self.scope, snapshot.id))

    def download(self, restore: Restore, input_digest: bytes = b"") -> None:
        downloads = self.resources.downloads
        try:
            if self.is_ahead:
                downloads.run_ahead(restore, self.check, input_digest)
            else:
                downloads.run(restore, self.check)
        finally:
            self.downloaded.append(restore.downloaded)
