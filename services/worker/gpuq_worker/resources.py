"""What a worker's attempts share."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gpuq_sdk.contract.machines.images import full_name
from gpuq_sdk.snapshot.codec import LinkMeter
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.transport import retry
from gpuq_sdk.transport.connection import Connection
from gpuq_worker.node.cache import Cache
from gpuq_worker.node.downloads import Downloads
from gpuq_worker.node.folders import Folders
from gpuq_worker.node.guests import Guests
from gpuq_worker.node.health import Health
from gpuq_worker.node.python.hook_code import HookCode
from gpuq_worker.node.python.node_python import NodePython
from gpuq_worker.node.save_cache import SaveCache
from gpuq_worker.node.state_folder import Node
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.tools import ContainerTool


class Reporter(Protocol):
    """Tells the coordinator of a change. A report that is not urgent waits a moment for others."""

    def __call__(self, *, urgent: bool) -> None: ...


@dataclass
class Resources:
    """The agent makes this once, and hands it to every attempt."""

    name: str
    node: Node
    attempts: Path
    ahead: Path
    """Holds the folders in which environments are built ahead of an attempt."""
    folders: Folders
    cache: Cache
    saves: SaveCache
    downloads: Downloads
    keeper: KeeperClient
    health: Health
    connection: Connection
    """The connection for logs and URLs. The stream has its own, so that they cannot delay it."""
    http: Http
    python: NodePython
    hook_code: HookCode
    job_env: dict[str, str]
    guests: Guests
    container_tool: ContainerTool | None
    image: str
    """The full name of the image that the node itself runs in, or ""."""
    has_namespaces: bool
    """Whether a job can be given a mount namespace here."""
    report: Reporter
    stop_warming: Callable[[], None]
    """Ends any environment's build that runs ahead of its job, since an attempt needs the keeper."""
    link: LinkMeter = field(default_factory=LinkMeter)
    acknowledged_at: float = 0
    """When the last beat that the coordinator acknowledged was sent."""

    def needs_container(self, image: str) -> bool:
        return bool(image) and full_name(image) != self.image

    def remote(self, on_trouble: Callable[[str], None] = lambda trouble: None) -> Remote:
        """Transfers that wait for the store however long it is away.

        `on_trouble` is told on the event loop why a step has failed, or "" when it has succeeded.
        """
        loop = asyncio.get_running_loop()

        def doubt(trouble: str) -> None:
            loop.call_soon_threadsafe(self.health.doubt_store)
            loop.call_soon_threadsafe(on_trouble, trouble)

        return Remote(self.connection, math.inf, self.http, self.link, doubt, retry.in_transfer)
