"""The programs that a keeper starts: Python functions, each in a simulated process of its own."""

import errno
import fcntl
import os
import signal
from contextlib import contextmanager, suppress

from tests.sim.fakes import disk, threads
from tests.sim.fakes.kernel import current

registry = {
    "true": lambda job: 0,
    "false": lambda job: 1,
    "sleep": lambda job, seconds: job.sleep(float(seconds)),
    "echo": lambda job, *words: job.print(*words),
}
"""Each takes a Job and its arguments, and returns its exit code or None."""


def start(process, command, folder, output, on_print):
    if command[0] not in registry:
        process.parent = None
        process.exit(127)
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")
    job = Job(process, folder, output, on_print)
    threads.start(lambda: process.exit(registry[command[0]](job, *command[1:]) or 0), process)


class Job:
    """What a program can do. Its paths are relative to its folder, wherever that is moved."""

    def __init__(self, process, folder, output, on_print):
        self.process, self.env, self._on_print = process, process.env, on_print
        self._folder, self._output = os.open(folder, os.O_RDONLY), os.dup(output)
        self._descriptors = [self._folder, self._output]
        os.set_blocking(self._output, False)
        process.on_exit.append(self._close_all)

    @property
    def id(self):
        return int(self.env["GPUQ_JOB_ID"])

    @property
    def attempt(self):
        return int(self.env["GPUQ_ATTEMPT"])

    @property
    def rank(self):
        return int(self.env["GPUQ_NODE_RANK"])

    def sleep(self, seconds):
        threads.sleep(seconds)

    def wait_until(self, condition):
        while not condition():
            threads.sleep(0.05)

    def print(self, *words):
        with suppress(BlockingIOError):  # Its keeper has died, or is frozen.
            os.write(self._output, " ".join(map(str, words)).encode() + b"\n")
        self._on_print()

    def catch(self, number, handler):
        self.process.handlers[number] = lambda: threads.start(handler)

    def exit(self, status):
        self.process.exit(status)
        threads.Waiter().wait()

    def crash(self):
        self.exit(-signal.SIGKILL)

    def read(self, path):
        """Returns None if there is no such file."""
        try:
            descriptor = os.open(path, os.O_RDONLY, dir_fd=self._folder)
        except FileNotFoundError:
            return None
        with open(descriptor, "rb") as file:
            disk.note_read(descriptor)
            return file.read()

    def write(self, path, content, seconds=0):
        """With `seconds`, the file is half written and open for so long."""
        data = content.encode() if isinstance(content, str) else content
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            descriptor = os.open(path, flags, 0o644, dir_fd=self._folder)
        except FileNotFoundError:  # A later attempt has had this one's folder deleted.
            self.exit(1)
        os.utime(os.path.dirname(path) or ".", dir_fd=self._folder)
        with self._holding(descriptor):
            self.process.open_for_writing.add(inode := os.fstat(descriptor).st_ino)
            if seconds:
                data = data[os.write(descriptor, data[: len(data) // 2]) :]
                os.utime(descriptor)
                threads.sleep(seconds)
            os.write(descriptor, data)
            os.utime(descriptor)
            self.process.open_for_writing.discard(inode)

    @contextmanager
    def save_lock(self):
        try:
            descriptor = os.open(self.env["GPUQ_SAVE_LOCK"], os.O_RDWR)
        except FileNotFoundError:
            self.exit(1)
        with self._holding(descriptor):
            self.wait_until(lambda: _try_lock(descriptor))
            yield

    @contextmanager
    def _holding(self, descriptor):
        assert current() is self.process
        self._descriptors.append(descriptor)
        yield
        self._descriptors.remove(descriptor)
        os.close(descriptor)

    def _close_all(self):
        self.process.open_for_writing.clear()
        for descriptor in self._descriptors:
            os.close(descriptor)


def _try_lock(descriptor):
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
