"""What a worker's attempts share."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpuq_sdk.connection import Connection
from gpuq_sdk.snapshot.codec import Link
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.snapshot.remote import Remote
from gpuq_worker import retry
from gpuq_worker.cache import Cache
from gpuq_worker.folders import Folders
from gpuq_worker.health import Health
from gpuq_worker.node import Node
from gpuq_worker.prepare.environments.node_python import NodePython
from gpuq_worker.runtime.keeper_client import KeeperClient


@dataclass
class Site:
    name: str
    node: Node
    attempts: Path
    folders: Folders
    cache: Cache
    keeper: KeeperClient
    health: Health
    connection: Connection
    """For logs and URLs. The stream has a connection of its own, which they cannot delay."""
    http: Http
    python: NodePython
    job_env: dict[str, str]
    on_change: Callable[[bool], None]
    """Tells the coordinator of a change: at once if given True, else in a moment."""
    link: Link = field(default_factory=Link)
    features: frozenset[str] = frozenset()
    """Those of the coordinator."""
    acknowledged_at: float = 0
    """When the last beat that the coordinator acknowledged was sent."""

    def remote(self, on_trouble: Callable[[str], None] = lambda trouble: None) -> Remote:
        """Transfers that wait for the store however long it is away.

        `on_trouble` is told on the event loop why a step has failed, or "" when it has succeeded.
        """
        loop = asyncio.get_running_loop()

        def doubt(trouble: str) -> None:
            loop.call_soon_threadsafe(self.health.doubt_store)
            loop.call_soon_threadsafe(on_trouble, trouble)

        return Remote(self.connection, math.inf, self.http, self.link, doubt, retry.in_transfer)
