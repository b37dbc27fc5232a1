"""One event loop on virtual time, and the processes whose callbacks it runs, holds back or drops."""

import asyncio
import gc
import heapq
import itertools
import random
import signal
from collections import deque
from contextvars import Context, ContextVar

EPOCH = 1_000_000_000
# Every callback takes this long, so that a loop which waits for a deadline gets past it.
TICK = 1e-5
STEPS_BETWEEN_COLLECTIONS = 50_000
# The ids lie above the kernel's highest, so that /proc/PID never names a real process.
FIRST_PID = 5_000_000
_IGNORED = (signal.SIGCHLD, signal.SIGURG)

dice = random.Random()
"""Decides the fakes' delays. The product's own jitter comes from the module `random`."""
serials = itertools.count(1)
processes = {}
"""Those that have not been reaped, by id."""
_current = ContextVar("process")


class Exited(BaseException):
    """Leaves the code of a process that has called os._exit()."""


class Process:
    """A killed process runs no more code, not even its `finally` blocks."""

    def __init__(self, name, machine=None, parent=None, env=None):
        self.name, self.machine, self.parent = name, machine or name, parent
        self.pid = self.session = FIRST_PID + next(serials)
        self.env = env or {}
        self.status = None
        """The exit code or minus the signal, once it has ended."""
        self.is_stopped = self.is_subreaper = False
        self.handlers, self.on_exit, self.open_for_writing = {}, [], set()
        self.work = {}
        """Its tasks and threads. If they were collected after its death, their clean-up would run."""
        self._held_back = []
        self.context = Context()
        self.context.run(_current.set, self)
        processes[self.pid] = self

    @property
    def is_running(self):
        return self.status is None and not self.is_stopped

    def soon(self, callback, *arguments):
        return loop.call_soon(callback, *arguments, context=self.context)

    def later(self, seconds, callback, *arguments):
        return loop.call_at(loop.now + seconds, callback, *arguments, context=self.context)

    def start_task(self, coroutine):
        return loop.create_task(coroutine, context=self.context.copy())

    def signal(self, number):
        if self.status is not None:
            return
        if number == signal.SIGKILL:
            self.exit(-number)
        elif number == signal.SIGSTOP:
            self.is_stopped = True
        elif number == signal.SIGCONT:
            self.is_stopped = False
            loop.ready.extend(self._held_back)
            self._held_back.clear()
        elif number in self.handlers:
            self.soon(self.handlers[number])
        elif number not in _IGNORED:
            self.soon(self.exit, -number)

    def exit(self, status):
        if self.status is not None:
            return
        self.status = status
        loop.dead.append(self)
        for callback in self.on_exit:
            callback()
        heir = self.parent
        while heir is not None and not heir.is_subreaper:
            heir = heir.parent
        for child in self.children():
            child.parent = heir
            child._report_end()
        self._report_end()

    def children(self):
        return [each for each in processes.values() if each.parent is self]

    def _report_end(self):
        if self.status is not None and self.parent is None:
            del processes[self.pid]
        elif self.status is not None:
            self.parent.signal(signal.SIGCHLD)


class _Task(asyncio.Task):
    """asyncio keeps tasks in sets. With their addresses as hashes, the order would differ in each run."""

    def __init__(self, coroutine, **options):
        self._serial = next(serials)
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._serial


class Loop(asyncio.BaseEventLoop):
    """It never waits: when nothing is ready, the time jumps to the next timer."""

    def __init__(self):
        super().__init__()
        self.now = 100.0
        self.ready, self.dead, self._timers = deque(), [], []

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        timer = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(serials), timer))
        return timer

    def create_task(self, coroutine, *, name=None, context=None):
        task = _Task(coroutine, loop=self, name=name, context=context)
        work = (context[_current] if context else _current.get()).work
        work[task] = None
        task.add_done_callback(work.pop, context=world.context)
        return task

    def add_signal_handler(self, number, callback, *arguments):
        current().handlers[number] = lambda: callback(*arguments)

    def set_default_executor(self, executor):
        """Each piece of work gets a thread of its own."""

    def run_until(self, is_over):
        ready, timers = self.ready, self._timers
        asyncio._set_running_loop(self)
        while not is_over():
            for _ in range(STEPS_BETWEEN_COLLECTIONS):
                if not ready:
                    if is_over():
                        return
                    self.now = max(self.now, timers[0][0])
                while timers and timers[0][0] <= self.now:
                    ready.append(heapq.heappop(timers)[2])
                handle = ready.popleft()
                if handle._cancelled:
                    continue
                process = handle._context[_current]
                if process.status is None and not process.is_stopped:
                    self.now += TICK
                    handle._run()
                else:
                    process._held_back.append(handle)
            gc.collect(1)


current = _current.get
loop = Loop()
world = Process("world")
"""The process of the test itself, and of what no fault stops."""
