"""The files through which the hook and its worker talk. The worker's resuming/events.py reads the events."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from gpuq_hook import names

T = TypeVar("T")
_FOLDER = os.environ.get("GPUQ_HOOK", "")
_faults: set[str] = set()


def path_of(name: str) -> str:
    return os.path.join(_FOLDER, name)


@functools.lru_cache(maxsize=None)
def orders() -> dict[str, Any]:
    """The fields of the worker's prepare/hook_orders.py."""
    with open(path_of(names.ORDERS), "rb") as file:
        found: dict[str, Any] = json.load(file)
    return found


def records(kind: str) -> list[dict[str, Any]]:
    """What earlier attempts have recorded with the restored checkpoint, the newest first."""
    return [each for each in reversed(orders()["records"]) if each["kind"] == kind]


def tell(event: str, **fields: Any) -> None:
    """Each event is one write, so those of several processes do not mix."""
    line = json.dumps({"event": event, "pid": os.getpid(), "at": time.time_ns(), **fields})
    descriptor = os.open(path_of(names.EVENTS), os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, f"{line}\n".encode())
    finally:
        os.close(descriptor)


def carefully(work: Callable[..., T], *arguments: Any) -> T | None:
    """No fault of the hook's may reach the job."""
    try:
        return work(*arguments)
    except Exception as error:
        step_aside(error, "this job")
        return None


def step_aside(error: Exception, subject: str) -> None:
    why = f"gpuq's hook cannot follow {subject} ({type(error).__name__}: {str(error)[:150]})"
    if why not in _faults and len(_faults) < 10:
        _faults.add(why)
        with suppress(OSError):
            tell("aside", why=why)
