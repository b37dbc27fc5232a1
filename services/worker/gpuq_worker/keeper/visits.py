"""The commands that a user runs beside a job. They end with it, and never hold up its end."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from gpuq_worker.keeper import tree

MARK = "GPUQ_VISIT"
"""The variable that tells a visit's processes from the job's."""
JOB_PID = "GPUQ_JOB_PID"
"""The variable that gives a visit the id of the job's first process."""
CANNOT_RUN = 126


@dataclass
class Visit:
    """The agent's request to start one such command."""

    id: str
    command: list[str]
    env: dict[str, str]
    streams: list[str]
    """The paths to open as stdin, stdout and stderr, or else the one path of a terminal."""
    inodes: list[int]
    """What those paths must lead to. The agent may have closed a descriptor, and used its number again."""


class Visits:
    """The visits to one command of a job."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self.ended: list[tuple[str, int]] = []
        """The ids and exit statuses that the agent has not been told yet."""

    def start(
        self, visit: Visit, folder: str, variables: dict[str, str], enter: Callable[[], None] | None
    ) -> None:
        def prepare() -> None:
            if visit.streams[1:]:
                os.setsid()
            else:
                os.login_tty(0)
            if enter is not None:
                enter()

        try:
            with ExitStack() as files:
                modes = (
                    (os.O_RDONLY, os.O_WRONLY, os.O_WRONLY) if visit.streams[1:] else [os.O_RDWR]
                )
                streams = [_open(*each, files) for each in zip(visit.streams, modes, strict=True)]
                if [os.fstat(each).st_ino for each in streams] != visit.inodes:
                    raise ValueError("the user has left")
                stdin, stdout, stderr = streams if streams[1:] else streams * 3
                process = subprocess.Popen(
                    visit.command,
                    env={**visit.env, **variables, MARK: visit.id},
                    cwd=folder,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    # This is safe here, since the keeper has neither threads nor gRPC.
                    preexec_fn=prepare,
                )
        except (OSError, ValueError, subprocess.SubprocessError):
            self.ended.append((visit.id, CANNOT_RUN))
        else:
            self._ids.add(visit.id)
            self._running[process.pid] = visit.id, process

    def note_exit(self, pid: int, status: int) -> None:
        if pid in self._running:
            visit_id, process = self._running.pop(pid)
            process.returncode = status
            self.ended.append((visit_id, status))

    def processes(self) -> list[tree.Process]:
        if not self._ids:
            return []
        return tree.with_descendants(
            lambda p: p.pid in self._running or tree.variable(p.pid, MARK) in self._ids
        )

    def hang_up(self, visit_id: str, adopter: int) -> None:
        """Sends SIGHUP as a closed terminal does. A daemon, which `adopter` has adopted, gets none."""
        daemons = tree.with_descendants(
            lambda p: p.parent == adopter and p.pid not in self._running
        )
        own = (p for p in self.processes() if tree.variable(p.pid, MARK) == visit_id)
        tree.send((process for process in own if process not in daemons), signal.SIGHUP)

    def kill(self) -> None:
        tree.send(self.processes(), signal.SIGKILL)


def _open(path: str, mode: int, files: ExitStack) -> int:
    # Opening a pipe would otherwise wait for ever if its other end had just been closed.
    descriptor = os.open(path, mode | os.O_NONBLOCK | os.O_NOCTTY)
    files.callback(os.close, descriptor)
    os.set_blocking(descriptor, True)
    return descriptor
