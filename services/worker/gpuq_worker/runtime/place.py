"""What a user needs in order to run commands inside a job, or in the folder that it has left."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuq_worker.keeper.run import Exit
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.process import Runtime


@dataclass(frozen=True)
class Place:
    """It is valid until `ended` is done."""

    keeper: KeeperClient
    runtime: Runtime
    folder: Path
    variables: Mapping[str, str]
    ended: asyncio.Future[Exit]
