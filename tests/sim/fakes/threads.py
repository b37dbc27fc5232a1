"""Threads as greenlets. One runs until it waits, so the loop alone decides their order."""

import concurrent.futures
from collections import deque

from greenlet import getcurrent, greenlet

from tests.sim.fakes import kernel
from tests.sim.fakes.kernel import current, dice, loop

_MAIN = getcurrent()
LONGEST_START_SECONDS = 0.002


def start(work, process=None):
    process = process or current()

    def run():
        try:
            work()
        finally:
            del process.work[thread]

    thread = greenlet(run, parent=_MAIN)
    thread.gr_context = process.context.copy()
    process.work[thread] = None
    process.later(dice.random() * LONGEST_START_SECONDS, thread.switch)


class Waiter:
    """One wait of the thread that has made it."""

    def __init__(self):
        assert getcurrent() is not _MAIN, "this would block the event loop"
        self._thread, self._process = getcurrent(), current()
        self._is_over = False

    def wait(self, seconds=None):
        timer = None if seconds is None else self._process.later(seconds, self._time_out)
        _MAIN.switch()
        if timer is not None:
            timer.cancel()

    def wake(self, *_):
        if not self._is_over:
            self._is_over = True
            self._process.soon(self._thread.switch)

    def _time_out(self):
        if not self._is_over:
            self._is_over = True
            self._thread.switch()


def sleep(seconds):
    Waiter().wait(seconds)


def wait_for(future, seconds=None):
    """Blocks this thread until an asyncio future is done. Returns whether it is."""
    if not future.done():
        waiter = Waiter()
        future.add_done_callback(waiter.wake)
        waiter.wait(seconds)
    return future.done()


def run(coroutine):
    """Runs a coroutine on the loop, and blocks this thread until it has returned."""
    wait_for(task := current().start_task(coroutine))
    return task.result()


def run_in_executor(executor, work, *arguments):
    future = loop.create_future()

    def run_work():
        try:
            result = work(*arguments)
        except Exception as error:
            if not future.done():
                future.set_exception(error)
        else:
            if not future.done():
                future.set_result(result)

    start(run_work)
    return future


class Lock:
    """threading builds its conditions, events and semaphores on this."""

    def __init__(self):
        self._is_held, self._waiters = False, []

    def acquire(self, blocking=True, timeout=-1):
        give_up_at = loop.now + timeout
        while self._is_held:
            if not blocking or (timeout >= 0 and loop.now >= give_up_at):
                return False
            self._waiters.append(waiter := Waiter())
            waiter.wait(give_up_at - loop.now if timeout >= 0 else None)
        self._is_held = True
        return True

    def release(self, *_):
        self._is_held = False
        while self._waiters:
            self._waiters.pop(0).wake()

    def locked(self):
        return self._is_held

    __enter__, __exit__ = acquire, release


class _Future(concurrent.futures.Future):
    def __init__(self):
        super().__init__()
        self._serial = next(kernel.serials)

    def __hash__(self):
        return self._serial


class Executor:
    """The methods of ThreadPoolExecutor. Its initializers only lower priorities, so none is run."""

    def __init__(self, max_workers, thread_name_prefix="", initializer=None):
        self.free, self.queue, self.futures = max_workers, deque(), []

    def submit(self, work, *arguments):
        def serve():
            while self.queue:
                future, work, arguments = self.queue.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work(*arguments))
                    except Exception as error:
                        future.set_exception(error)
            self.free += 1

        self.futures.append(future := _Future())
        self.queue.append((future, work, arguments))
        if self.free:
            self.free -= 1
            start(serve)
        return future

    def shutdown(self, wait=True, cancel_futures=False):
        for future in self.futures if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait([each for each in self.futures if not each.done()])
