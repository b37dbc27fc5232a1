"""The agent's side of its keeper."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gpuq_host import in_place
from gpuq_worker.keeper import tree
from gpuq_worker.keeper.run import Exit, Order
from gpuq_worker.keeper.visits import Visit

log = logging.getLogger(__name__)

_keepers: set[int] = set()
"""The ids of this process's keepers. It has one more for each kept folder that is being visited."""


class _Link(asyncio.Protocol):
    """The socket to one keeper. Each line is acted on as it arrives, so none waits in a buffer."""

    def __init__(self, hear: Callable[[dict[str, Any]], None]) -> None:
        self._hear, self.partial_line, self.closed = hear, b"", asyncio.Event()

    def data_received(self, data: bytes) -> None:
        *lines, self.partial_line = (self.partial_line + data).split(b"\n")
        for line in lines:
            self._hear(json.loads(line))

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


class KeeperClient:
    """Starts the keeper, restarts it if it dies, and exchanges lines of JSON with it."""

    def __init__(self, state_dir: Path, run_dir: Path) -> None:
        self.pid = 0
        self.ready = asyncio.Event()
        self.turn = asyncio.Lock()
        """Held from an order until its exit, so that no job starts while the last one has a process."""
        self._folders = [str(state_dir), str(run_dir)]
        self._link = _Link(self._hear)
        self._writer: asyncio.Transport | None = None
        self.exit: asyncio.Future[Exit] | None = None
        """The end of the last command."""
        self._on_start: Callable[[], None] = lambda: None
        self._questions: deque[asyncio.Future[bool]] = deque()
        self._inherited: int | None = None
        """The socket of a keeper from before an upgrade. It is replaced once its job has ended."""
        self._visits: dict[str, asyncio.Future[int]] = {}

    def inherit(self, pid: int, descriptor: int, *, has_job: bool) -> None:
        """Takes over the keeper of the release before this one. Call it before keep_alive()."""
        self.pid, self._inherited = pid, descriptor
        _keepers.add(pid)
        if has_job:
            self.exit = asyncio.get_running_loop().create_future()

    @property
    def quiet_socket(self) -> int | None:
        """The socket's descriptor, if no message or answer is on its way."""
        if self._writer is None or not self.ready.is_set():
            return None
        if self._questions or self._link.partial_line or self._writer.get_write_buffer_size():
            return None
        return int(self._writer.get_extra_info("socket").fileno())

    async def keep_alive(self) -> None:
        """Runs a keeper, and another whenever one dies."""
        tree.become_subreaper()
        if self._inherited is not None:
            await self._converse(socket.socket(fileno=self._inherited))
            self._inherited = None
            await self._clear_up(partial(os.waitpid, self.pid, 0))
        while True:
            await self.serve()
            log.error("the keeper died; its job has been ended, and another keeper is started")
            await asyncio.sleep(0.1)

    async def serve(self) -> None:
        """Runs one keeper, until it has died or close() has been called."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*in_place.PYTHON, "-m", "gpuq_worker.keeper", *self._folders]
            process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self.pid = process.pid
        _keepers.add(process.pid)
        await self._converse(ours)
        await self._clear_up(process.wait)

    def close(self) -> None:
        """Makes the keeper kill its command and exit."""
        if self._writer is not None:
            self._writer.close()

    async def _converse(self, ours: socket.socket) -> None:
        connect = asyncio.get_running_loop().create_unix_connection
        writer, self._link = await connect(lambda: _Link(self._hear), sock=ours)
        self._writer = writer
        try:
            if self._inherited is not None:
                self.ready.set()
                self._retire_if_idle()
            await self._link.closed.wait()
        finally:
            self.ready.clear()
            writer.close()
            self._writer = None

    def _retire_if_idle(self) -> None:
        is_idle = self.exit is None or self.exit.done()
        if self._inherited is not None and self._writer is not None and is_idle:
            self.ready.clear()
            self._writer.close()

    async def _clear_up(self, reap: Callable[[], object]) -> None:
        await asyncio.to_thread(_end_orphans, reap)
        _keepers.discard(self.pid)
        self._hear({"exit": vars(Exit(started=True, killed=True, cause="its keeper died"))})
        while self._questions:
            self._hear({"intact": False})

    def run(self, order: Order, on_start: Callable[[], None]) -> asyncio.Future[Exit]:
        """Sends an order. The future is done when all the command's processes are gone.

        The caller must hold `turn`, and `ready` must be set.
        """
        self.exit, self._on_start = asyncio.get_running_loop().create_future(), on_start
        self._say({"run": vars(order)})
        return self.exit

    def stop(self, grace: float) -> None:
        self._say({"stop": grace})

    def set_deadline(self, deadline: float) -> None:
        self._say({"deadline": deadline})

    def start_visit(self, visit: Visit) -> asyncio.Future[int]:
        """Starts a command beside the one that runs. The future gets its exit code, or minus its signal."""
        ended = self._visits[visit.id] = asyncio.get_running_loop().create_future()
        if self.exit is None or self.exit.done():
            self._end_visit(visit.id, -signal.SIGKILL)
        else:
            self._say({"visit": vars(visit)})
        return ended

    def hang_up(self, visit_id: str) -> None:
        if visit_id in self._visits:
            self._say({"hang_up": visit_id})

    def _end_visit(self, visit_id: str, status: int) -> None:
        if (ended := self._visits.pop(visit_id, None)) and not ended.done():
            ended.set_result(status)

    async def is_intact(self) -> bool:
        if self._writer is None or self._writer.is_closing():
            return False
        self._questions.append(answer := asyncio.get_running_loop().create_future())
        self._say({"intact": None})
        return bool(await answer)

    def _say(self, message: dict[str, Any]) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    def _hear(self, message: dict[str, Any]) -> None:
        match message:
            case {"ready": _}:
                self.ready.set()
            case {"started": _}:
                self._on_start()
            case {"exit": fields} if self.exit is not None and not self.exit.done():
                self.exit.set_result(Exit(**fields))
                for visit_id in list(self._visits):
                    self._end_visit(visit_id, -signal.SIGKILL)
                self._retire_if_idle()
            case {"visit_ended": [visit_id, status]}:
                self._end_visit(visit_id, status)
            case {"intact": intact}:
                if not (answer := self._questions.popleft()).done():
                    answer.set_result(intact)


def _end_orphans(reap_keeper: Callable[[], object]) -> None:
    """Kills a dead keeper's descendants, which this process has adopted as a subreaper.

    They differ from the agent's other children in being outside its session, and no keepers.
    """
    reap_keeper()
    me, session = os.getpid(), os.getsid(0)

    def is_orphan(process: tree.Process) -> bool:
        return process.parent == me and process.session != session and process.pid not in _keepers

    tree.kill_until_gone(is_orphan)
    for process in filter(is_orphan, tree.everyone()):
        with suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)
