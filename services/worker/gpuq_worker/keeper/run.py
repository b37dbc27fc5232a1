"""One job under the keeper, from its locks to its last process."""

import errno
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpuq_worker.keeper import confinement, tree
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.container import DID_NOT_START, Container
from gpuq_worker.keeper.locks import Locks, Superseded
from gpuq_worker.keeper.spool import Spool
from gpuq_worker.keeper.visits import CANNOT_RUN, JOB_PID, Visit, Visits

POLL_SECONDS = 0.02
CONTAINER_POLL_SECONDS = 0.1
# Processes that outlive the main one get this long to exit, as a `tee` does, before SIGTERM.
LINGER_SECONDS = 0.2
LEFTOVER_GRACE = 5.0
MAX_OPEN_FILES = 1 << 20
# When memory runs out, the kernel then kills the job, and not its worker or the cluster beside it.
OOM_SCORE = 900
NOBODY = -1
_CLOCK_REALTIME_COARSE = 5


@dataclass
class Order:
    """The agent's request to run one command.

    The fields keep their names, since a keeper that starts after an upgrade serves the older agent.
    """

    secrets: list[str]
    log: str
    prepared: str
    """Where the agent keeps the job's folder before and after the run."""
    folder: str
    """Where the job's folder is while the job runs. The path is the same for every attempt here."""
    locks: list[str]
    rank: int
    """The etcd revision of the assignment. Of two attempts that want a lock, the later one wins."""
    grace: float
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    stop_signal: int = signal.SIGTERM
    deadline: float = math.inf
    log_reserve: str = ""
    container: dict[str, str] = field(default_factory=dict)
    """The fields of the Container that `command` starts, if it starts one."""
    log_times: str = ""
    """Where to note when each part of the log was printed, if anywhere."""
    paths: list[str] = field(default_factory=list)
    """If there are any, the command sees its folder at these, in a namespace of its own."""
    beside: str = ""
    """The folder that it then sees above its own."""
    confinement: dict[str, Any] = field(default_factory=dict)
    """The fields of the Confinement that it and its visits run in, if any."""


@dataclass
class Exit:
    """How a command ended, once all its processes are gone."""

    started: bool = False
    status: int = 0
    """The exit code, or minus the signal."""
    at: float = 0
    """When the main process ended, by the wall clock."""
    asked: bool = False
    """Whether the command was still running when it was told to stop."""
    told_at: float = 0
    """When it was sent its stop signal, by the clock that stamps files."""
    handled: bool = False
    """The program itself caught the stop signal."""
    cut_off: list[int] = field(default_factory=list)
    """The inodes of the files that were open for writing in processes that the signal killed."""
    killed: bool = False
    """Whether it took SIGKILL to end the command's processes."""
    cause: str = ""
    """Why the keeper killed the command, or did not start it, without being asked to."""
    errno: int = 0
    disk_was_full: bool = False


