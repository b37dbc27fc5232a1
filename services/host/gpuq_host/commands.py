"""Runs another program from an event loop."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import PIPE, CompletedProcess


async def run_command(
    command: Sequence[str], text: str = "", env: Mapping[str, str] | None = None
) -> CompletedProcess[str]:
    """Gives it `text` on stdin. If the task is cancelled, the program and its children are killed."""
    child = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, process_group=0
    )
    try:
        output, errors = await child.communicate(text.encode())
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        raise
    printed = (each.decode(errors="replace") for each in (output, errors))
    return CompletedProcess(command, await child.wait(), *printed)
