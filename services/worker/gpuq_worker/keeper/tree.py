"""Finds and signals processes through /proc: by descent or by a mark, never by name."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

MARK = "GPUQ_TREE"
"""The variable by which a job's processes can be found once their keeper is dead."""
SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "busybox"}
_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 4


class Process(NamedTuple):
    """One process, as /proc shows it. `born` is its start time, which tells it from a later one
    with its id.
    """

    pid: int
    parent: int
    session: int
    born: int
    zombie: bool
    active: bool
    exiting: bool
    caught: int
    """A bit for each signal that it has a handler for."""

    def catches(self, number: int) -> bool:
        return bool(self.caught >> (number - 1) & 1)


def become_subreaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")


def look_up(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        # The first thread shows as a zombie while others may still run.
        zombie = fields[0] in b"ZX" and int(fields[17]) <= 1
        exiting = bool(int(fields[6]) & _PF_EXITING) and not zombie
        ids, active = (int(fields[i]) for i in (1, 3, 19)), fields[0] not in b"TtZX"
        parent, session, born = ids
        return Process(pid, parent, session, born, zombie, active, exiting, int(fields[31]))
    except (OSError, IndexError):
        return None


def everyone() -> list[Process]:
    found = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in found if process is not None]


def _by_parent(processes: Iterable[Process]) -> dict[int, list[Process]]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    return children


def descendants(pid: int) -> list[Process]:
    return with_descendants(lambda process: process.parent == pid)


def with_descendants(is_root: Callable[[Process], bool]) -> list[Process]:
    processes = everyone()
    children, found = _by_parent(processes), list(filter(is_root, processes))
    for process in found:
        found += children.pop(process.pid, ())
    return list(dict.fromkeys(found))


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)


def stop(processes: list[Process]) -> None:
    """SIGSTOP, and a short wait for it to take hold."""
    send(processes, signal.SIGSTOP)
    for _ in range(200):
        if not any((now := look_up(process.pid)) and now.active for process in processes):
            return
        time.sleep(0.001)


class Termination:
    """Sends the stop signal top-down.

    It stops at a process that catches the signal, whose children get it when it has exited:
    signalling a trainer's data loaders along with it spoils its last save. A shell is passed
    through, since it runs its trap only after its command.
    """

    def __init__(self) -> None:
        self.is_blind = False
        """Whether /proc hides signal handlers, as under gVisor, so that any program may have one."""
        self.handled = False
        """A program with only shells above it caught the signal."""
        self.cut_off: set[int] = set()
        """The inodes that were open for writing in the processes that did not catch the signal."""
        self._told: set[tuple[int, int]] = set()
        self._savers: set[int] = set()

    def advance(self, root: int, processes: list[Process], number: int) -> None:
        """Signals those of the root's descendants whose turn has come.

        Call it again whenever one may have exited.
        """
        first, keeper = not self._told, look_up(os.getpid())
        children, due = _by_parent(processes), []
        self.is_blind = not (keeper and keeper.caught)  # A keeper always has handlers.
        self._savers &= {process.pid for process in processes if not process.zombie}
        front = [(process, first) for process in children.get(root, ())]
        for process, only_shells_above in front:
            if (process.pid, process.born) in self._told or process.zombie:
                continue
            due.append(process)
            shell = _is_shell(process.pid)
            if (self.is_blind or process.catches(number)) and not shell:
                if not (self.is_blind and _reads_a_pipe(process.pid)):
                    self._savers.add(process.pid)
                self.handled |= only_shells_above
            else:
                front += [
                    (child, only_shells_above and shell) for child in children.get(process.pid, ())
                ]
        for process in due:
            if not process.catches(number):
                # Killing the `tee` in `train | tee log` would break the trainer's pipe in mid-save.
                if self._savers and _reads_a_pipe(process.pid):
                    continue
                self.cut_off |= open_for_writing(process.pid)
            self._told.add((process.pid, process.born))
            send([process], number)
            send([process], signal.SIGCONT)


def has_handler(processes: Iterable[Process], number: int) -> bool:
    """Whether a program among these would catch the signal. A shell's trap does not count."""
    return any(each.catches(number) and not _is_shell(each.pid) for each in processes)


def open_for_writing(pid: int) -> set[int]:
    """The inodes of the files that a process can write to."""
    inodes = set()
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                link = f"/proc/{pid}/fd/{name}"
                if os.readlink(link).startswith("/") and _is_writable(pid, name):
                    inodes.add(os.stat(link).st_ino)
        with open(f"/proc/{pid}/maps", "rb") as maps:
            inodes.update(int(f[4]) for f in map(bytes.split, maps) if f[1][1::2] == b"ws")
    return inodes


def _is_writable(pid: int, descriptor: str) -> bool:
    """Whether a descriptor is open for writing. Under gVisor only fdinfo tells that."""
    with open(f"/proc/{pid}/fdinfo/{descriptor}", "rb") as file:
        flags = file.read().partition(b"flags:")[2].split()
    return not flags or int(flags[0], 8) & os.O_ACCMODE != os.O_RDONLY


def _reads_a_pipe(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
    except OSError:
        return False


def kill_until_gone(is_root: Callable[[Process], bool]) -> None:
    """Kills the processes that match, with their descendants, and those born meanwhile."""
    doomed: set[tuple[int, int]] = set()
    while True:
        found = with_descendants(lambda p: (p.pid, p.born) in doomed or is_root(p))
        if not (alive := [process for process in found if not process.zombie]):
            return
        doomed.update((process.pid, process.born) for process in alive)
        send(alive, signal.SIGKILL)
        time.sleep(0.005)


def has_mark(pid: int, mark: str) -> bool:
    return variable(pid, MARK) == mark


def variable(pid: int, name: str) -> str | None:
    """The value of a variable that the process was started with."""
    prefix = f"{name}=".encode()
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        for entry in file.read().split(b"\0"):
            if entry.startswith(prefix):
                return os.fsdecode(entry.removeprefix(prefix))
    return None


def _is_shell(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in SHELLS
    except OSError:
        return False