@dataclass
class Run:
    """One command. It is done, and its locks are free, only when none of its processes is left."""

    order: Order
    locks: Locks
    exit: Exit = field(default_factory=Exit)
    done: bool = False
    output: int | None = None
    """The pipe that the job writes to."""
    _mark: str = field(default_factory=lambda: os.urandom(12).hex())
    _main: subprocess.Popen[bytes] | None = None
    _spool: Spool | None = None
    _term_at: float = math.inf
    _kill_at: float = math.inf
    _termination: tree.Termination = field(default_factory=tree.Termination)
    visits: Visits = field(default_factory=Visits)

    def __post_init__(self) -> None:
        self._container = Container(**self.order.container) if self.order.container else None

    @property
    def timeout(self) -> float | None:
        """How long the keeper may sleep. No signal tells of a grandchild's end, so that is polled."""
        if self._main is None or self._kill_at < math.inf:
            return POLL_SECONDS
        if self._container is not None:
            return CONTAINER_POLL_SECONDS
        return None if self.order.deadline == math.inf else min(self.order.deadline - now(), 1)

    def stop(self, grace: float) -> None:
        self._reap()
        self.exit.asked |= not self.exit.at
        self._term_at, self._kill_at = now(), min(self._kill_at, now() + grace)

    def is_intact(self) -> bool:
        """Whether the command runs and none of its processes is dying.

        A dying process closes its half-written files, which then look finished.
        """
        processes = self._processes()
        self._reap()
        # The client of a container that has been killed lives a moment longer.
        dying = not processes or any(process.exiting for process in processes)
        return self._main is not None and self._kill_at == math.inf and not dying

    def start_visit(self, visit: Visit) -> None:
        if self._main is None or self.exit.at:
            self.visits.ended.append((visit.id, CANNOT_RUN))
        else:
            self.visits.start(
                visit,
                self._start_folder,
                {tree.MARK: self._mark, JOB_PID: str(self._main.pid)},
                self._before_exec(),
            )

    @property
    def _start_folder(self) -> str:
        """A container's client is not confined, so it must find no library in the job's folder."""
        return "/" if self._container else self.order.folder

    def _before_exec(self) -> Callable[[], None] | None:
        """What a child does before its exec. That is safe, since the keeper has no threads."""
        order = self.order
        limits = confinement.Confinement(**order.confinement) if order.confinement else None
        if not (limits or order.paths):
            return None
        return partial(confinement.enter, limits, order.folder, order.paths, order.beside)

    def hang_up(self, visit_id: str) -> None:
        self.visits.hang_up(visit_id, self._root())

    def check_eviction(self) -> None:
        if self.locks.is_evicted(self._mark):
            self._kill_for("a later attempt on this node took its place")

    def pump(self) -> bool:
        """Moves some of the job's output to the spool. False if there is none right now."""
        if self.output is None or self._spool is None:
            return False
        try:
            data = os.read(self.output, 1 << 20)
        except BlockingIOError:
            return False
        self._spool.write(data)
        if not data:
            os.close(self.output)
            self.output = None
        return bool(data)

    def advance(self) -> None:
        if now() >= self.order.deadline:
            self._kill_for("it has --no-overlap, and its worker lost touch with the coordinator")
        if self._main is None:
            self._try_to_start()
        elif not self._reap():
            self._finish()
        elif now() >= self._kill_at:
            self.exit.killed = True
            if self._container is not None:
                self._container.kill()
            tree.send(tree.descendants(os.getpid()), signal.SIGKILL)
        else:
            if self.exit.at:
                self.visits.kill()
            if now() >= self._term_at and self._root() != NOBODY:
                self._terminate()

    def _root(self) -> int:
        """The process that all of the job's processes descend from."""
        if self._container is None:
            return os.getpid()
        first = self._container.first_process()
        return first.pid if first else NOBODY

    def _processes(self) -> list[tree.Process]:
        """The job's own processes."""
        visiting = {process.pid for process in self.visits.processes()}
        return [each for each in tree.descendants(self._root()) if each.pid not in visiting]

    def _terminate(self) -> None:
        stopped: list[int] = []
        if self.exit.asked and not self.exit.told_at:
            # With the tree stopped across a tick of the clock that stamps files, a file's time
            # tells for certain whether it was written before the signal or by a handler.
            while moving := [p for p in self._processes() if p.pid not in stopped]:
                tree.stop(moving)
                stopped += [process.pid for process in moving]
            time.sleep(2 * time.clock_getres(_CLOCK_REALTIME_COARSE))
            self.exit.told_at = time.clock_gettime(_CLOCK_REALTIME_COARSE)
        # Processes left over by a job that ended by itself have nothing to save, so they get
        # SIGTERM.
        number = self.order.stop_signal if self.exit.asked else signal.SIGTERM
        self._termination.advance(self._root(), self._processes(), number)
        if stopped:
            tree.send(self._processes(), signal.SIGCONT)
        self.exit.handled = self._termination.handled
        self.exit.cut_off = sorted(self._termination.cut_off)[:2000]

    def _kill_for(self, cause: str) -> None:
        if not self.exit.at:
            self.exit.cause = self.exit.cause or cause
        self._kill_at = now()

    def _try_to_start(self) -> None:
        order = self.order
        try:
            if self._kill_at < math.inf:
                self._finish()
            elif self.locks.take(order.locks, order.rank):
                self._start()
        except Superseded:
            self.exit.cause = "a later attempt on this node has its place"
            self._finish()
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            self.exit.errno = getattr(error, "errno", None) or errno.EINVAL
            self._finish()

    def _start(self) -> None:
        order = self.order
        self.locks.sign(order.rank, self._mark, order.folder, order.container)
        self._spool = Spool(
            order.log, order.secrets, reserve=order.log_reserve, times=order.log_times
        )
        self.locks.discard(order.folder)
        os.rename(order.prepared, order.folder)
        self.output, write_end = os.pipe()
        os.set_blocking(self.output, False)
        try:
            self._main = subprocess.Popen(
                order.command,
                env={**order.env, tree.MARK: self._mark},
                cwd=self._start_folder,
                stdin=subprocess.DEVNULL,
                stdout=write_end,
                stderr=write_end,
                start_new_session=True,
                preexec_fn=self._before_exec(),
            )
        finally:
            os.close(write_end)
        self.exit.started = True
        with suppress(OSError), open(f"/proc/{self._main.pid}/oom_score_adj", "w") as score:
            score.write(str(OOM_SCORE))
        with suppress(OSError):  # On a full disk, the processes can still be found by their mark.
            main = tree.look_up(self._main.pid)
            self.locks.sign(order.rank, self._mark, order.folder, order.container, main)

    def _reap(self) -> bool:
        """Whether any descendant is left."""
        if self._container is not None and (status := self._container.status()) is not None:
            self._note_end(status)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            status = os.waitstatus_to_exitcode(status)
            if self._main is not None and pid == self._main.pid and self._main.returncode is None:
                self._main.returncode = status
                self._note_main_exit(status)
            else:
                self.visits.note_exit(pid, status)

    def _note_main_exit(self, status: int) -> None:
        """With a container, the main process is only the runtime's client."""
        if (container := self._container) is None:
            self._note_end(status)
        elif (own_status := container.status()) is not None:
            self._note_end(own_status)
        else:
            if self.exit.killed:
                status = -signal.SIGKILL
            elif container.has_started() or status < 0:
                self._kill_for("its container, or the podman or docker client, was killed")
            else:
                self.exit.errno = DID_NOT_START
            self._note_end(status)

    def _note_end(self, status: int) -> None:
        if self.exit.at:
            return
        self.exit.status, self.exit.at = status, time.time()
        if self._kill_at == math.inf:
            self._term_at = now() + LINGER_SECONDS
            self._kill_at = self._term_at + min(self.order.grace, LEFTOVER_GRACE)

    def _finish(self) -> None:
        # A container outlives its client, so one that has not ended by itself is removed by name.
        if self._container is not None and self._main is not None:
            is_cut_off = self._main.returncode != self._container.status()
            if is_cut_off or self.exit.killed:
                self._container.remove()
        number = self.order.stop_signal
        if self._termination.is_blind and self.exit.status in (-number, 128 + number):
            self.exit.handled = False
        while self.pump():
            pass
        if self.output is not None:
            os.close(self.output)
        if self._spool is not None:
            self._spool.close()
            self.exit.disk_was_full = self._spool.disk_was_full
            # If this fails, the folder stays where it is, and the agent stores it from there.
            with suppress(OSError):
                os.rename(self.order.folder, self.order.prepared)
        self.locks.is_evicted(self._mark)
        self.locks.release()
        self.done = True
