"""Replaces the worker's program with another release's, in the same process.

The keeper and the job are children of this process, and an exec keeps both its children and the
descriptors that it is told to keep. So they notice nothing. All else travels in a Handover message.
"""

import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.contract.limits import version
from gpuq_sdk.files import write_private
from gpuq_sdk.v1.handover_pb2 import Handover

log = logging.getLogger(__name__)

FORMAT = 1
"""A release takes a running job over only from one with the same format."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_VARIABLE = "GPUQ_HANDOVER"
_RECORD = "release"


def describe_release() -> str:
    """What a release prints when it is tried."""
    return f"{version()} (handover format {FORMAT})"


def takes_jobs(description: str) -> bool:
    return description.endswith(f"(handover format {FORMAT})")


def send(
    state: Handover, command: Sequence[str], variables: Mapping[str, str], folder: Path
) -> None:
    """Starts `command` with this process's own flags. It returns only by raising OSError."""
    # The file has no name, since the message holds the job's secrets.
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(state.SerializeToString())
        file.seek(0)
        kept = [file.fileno(), *state.locks, *state.attempt.cache_locks]
        kept += filter(None, (state.keeper_socket, state.attempt.folder))
        for descriptor in kept:
            os.set_inheritable(descriptor, True)
        # Until the new release has its handlers, a stop signal would kill it, and the job with it.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            env = {**os.environ, **variables, _VARIABLE: str(file.fileno())}
            os.execve(command[0], [*command, *sys.argv[1:]], env)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def receive() -> Handover | None:
    """What the release before this one has passed on, if this process has just been upgraded."""
    if not (descriptor := os.environ.pop(_VARIABLE, "")):
        return None
    with open(int(descriptor), "rb") as file:
        return Handover.FromString(file.read())


def go_back(state: Handover, error: Exception) -> None:
    """Passes the state back to the release that it came from, unless it has come back already."""
    if command := state.fallback[:]:
        log.error("going back to the earlier release, since this one cannot start: %r", error)
        state.upgrade.message = f"{version()} could not start on this node: {error}"
        state.upgrade.failed = True
        del state.fallback[:]
        send(state, command, {}, Path(os.fsdecode(state.run_dir)))


def remember(folder: Path, installed_version: str, command: Sequence[str]) -> None:
    """Records that the worker which was started from `installed_version` has moved to `command`."""
    with suppress(OSError):
        write_private(folder / _RECORD, json.dumps([installed_version, list(command)]))


def follow_earlier_upgrade(folder: Path, lock: int) -> None:
    """Moves on to the release that this worker had been upgraded to before it was restarted."""
    with suppress(OSError, ValueError):
        installed_version, command = json.loads((folder / _RECORD).read_text())
        if installed_version == version() and command[0] != sys.executable:
            state = Handover(version=FORMAT, installed_version=installed_version, locks=[lock])
            send(state, command, {}, folder)
