"""Has Apprise send messages, in a process of its own, since it blocks and takes much memory."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from gpuq_host import in_place
from gpuq_sdk.v1.snapshot_service_pb2 import Reach

SILENCE_SECONDS = 40
# The coordinator's other variables hold its keys.
_PASSED_ON = re.compile(r"(?i:(https?|no|all)_proxy)|SSL_CERT_\w+|\w+_CA_BUNDLE|PYTHON\w+|TZ|LANG")


class Message(NamedTuple):
    """Plain text."""

    title: str
    body: str
    is_good: bool


@dataclass
class Outcome:
    """It stops at the first message that fails."""

    shown: str = ""
    """As in Receiver. Empty if the URL cannot be used."""
    sent: int = 0
    trouble: str = ""


async def send(url: str, reach: Reach, messages: Sequence[Message]) -> Outcome:
    """With no messages, it only checks the URL."""
    if not url:
        return Outcome(trouble="the coordinator lacks the key to its URL; add the receiver again")
    outcome = Outcome()
    order = {"url": url, "reach": reach.SerializeToString().hex(), "messages": messages}
    try:
        process = await asyncio.create_subprocess_exec(
            *(*in_place.PYTHON, "-m", f"{__package__}.courier_program"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)},
        )
    except OSError as error:
        return Outcome(trouble=f"the coordinator cannot start a process ({error.strerror})")
    assert process.stdin is not None and process.stdout is not None
    try:
        process.stdin.write(json.dumps(order).encode())
        process.stdin.close()
        while True:
            async with asyncio.timeout(SILENCE_SECONDS):
                if not (line := await process.stdout.readline()):
                    break
            vars(outcome).update(json.loads(line))
    except TimeoutError:
        outcome.trouble = f"it has not answered for {SILENCE_SECONDS}s"
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if not outcome.trouble and (outcome.sent < len(messages) or not outcome.shown):
        outcome.trouble = "Apprise has failed on it; check the URL"
    return outcome
