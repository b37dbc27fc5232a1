"""`gpuq-worker --detach`: starts the workers in the background, or upgrades those that run."""

import time
from collections.abc import Iterable
from pathlib import Path

from gpuq_host import in_place, supervision
from gpuq_host.supervision import Part, Process
from gpuq_sdk.contract.limits import version
from gpuq_sdk.errors import StateError
from gpuq_worker.keeper.clock import now
from gpuq_worker.node.state_folder import Node

JOIN_SECONDS = 30
POLL_SECONDS = 0.05


def start(node: Node, part: Part, names: list[str]) -> str:
    """Starts a worker or a supervisor, and says how its joining went."""
    assert part.log is not None
    child, deadline = supervision.spawn(part), now() + JOIN_SECONDS
    folders = [node.worker_dir(name) for name in names]
    while not all(in_place.status(folder).get("connected") for folder in folders):
        if child.poll() is not None:
            raise StateError(f"{_last_error(part.log)} (the log is {part.log})")
        if now() > deadline:
            complaints: Iterable[str] = (in_place.status(f).get("complaint", "") for f in folders)
            return f"started, and still trying to join: {max(complaints)}; the log is {part.log}"
        time.sleep(POLL_SECONDS)
    return (
        f"{', '.join(names)} joined; the log is {part.log}, and `kill {child.pid}` there stops them"
    )


def revisit(node: Node, part: Part, names: list[str], running: Process | None) -> str:
    """Brings workers that already run to this release, and says how that went."""
    message = f"gpuq-worker already runs here for {', '.join(names)}"
    if running is None:
        return message
    folders = [node.worker_dir(name) for name in names]
    if any(each and "version" not in each for each in map(in_place.status, folders)):
        return (
            f"{message}, in a release that cannot be upgraded in place; run `kill {running.pid}` there, "
            "which checkpoints its jobs, and then this line again"
        )
    if running.fingerprint != part.fingerprint:
        raise StateError(
            f"{message}, with other settings or another token; run `kill {running.pid}` on that "
            "node first"
        )
    if not (outdated := [each for each in folders if in_place.is_outdated(in_place.status(each))]):
        return message
    if waiting := in_place.upgrade(outdated, JOIN_SECONDS):
        return f"{message}, and will move to {version()} by itself; {waiting}"
    return f"{', '.join(each.name for each in outdated)} upgraded to {version()}"


def _last_error(log_file: Path) -> str:
    lines = log_file.read_text(errors="replace").splitlines()[-200:]
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    specific = [error for error in errors if "the lines above" not in error]
    return specific[-1] if specific else supervision.last_words(log_file)
