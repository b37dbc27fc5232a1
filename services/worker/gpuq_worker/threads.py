"""Blocking work that a task owns, and work that yields to the job."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
# A thread then gets about a tenth of a core that it shares with the job. With less, a busy job would
# hold up its own checkpoints, and a thread that waited with the GIL would hold up the heartbeats.
NICENESS = 10
LOWEST_IO_LEVEL = 7


async def blocking(work: Callable[..., T], *args: Any) -> T:
    """Like to_thread, but a cancelled task waits for its thread before its files are removed."""
    future = asyncio.get_running_loop().run_in_executor(None, copy_context().run, work, *args)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()
        raise
    return future.result()


def lower_priority() -> None:
    """Lowers the CPU and disk priority of this thread, and of those that it starts, for good."""
    with suppress(OSError, psutil.Error):
        os.nice(NICENESS)  # On Linux this applies to the calling thread alone.
        psutil.Process(threading.get_native_id()).ionice(psutil.IOPRIO_CLASS_BE, LOWEST_IO_LEVEL)


def yielding(work: Callable[..., T], *args: Any) -> T:
    """Does the work in a new thread of low priority, and blocks until it is done."""
    with ThreadPoolExecutor(1, initializer=lower_priority) as thread:
        return thread.submit(copy_context().run, work, *args).result()
