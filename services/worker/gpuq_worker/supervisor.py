"""Keeps one worker running for each GPU, and starts a worker or a supervisor in the background."""

import json
import logging
import math
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpuq_host import supervision
from gpuq_host.program import REFUSED
from gpuq_host.supervision import Part, Supervisor
from gpuq_sdk.errors import StateError
from gpuq_worker.keeper.clock import now
from gpuq_worker.node.state_folder import Node

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
JOIN_SECONDS = 30


def supervise(node: Node, workers: list[Part], exit_when_idle: float) -> None:
    """Runs the workers until a stop signal or until all are idle too long, then stops them."""
    supervisor, leaving = Supervisor(node.root / "processes"), []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: leaving.append(number))
    names = [worker.name for worker in workers]
    while not leaving:
        supervisor.running()
        if all(supervisor.exit_codes.get(name) == REFUSED for name in names):
            raise StateError("the coordinator refused every worker; the lines above say why")
        supervisor.reconcile(workers)
        idle_since = max(_status(node, name).get("idle_since") or math.inf for name in names)
        if 0 < exit_when_idle <= now() - idle_since:
            log.info("every worker has been idle for long enough")
            break
        time.sleep(POLL_SECONDS)
    while supervisor.running():
        supervisor.reconcile([])
        time.sleep(supervision.POLL_SECONDS)


def detach(node: Node, part: Part, names: list[str], log_file: Path) -> str:
    """Starts a worker or a supervisor in the background, and says how its joining went."""
    child, deadline = supervision.spawn(part), now() + JOIN_SECONDS
    while not all(_status(node, name).get("connected") for name in names):
        if child.poll() is not None:
            raise StateError(f"{_last_error(log_file)} (the log is {log_file})")
        if now() > deadline:
            complaints: Iterable[str] = (_status(node, n).get("complaint", "") for n in names)
            return f"started, and still trying to join: {max(complaints)}; the log is {log_file}"
        time.sleep(0.05)
    return f"{', '.join(names)} joined; the log is {log_file}, and `kill {child.pid}` stops them"


def _status(node: Node, name: str) -> dict[str, Any]:
    """What a worker last wrote of itself, unless it has ended since."""
    try:
        status = json.loads((node.worker_dir(name) / "status").read_text())
    except (FileNotFoundError, ValueError):
        return {}
    process = supervision.Process.read(node.worker_dir(name) / "process")
    return status if process is not None and process.pid == status["pid"] else {}


def _last_error(log_file: Path) -> str:
    lines = log_file.read_text(errors="replace").splitlines()[-200:]
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    specific = [error for error in errors if "the lines above" not in error]
    return specific[-1] if specific else supervision.last_words(log_file)
