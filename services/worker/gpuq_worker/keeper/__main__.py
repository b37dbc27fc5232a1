"""The keeper's loop: orders from the agent, output from the job, and signals."""

import json
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from gpuq_worker.keeper import tree
from gpuq_worker.keeper.locks import Locks
from gpuq_worker.keeper.run import MAX_OPEN_FILES, Order, Run
from gpuq_worker.keeper.visits import Visit


class Keeper:
    """Runs one command at a time. When the agent dies, it kills that command's processes and exits."""

    def __init__(self, state_dir: str, run_dir: str) -> None:
        self._agent: socket.socket | None = socket.socket(fileno=0)
        self._received = b""
        trash = os.path.join(state_dir, "trash")
        self._locks = Locks(os.path.join(run_dir, "locks"), trash)
        if run_dir != state_dir:  # The node's last keeper may have had its locks there.
            Locks(os.path.join(state_dir, "locks"), trash).sweep()
        self._run: Run | None = None
        self._signals, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        # Only the agent decides how a job ends. Handlers, unlike SIG_IGN, do not pass to the job.
        for name in ("CHLD", "USR1", "USR2", "TERM", "INT", "HUP", "QUIT"):
            signal.signal(signal.Signals[f"SIG{name}"], lambda number, frame: None)

    def serve(self) -> None:
        self._locks.sweep()
        self._say({"ready": True})
        while self._agent is not None or self._run is not None:
            self._wait()
            if self._run is not None:
                self._advance(self._run)

    def _wait(self) -> None:
        run = self._run
        agent = self._agent.fileno() if self._agent else None
        sources = [self._signals, agent, run.output if run else None]
        timeout = run.timeout if run else None
        timeout = None if timeout is None else max(timeout, 0)
        ready = select.select([each for each in sources if each is not None], [], [], timeout)[0]
        if self._signals in ready and signal.SIGUSR1 in os.read(self._signals, 4096) and run:
            run.check_eviction()
        if run is not None and run.output in ready:
            run.pump()
        if self._agent is not None and self._agent.fileno() in ready:
            self._listen(self._agent)

    def _advance(self, run: Run) -> None:
        was_started = run.exit.started
        run.advance()
        if run.exit.started and not was_started:
            self._say({"started": True})
        while run.visits.ended:
            self._say({"visit_ended": run.visits.ended.pop()})
        if run.done:
            self._run = None
            self._say({"exit": vars(run.exit)})

    def _listen(self, agent: socket.socket) -> None:
        try:
            data = agent.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self._agent = None
            data, self._received = b'{"stop": 0}\n', b""
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            self._obey(json.loads(line))

    def _obey(self, message: dict[str, Any]) -> None:
        match message, self._run:
            case {"run": order}, None:
                self._run = Run(Order(**order), self._locks)
            case {"stop": grace}, Run() as run:
                run.stop(grace)
            case {"deadline": deadline}, Run() as run:
                run.order.deadline = deadline
            case {"visit": visit}, Run() as run:
                run.start_visit(Visit(**visit))
            case {"hang_up": visit_id}, Run() as run:
                run.hang_up(visit_id)
            case {"intact": _}, run:
                self._say({"intact": run is not None and run.is_intact()})

    def _say(self, message: dict[str, Any]) -> None:
        if self._agent is not None:
            with suppress(ConnectionError):  # The next read finds out that the agent has died.
                self._agent.sendall(json.dumps(message).encode() + b"\n")


def _raise_limits() -> None:
    """Raises the soft limits that the worker inherited, since 1,024 files can kill a DataLoader.

    The stack's limit stays, since it sets the size of every thread's stack.
    """
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_MEMLOCK):
        soft, hard = resource.getrlimit(limit)
        # Cap the open files: some programs close every possible descriptor, which can take minutes.
        most = max(min(hard, MAX_OPEN_FILES), soft) if limit == resource.RLIMIT_NOFILE else hard
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (most, hard))


if __name__ == "__main__":
    tree.become_subreaper()
    _raise_limits()
    Keeper(sys.argv[1], sys.argv[-1]).serve()
