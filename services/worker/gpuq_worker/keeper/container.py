"""A job's container, as the keeper sees it from the node.

Its first process is a shell that starts the job's command, writes down that command's exit code, and
stays until every other process has gone. The keeper signals the container's processes itself, so
they are stopped in the same order, and with the same grace, as those of any other job.
"""

import errno
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from gpuq_worker.keeper import tree

MARK = "GPUQ_CONTAINER"
"""The variable that holds the container's name in its first process."""
COMMAND, STATUS = "command", "status"
"""The files in the container's folder. STATUS exists from the command's start, and is empty until its end."""
DID_NOT_START = errno.ENOPKG
"""The Exit.errno of a command whose container did not start."""
REMOVE_SECONDS = 60


@dataclass
class Container:
    """One container, which may be started several times."""

    runtime: str
    """The path of podman or docker."""
    name: str
    folder: str
    """A folder that has the same path in the container."""

    def __post_init__(self) -> None:
        self._first: tree.Process | None = None

    def first_process(self) -> tree.Process | None:
        """Returns None while the container does not run."""
        found = self._first and tree.look_up(self._first.pid)
        if not (found and self._first and found.born == self._first.born and not found.zombie):
            marked = (p for p in tree.everyone() if tree.variable(p.pid, MARK) == self.name)
            self._first = min(marked, key=lambda p: (p.born, p.pid), default=None)
        return self._first

    def has_started(self) -> bool:
        return os.path.exists(os.path.join(self.folder, STATUS))

    def status(self) -> int | None:
        """The command's exit code, once it has ended."""
        try:
            # The container could put a pipe or a link there.
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
            with open(os.open(os.path.join(self.folder, STATUS), flags), "rb") as file:
                return int(file.read(16) or b"")
        except (OSError, ValueError):
            return None

    def kill(self) -> None:
        """The kernel kills a container's other processes along with the first."""
        if first := self.first_process():
            tree.send([first], signal.SIGKILL)

    def remove(self) -> bool:
        """Also works if the container is still starting, or the runtime's client has been killed.

        Returns False if the runtime did not answer.
        """
        if first := self.first_process():
            # The GPU is not free until they have gone, even if the runtime cannot be reached.
            tree.kill_until_gone(
                lambda process: (process.pid, process.born) == (first.pid, first.born)
            )
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                [self.runtime, "rm", "--force", "--volumes", "--", self.name],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=REMOVE_SECONDS,
            )
            return done.returncode == 0
        return False
