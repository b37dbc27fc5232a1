"""The agent's side of its keeper."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuq_worker.keeper import tree
from gpuq_worker.keeper.run import Exit, Order

log = logging.getLogger(__name__)


class KeeperClient:
    """Starts the keeper, restarts it if it dies, and exchanges lines of JSON with it."""

    def __init__(self, state_dir: Path, run_dir: Path) -> None:
        self.pid = 0
        self.ready = asyncio.Event()
        self.turn = asyncio.Lock()
        """Held from an order until its exit, so that no job starts while the last one has a process."""
        self._folders = [str(state_dir), str(run_dir)]
        self._writer: asyncio.StreamWriter | None = None
        self._exit: asyncio.Future[Exit] | None = None
        self._on_start: Callable[[], None] = lambda: None
        self._questions: deque[asyncio.Future[bool]] = deque()

    async def keep_alive(self) -> None:
        """Runs a keeper, and another whenever one dies."""
        tree.become_subreaper()
        while True:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "gpuq_worker.keeper", *self._folders]
                process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            self.pid = process.pid
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            try:
                with suppress(ConnectionError):
                    async for line in reader:
                        self._hear(json.loads(line))
            finally:
                self.ready.clear()
                self._writer.close()
                self._writer = None
            log.error("the keeper died; ending its job and starting another keeper")
            await asyncio.to_thread(_end_orphans, process)
            self._hear({"exit": vars(Exit(started=True, killed=True, cause="its keeper died"))})
            while self._questions:
                self._hear({"intact": False})
            await asyncio.sleep(0.1)

    def run(self, order: Order, on_start: Callable[[], None]) -> asyncio.Future[Exit]:
        """Sends an order. The future is done when all the command's processes are gone.

        The caller must hold `turn`, and `ready` must be set.
        """
        self._exit, self._on_start = asyncio.get_running_loop().create_future(), on_start
        self._say({"run": vars(order)})
        return self._exit

    def stop(self, grace: float) -> None:
        self._say({"stop": grace})

    def set_deadline(self, deadline: float) -> None:
        self._say({"deadline": deadline})

    async def is_intact(self) -> bool:
        if self._writer is None:
            return False
        self._questions.append(answer := asyncio.get_running_loop().create_future())
        self._say({"intact": None})
        return bool(await answer)

    def _say(self, message: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.write(json.dumps(message).encode() + b"\n")

    def _hear(self, message: dict[str, Any]) -> None:
        match message:
            case {"ready": _}:
                self.ready.set()
            case {"started": _}:
                self._on_start()
            case {"exit": fields} if self._exit is not None and not self._exit.done():
                self._exit.set_result(Exit(**fields))
            case {"intact": intact}:
                if not (answer := self._questions.popleft()).done():
                    answer.set_result(intact)


def _end_orphans(keeper: subprocess.Popen[bytes]) -> None:
    """Kills a dead keeper's descendants, which this process has adopted as a subreaper.

    They differ from the agent's other children in being outside its session.
    """
    keeper.wait()
    me, session = os.getpid(), os.getsid(0)

    def is_orphan(process: tree.Process) -> bool:
        return process.parent == me and process.session != session

    tree.kill_until_gone(is_orphan)
    for process in filter(is_orphan, tree.everyone()):
        with suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)
