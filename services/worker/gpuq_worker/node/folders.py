"""Makes and deletes attempts' folders at quiet moments, and not between two jobs."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.files import remove_tree
from gpuq_worker.node.state_folder import Node
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

# By then the next job has started, and short jobs share one round.
QUIET_SECONDS = 0.2
# Keepers, and workers that have died since, also leave trash.
SWEEP_SECONDS = 1.0


class Folders:
    """Keeps a spare folder ready for the next attempt, and empties the node's trash."""

    def __init__(self, node: Node, stock: Path) -> None:
        self._node, self._stock = node, stock
        remove_tree(stock)
        stock.mkdir()
        self._spares: list[Path] = []
        self._wakeup = asyncio.Event()

    def take(self, folder: Path) -> None:
        """Makes a new attempt's folder. Safe in any thread."""
        try:
            os.rename(self._spares.pop(), folder)
        except (IndexError, FileNotFoundError):
            _make(folder)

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
            if not self._spares or os.listdir(self._node.trash):
                await blocking(self._tidy)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), SWEEP_SECONDS)
                await asyncio.sleep(QUIET_SECONDS)

    def _tidy(self) -> None:
        self._node.empty_trash()
        try:
            if not self._spares:
                # Under a new name, since another thread may be about to rename the last one.
                _make(spare := self._stock / os.urandom(8).hex())
                self._spares.append(spare)
        except OSError as error:
            log.debug("no spare folder: %s", error)


def _make(folder: Path) -> None:
    for part in ("", "work", "work/input", "work/output"):
        os.mkdir(f"{folder}/{part}")
    for part in ("log", "save.lock"):
        os.close(os.open(f"{folder}/{part}", os.O_CREAT | os.O_WRONLY, 0o600))
