"""Deletes attempts' folders at a quiet moment, so that the next job does not wait for that."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.files import remove_tree
from gpuq_worker.node.state_folder import Node
from gpuq_worker.threads import blocking

# The wait before the trash is emptied. It lets the next job start first, and the folders of several
# short jobs be deleted together.
QUIET_SECONDS = 0.2
# The trash is also checked this often, since keepers and dead workers leave folders there too.
SWEEP_SECONDS = 1.0


class Folders:
    """Moves used folders to the node's trash at once, and empties that in the background."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._wakeup = asyncio.Event()

    def discard(self, folder: Path) -> None:
        try:
            with suppress(FileNotFoundError):
                os.rename(folder, f"{self._node.trash}/{os.urandom(8).hex()}")
        except OSError:  # On a full disk, even a new name may not fit.
            with suppress(OSError):
                remove_tree(folder)
        self._wakeup.set()

    async def run(self) -> None:
        while True:
            self._wakeup.clear()
            if os.listdir(self._node.trash):
                await blocking(self._node.empty_trash)
            with suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_SECONDS):
                    await self._wakeup.wait()
                await asyncio.sleep(QUIET_SECONDS)
