"""What a user needs in order to run commands inside a job, or in the folder that it has left."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from gpuq_worker.keeper.run import Exit
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.process import Runtime

T = TypeVar("T")


class Limits(Protocol):
    """What the agent may open for the job's user."""

    user: str
    """It is "" unless the job is confined."""

    def on_node(self, path: bytes) -> bytes: ...

    def holds(self, path: bytes, *, to_read: bool = False) -> bool: ...

    def call(self, work: Callable[[], T], also_writable: Sequence[Path] = ()) -> T: ...


@dataclass(frozen=True)
class Place:
    """It is valid until `ended` is done."""

    keeper: KeeperClient
    runtime: Runtime
    folder: Path
    variables: Mapping[str, str]
    ended: asyncio.Future[Exit]
    limits: Limits
    scripts: Path
    """Where a container's commands are written."""
