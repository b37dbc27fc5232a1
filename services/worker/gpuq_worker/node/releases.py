"""Downloads the coordinator's release into gpuq's folder, where the install line puts it too."""

import fcntl
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from gpuq_sdk import join as joins
from gpuq_sdk.errors import StateError
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1.worker_service_pb2 import ReadReleaseRequest, ReadReleaseResponse


def download(connection: Connection) -> list[str]:
    """Returns the command of that release's worker. A node's workers download it only once."""

    def read(base: bool) -> Iterable[ReadReleaseResponse]:
        request = ReadReleaseRequest(machine=platform.machine(), base=base)
        return connection.once(lambda to: to.workers.ReadRelease, request)

    releases = joins.home() / "releases"
    releases.mkdir(parents=True, exist_ok=True, mode=0o700)
    first, *rest = read(base=False)
    with (releases / "lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not (releases / first.base).exists():
            _unpack(read(base=True), releases / first.base)
        if not (releases / first.code).exists():
            _unpack(chain([first], rest), releases / first.code)
    return [str(releases / first.code / "bin" / "python"), "-I", "-m", "gpuq_worker"]


def _unpack(parts: Iterable[ReadReleaseResponse], folder: Path) -> None:
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpack-") as scratch:
        with open(archive := Path(scratch, "archive"), "wb") as file:
            file.writelines(part.data for part in parts)
        command = ["tar", "-xzmf", str(archive), "--no-same-owner", "-C", scratch]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise StateError(f"it could not be unpacked in {folder.parent}: {done.stderr[:200]}")
        subprocess.run(["sync", "-f", scratch], capture_output=True)
        os.rename(Path(scratch, folder.name), folder)
