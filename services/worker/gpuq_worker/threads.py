"""Blocking work that a task owns."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")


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
