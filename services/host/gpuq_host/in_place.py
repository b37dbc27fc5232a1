"""How a program on a node asks a running worker to move to that program's release.

The worker writes its `status`, and looks for an `upgrade`, in its own folder. Whoever can write
there owns the node, so the worker's --require-approval and --allow-user are no obstacle.
"""

import json
import secrets
import sys
import time
from pathlib import Path
from typing import Any

from gpuq_host.supervision import Process
from gpuq_sdk.contract.limits import version
from gpuq_sdk.errors import StateError
from gpuq_sdk.files import write_private

# A downloaded release runs isolated, since the node's PYTHONPATH is meant for another Python.
PYTHON = [sys.executable, "-I" if sys.flags.isolated else "-P"]
WORKER = [*PYTHON, "-m", "gpuq_worker"]
REQUEST = "upgrade"


def status(folder: Path) -> dict[str, Any]:
    """What the worker with this folder last wrote of itself, unless it has ended since."""
    try:
        found = json.loads((folder / "status").read_text())
    except (FileNotFoundError, ValueError):
        return {}
    process = Process.read(folder / "process")
    return found if process is not None and process.pid == found["pid"] else {}


def is_outdated(found: dict[str, Any]) -> bool:
    """Whether a worker with this status should move to the caller's release.

    One that was started from this release, and has been upgraded since, is not moved back.
    """
    return bool(found) and version() not in (found.get("version"), found.get("installed_version"))


def upgrade(folders: list[Path], seconds: float) -> str:
    """Has these workers move to the caller's release, and waits for at most `seconds`.

    Returns what a worker is still waiting for, or "" if all have moved. Raises if one has failed.
    """
    request = {"id": secrets.token_hex(8), "command": WORKER}
    for folder in folders:
        write_private(folder / REQUEST, json.dumps(request))
    deadline, wanted = time.monotonic() + seconds, version()
    for folder in folders:
        while (found := status(folder)).get("version") != wanted or not found["connected"]:
            progress = found.get("upgrade", {})
            if progress.get("failed") and progress["request_id"] == request["id"]:
                raise StateError(f"{folder.name} keeps its release: {progress['message']}")
            if time.monotonic() > deadline:
                return f"{folder.name} is {progress.get('message') or 'not answering'}"
            time.sleep(0.05)
    return ""
