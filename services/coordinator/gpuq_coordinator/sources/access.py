"""The threads, the limits and the failures that all sources share."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import urllib3

from gpuq_sdk.contract.sources import MAX_FILES, shown
from gpuq_sdk.errors import GpuqError, LimitError, StateError
from gpuq_sdk.transport.web import cause_of

T = TypeVar("T")
TRIES = 3
# A client waits two minutes for the answer to a submit.
PIN_SECONDS = 90
THREADS = {"pin": 8, "locate": 8, "export": 4}


class AwayError(StateError):
    """A source's server does not answer, or asks for patience."""


@cache
def _threads(purpose: str, user: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS[purpose], thread_name_prefix=purpose)


async def in_thread(purpose: str, user: str, call: Callable[..., T], *arguments: Any) -> T:
    """Each user has threads of their own, so a server that hangs holds up nobody else."""
    return await asyncio.get_running_loop().run_in_executor(
        _threads(purpose, user), call, *arguments
    )


@contextmanager
def about(url: str) -> Iterator[None]:
    """Names the URL in every failure."""
    try:
        yield
    except GpuqError as error:
        error.args = (f"{shown(url)}: {error}",)
        raise
    except (urllib3.exceptions.HTTPError, OSError, UnicodeError) as error:
        raise AwayError(
            f"{shown(url)}: the coordinator cannot reach its server ({cause_of(error)}); check the "
            "URL, or try again"
        ) from None


class Limits:
    """Ends a listing that grows too long, or takes too long."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + PIN_SECONDS

    def check(self, files: int = 0) -> None:
        if files > MAX_FILES:
            raise LimitError(
                f"an input by URL can have {MAX_FILES:,} files; pack small files into archives, or "
                "take a part of it"
            )
        if time.monotonic() > self._deadline:
            raise LimitError(
                f"it was not listed within {PIN_SECONDS}s; take a part of it, or try again"
            )
