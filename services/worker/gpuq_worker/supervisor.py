"""Keeps one worker running for each GPU, and decides when the machine is no longer needed."""

import logging
import math
import signal
import subprocess
import time
from dataclasses import dataclass
from typing import Any

from gpuq_host import in_place, supervision
from gpuq_host.program import REFUSED
from gpuq_host.supervision import Part, Supervisor
from gpuq_sdk.errors import StateError
from gpuq_worker.keeper.clock import now
from gpuq_worker.node.state_folder import Node

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
START_SECONDS = 60
CUT_OFF_GRACE_SECONDS = 30
ON_EXIT_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    """When the supervisor exits by itself, and what it runs then. A time of 0 means never."""

    idle: float
    unreachable: float
    on_exit: str


def supervise(node: Node, workers: list[Part], limits: Limits) -> None:
    """Runs the workers until a stop signal comes or a limit is reached, and then stops them."""
    supervisor, signals = Supervisor(node.root / "processes"), []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: signals.append(number))
    names, contact = [worker.name for worker in workers], _Contact(limits.unreachable)
    while not signals:
        running = supervisor.running()
        codes = [supervisor.exit_codes.get(name) for name in names]
        if all(code == REFUSED for code in codes):
            _run_on_exit(limits.on_exit, signals)
            raise StateError("the coordinator refused every worker; the lines above say why")
        statuses = [in_place.status(node.worker_dir(name)) for name in names]
        idle_since = max(each.get("idle_since") or math.inf for each in statuses)
        if why := contact.why_to_give_up(statuses):
            log.warning("%s", why)
            supervision.stop(list(running.values()), CUT_OFF_GRACE_SECONDS)
            break
        if node.dismissal.exists():
            log.info("an admin has removed this node")
            break
        if 0 < limits.idle <= now() - idle_since:
            log.info("every worker has been idle for long enough")
            break
        supervisor.reconcile(workers)
        time.sleep(POLL_SECONDS)
    while supervisor.running():
        supervisor.reconcile([])
        time.sleep(supervision.POLL_SECONDS)
    _run_on_exit(limits.on_exit, signals)


class _Contact:
    """Follows whether any worker is in touch with the coordinator."""

    def __init__(self, limit: float) -> None:
        self._limit, self._heard_at, self._paid_until = limit, now() + START_SECONDS, math.inf

    def why_to_give_up(self, statuses: list[dict[str, Any]]) -> str:
        if connected := [each for each in statuses if each.get("connected")]:
            self._heard_at = now()
            self._paid_until = min(each.get("paid_until") or math.inf for each in connected)
            return ""
        if now() > self._paid_until:
            return "the pool's budget is spent, and the coordinator is out of reach"
        # A job that runs, or has not been stored, may be the only copy of its work.
        holds_jobs = any(each and not each.get("idle_since") for each in statuses)
        if self._limit and not holds_jobs and now() - self._heard_at >= self._limit:
            return "the coordinator has been out of reach for long enough"
        return ""


def _run_on_exit(command: str, signals: list[int]) -> None:
    """Runs the command until it succeeds, since it is what ends the bill. A stop signal ends that."""
    pause = 1
    while command and not signals:
        log.info("running the command of --on-exit")
        try:
            subprocess.run(["sh", "-c", command], check=True, timeout=ON_EXIT_SECONDS)
        except (OSError, subprocess.SubprocessError):
            log.error("the command of --on-exit has failed; trying again in %d s", pause)
        else:
            return
        again_at, pause = now() + pause, min(2 * pause, ON_EXIT_SECONDS)
        while now() < again_at and not signals:
            time.sleep(POLL_SECONDS)
