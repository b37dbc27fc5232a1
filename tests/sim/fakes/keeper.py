"""Runs the real keeper over the simulated processes: its socket, its signals and its view of /proc."""

import asyncio
import os
import signal
from types import SimpleNamespace

from gpuq_worker.keeper import tree
from gpuq_worker.keeper.__main__ import Keeper
from gpuq_worker.keeper.locks import Locks
from tests.sim.fakes import kernel, programs, threads
from tests.sim.fakes.kernel import Process, current

_keepers = {}
"""The latest keeper that each worker has started."""


class _Keeper(Keeper):
    """Only its set-up and its wait differ from the real one's."""

    def __init__(self, process, state_dir, run_dir):
        self.process, self._folders = process, (f"{run_dir}/locks", f"{state_dir}/trash")
        self._agent = SimpleNamespace(recv=self._receive, sendall=self._send)
        self._received, self._run = b"", None
        self._inbox, self._waiter, self._is_signalled = [], None, False
        self._has_news = False
        process.is_subreaper = True
        process.handlers = dict.fromkeys([signal.SIGCHLD, signal.SIGTERM], self.wake)
        process.handlers[signal.SIGUSR1] = self._note_signal
        process.parent.on_exit.append(lambda: self.tell(b""))
        threads.start(self._main, process)

    def _main(self):
        self._locks = Locks(*self._folders)
        self.serve()
        self.process.exit(0)

    def connect(self, protocol):
        self._worker, self._protocol = current(), protocol
        self.process.on_exit.append(lambda: self._worker.soon(protocol.connection_lost, None))

    def tell(self, data):
        self._inbox.append(data)
        self.wake()

    def wake(self):
        self._has_news = True
        if self._waiter is not None:
            self._waiter.wake()

    def _note_signal(self):
        self._is_signalled = True
        self.wake()

    def _receive(self, most):
        return self._inbox.pop(0)

    def _send(self, data):
        self._worker.soon(self._protocol.data_received, data)

    def _wait(self):
        run = self._run
        if not (self._has_news or (self._inbox and self._agent)):
            self._waiter = threads.Waiter()
            self._waiter.wait(run.timeout if run else None)
        self._has_news = False
        if self._is_signalled and run:
            run.check_eviction()
        self._is_signalled = False
        if run is not None:
            run.pump()
        if self._inbox and self._agent:
            self._listen(self._agent)


class _Transport(asyncio.Transport):
    def __init__(self, keeper):
        self.write, self._is_closed = keeper.tell, False

    def close(self):
        self._is_closed = True
        self.write(b"")

    def is_closing(self):
        return self._is_closed


async def connect(make_protocol, sock):
    sock.close()
    keeper, protocol = _keepers[current()], make_protocol()
    keeper.connect(protocol)
    return _Transport(keeper), protocol


class Popen:
    """A worker starts a keeper with it, and a keeper starts a job."""

    def __init__(self, command, env=None, cwd=None, stdout=None, **_):
        parent = current()
        is_keeper = "gpuq_worker.keeper" in command
        name = f"{parent.name}/{'keeper' if is_keeper else 'job'}"
        self._process = Process(name, parent.machine, parent, env)
        self.pid, self.returncode = self._process.pid, None
        if is_keeper:
            _keepers[parent] = _Keeper(self._process, *command[-2:])
        else:
            programs.start(self._process, command, cwd, stdout, parent.handlers[signal.SIGCHLD])

    def wait(self):
        while self._process.status is None:
            threads.sleep(0.01)
        kernel.processes.pop(self.pid, None)


def waitpid(pid, options):
    children = [each for each in current().children() if pid in (-1, each.pid)]
    if not children:
        raise ChildProcessError
    for child in children:
        if child.status is not None:
            del kernel.processes[child.pid]
            return child.pid, child.status << 8 if child.status >= 0 else -child.status
    return 0, 0


def kill(pid, number):
    if pid not in kernel.processes:
        raise ProcessLookupError
    kernel.processes[pid].signal(number)


def exit_now(status):
    current().exit(status)
    raise kernel.Exited


def look_up(pid):
    if (found := kernel.processes.get(pid)) is None:
        return None
    return tree.Process(
        pid=pid,
        parent=found.parent.pid if found.parent else 1,
        session=found.session,
        born=pid,
        zombie=found.status is not None,
        active=found.is_running,
        exiting=False,
        caught=sum(1 << (number - 1) for number in found.handlers),
    )


def everyone():
    machine = current().machine
    return [look_up(pid) for pid, each in kernel.processes.items() if each.machine == machine]


def variable(pid, name):
    return kernel.processes[pid].env.get(name) if pid in kernel.processes else None


def open_for_writing(pid):
    return set(kernel.processes[pid].open_for_writing) if pid in kernel.processes else set()


def become_subreaper():
    current().is_subreaper = True


def own_pid(real=os.getpid):
    process = current(None)
    return real() if process is None else process.pid
