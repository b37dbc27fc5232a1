"""Runs a function in a simulation, which gets a process and a folder of its own."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import threading
import traceback
from functools import wraps
from multiprocessing import forkserver
from unittest.mock import patch

ROOT = "/proc/self/cwd"
"""The simulation's folder. Paths reach snapshots and records, so they must be the same in each run."""
MOST_REAL_SECONDS = 540
_PRELOADED = ["tests.sim.run", "tests.sim.fakes.seams"]
_starting = threading.Lock()


class SimulationError(AssertionError):
    pass


def simulate(function, *arguments, seed=0, **options):
    """Returns what the function does. It runs in a simulated thread, so it may block.

    If it returns nothing, a bug that the product has logged is a failure too.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    # Python draws its hash seed at the start, and that decides the order of sets.
    with _starting, patch.dict(os.environ, PYTHONHASHSEED="0"):
        forkserver.ensure_running()
    # This file system never gives out an inode's number again, which fakes/disk.py relies on.
    folder = tempfile.mkdtemp(prefix="gpuq-sim-", dir="/dev/shm")
    ours, theirs = context.Pipe(duplex=False)
    task = _Named(function), arguments, options, seed, folder, theirs
    child = context.Process(target=_run, args=task, daemon=True)
    try:
        child.start()
        theirs.close()
        result, failure = ours.recv()
    finally:
        child.kill()
        child.join()
        ours.close()
        shutil.rmtree(folder, ignore_errors=True)
    if failure:
        raise SimulationError(failure)
    return result


def simulated(test):
    """Makes a test run in a simulation. It may take parameters, but no fixtures."""

    @wraps(test)
    def run(**parameters):
        simulate(test, **parameters)

    return run


class _Named:
    """A function that is sent by its name. A test's name leads to its wrapper."""

    def __init__(self, function):
        self._module, self._name = function.__module__, function.__name__

    def load(self):
        found = getattr(__import__(self._module, fromlist=["*"]), self._name)
        return getattr(found, "__wrapped__", found)


def _run(named, arguments, options, seed, folder, pipe):
    from tests.sim import journal
    from tests.sim.fakes import kernel, seams, threads

    def main():
        try:
            result = function(*arguments, **options)
            assert result is not None or not journal.bugs, journal.bugs[0]
            outcome.append((result, ""))
        except (Exception, kernel.Exited) as error:
            trace = traceback.TracebackException.from_exception(error)
            trace.stack[-1].locals = _locals_at_end(error)
            outcome.append((None, "".join([*trace.format(), "\n", *journal.lines[-80:]])))

    function, outcome = named.load(), []
    faulthandler.dump_traceback_later(MOST_REAL_SECONDS, exit=True)
    # A killed process leaves its descriptors open.
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(HOME=ROOT, PATH="/bin", GPUQ_HOME=f"{ROOT}/home")
    logging.basicConfig(level=logging.INFO, handlers=[journal.Handler()], force=True)
    sys.stderr = journal.Stream()
    kernel.loop.set_exception_handler(journal.note_unhandled)
    gc.disable()
    gc.freeze()
    leave = os._exit
    seams.install(seed)
    threads.start(main, kernel.world)
    kernel.loop.run_until(lambda: outcome)
    pipe.send(outcome[0])
    leave(0)


def _locals_at_end(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return {name: repr(value)[:600] for name, value in frame.f_locals.items()}
