"""One worker's flags, and how it describes itself to the coordinator."""

import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.v1.fleet_pb2 import Gpu, Join, WorkerInfo
from gpuq_worker.node.guests import Guests
from gpuq_worker.node.state_folder import ram_bytes
from gpuq_worker.runtime.tools import ContainerTool


@dataclass(frozen=True)
class Settings:
    """The flags of one worker."""

    name: str
    node_name: str
    gpu: Gpu | None
    join: Join
    through_tunnel: bool
    classes: list[str]
    allowed_users: list[str]
    approval_timeout: float
    python: str
    cache_size: int
    exit_when_idle: float
    ignore_occupied: bool
    price: float
    no_exec: bool
    container_tool: ContainerTool | None
    has_namespaces: bool
    guests: Guests
    image: str
    network: str
    peer_address: str
    version: str
    """The release that runs. It is looked up once, since pip may replace the files later."""
    variables: dict[str, str]
    """All flags, as the environment of another gpuq-worker."""

    @property
    def is_restricted(self) -> bool:
        """Whether the node's owner decides which code runs there."""
        return bool(self.approval_timeout or self.allowed_users)

    @property
    def refuses_exec(self) -> bool:
        """A shell could run what the node's owner has not approved."""
        return self.no_exec or bool(self.approval_timeout)

    def info(self, jobs_folder: Path) -> WorkerInfo:
        can_show_any_path = self.has_namespaces or os.geteuid() == 0
        model = [model_class(self.gpu.model)] if self.gpu else []
        confines = [] if self.guests.trusts_users else ["variables", *self.guests.enforced]
        confines += ["mounts"] if self.guests.enforced and self.has_namespaces else []
        return WorkerInfo(
            name=self.name,
            node=self.node_name,
            gpu=self.gpu,
            classes=sorted({*model, platform.machine().lower(), *self.classes}),
            ram_bytes=ram_bytes(),
            disk_bytes=shutil.disk_usage(jobs_folder).total,
            approval_timeout_seconds=self.approval_timeout,
            allowed_users=self.allowed_users,
            pid=os.getpid(),
            version=self.version,
            price=self.price,
            confines=confines,
            admins_only=self.guests.admins_only,
            refuses_exec=self.refuses_exec,
            container_runtime=self.container_tool.name if self.container_tool else "",
            image=self.image,
            network=self.network,
            peer_address=self.peer_address,
            only_jobs_folder=""
            if can_show_any_path
            else os.fsencode(jobs_folder).decode(errors="replace"),
        )
