"""The locks that a node's keepers share: one for each GPU, and one for each job.

A held lock's file names its holder. A free lock whose file still names one was left by a keeper
that died, so whoever takes it ends that keeper's tree first.
"""

import fcntl
import json
import os
import signal
from contextlib import suppress
from typing import Any

from gpuq_worker.keeper import tree
from gpuq_worker.keeper.container import Container


class Superseded(Exception):
    """A later assignment has the lock, so this one has been fenced off."""


class Locks:
    """The locks that this keeper holds, as files with flock."""

    def __init__(self, folder: str, trash: str) -> None:
        self._folder, self._trash = folder, trash
        self._held: dict[str, int] = {}
        with open("/proc/sys/kernel/random/boot_id") as file:
            self._boot = file.read().strip()
        me = tree.look_up(os.getpid())
        self._me = [os.getpid(), me.born if me else 0]

    def sweep(self) -> None:
        """Cleans up after every keeper that has died holding a lock."""
        for name in os.listdir(self._folder):
            if not name.startswith("evict-") and self._take(name):
                self.release()

    def take(self, names: list[str], assigned_revision: int) -> bool:
        """Takes all of them or none. An earlier assignment that is in the way is told to end."""
        for name in names:
            if not self._take(name):
                self.release()
                self._evict(name, assigned_revision)
                return False
        return True

    def sign(
        self,
        assigned_revision: int,
        mark: str,
        folder: str,
        container: dict[str, str],
        root: tree.Process | None = None,
    ) -> None:
        """Writes into the held locks who holds them, and how to find the job's processes."""
        holder = {
            "boot": self._boot,
            "keeper": self._me,
            "rank": assigned_revision,
            "mark": mark,
            "folder": folder,
            "container": container,
        }
        text = json.dumps({**holder, "root": root and [root.pid, root.born]}).encode()
        for descriptor in self._held.values():
            os.pwrite(descriptor, text, 0)

    def release(self) -> None:
        while self._held:
            name, descriptor = self._held.popitem()
            if name.startswith("job-"):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._folder, name))
            else:
                os.ftruncate(descriptor, 0)  # The file of a GPU or CPU lock stays for the next job.
            os.close(descriptor)

    def is_evicted(self, mark: str) -> bool:
        try:
            os.unlink(os.path.join(self._folder, f"evict-{mark}"))
        except FileNotFoundError:
            return False
        return True

    def discard(self, folder: str) -> None:
        """Moves a job's folder out of the way; the agent deletes it."""
        with suppress(FileNotFoundError):
            os.rename(folder, os.path.join(self._trash, os.urandom(8).hex()))

    def _take(self, name: str) -> bool:
        path = os.path.join(self._folder, name)
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            if os.fstat(descriptor).st_nlink:
                break
            os.close(descriptor)  # Its holder released it between our open and our lock.
        self._held[name] = descriptor
        if left := os.read(descriptor, 65536):
            self._clean_up(name, _parse(left))
            os.ftruncate(descriptor, 0)
        return True

    def _clean_up(self, name: str, holder: dict[str, Any]) -> None:
        if holder.get("boot") == self._boot:
            pid, born = holder["root"] or (0, 0)
            present = tree.look_up(pid)
            # A session's id is not given to a new process while any of its members lives.
            session = pid if pid and (present is None or present.born == born) else -1
            marked = present is not None or any(
                process.session == session and tree.has_mark(process.pid, holder["mark"])
                for process in tree.everyone()
            )
            tree.kill_until_gone(
                lambda p: (marked and p.session == session) or tree.has_mark(p.pid, holder["mark"])
            )
        if holder.get("container"):
            Container(**holder["container"]).remove()
        if name.startswith("job-") and "folder" in holder:
            self.discard(holder["folder"])

    def _evict(self, name: str, assigned_revision: int) -> None:
        try:
            with open(os.path.join(self._folder, name), "rb") as file:
                holder = _parse(file.read())
        except FileNotFoundError:
            return
        keeper = tree.look_up(holder["keeper"][0]) if holder else None
        if keeper is None or keeper.born != holder["keeper"][1]:
            return
        if holder["rank"] > assigned_revision:
            raise Superseded
        # The eviction file names the job's mark, since the keeper may run another job by the time
        # the signal arrives.
        os.close(os.open(os.path.join(self._folder, f"evict-{holder['mark']}"), os.O_CREAT, 0o600))
        tree.send([keeper], signal.SIGUSR1)
        tree.send([keeper], signal.SIGCONT)


def _parse(text: bytes) -> dict[str, Any]:
    """Parses a lock file. Returns {} if it is half written, or a power cut has garbled it."""
    try:
        return dict(json.loads(text))
    except ValueError:
        return {}
