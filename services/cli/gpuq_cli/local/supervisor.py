"""The process that `up` leaves behind. It keeps running whatever the settings call for."""

import json
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpuq_cli.local import certificates, parts, tunnels
from gpuq_cli.local.cluster import Cluster, Config
from gpuq_host import supervision
from gpuq_host.logs import start_logging
from gpuq_host.supervision import Part, Supervisor
from gpuq_sdk.files import write_private

log = logging.getLogger(__name__)

RENEWAL_CHECK_SECONDS = 3600
WORKERS_PATIENCE = 900
SERVER_PATIENCE = 10


def supervise(cluster: Cluster) -> None:
    supervisor, leaving = Supervisor(cluster.processes), []
    signal.signal(signal.SIGTERM, lambda number, frame: leaving.append(number))
    applied, checked_at, published = 0, 0.0, None
    tunnel_supervisor = Supervisor(cluster.tunnel_processes)
    while not leaving:
        changed_at = cluster.config_file.stat().st_mtime_ns
        if changed_at != applied or time.time() - checked_at > RENEWAL_CHECK_SECONDS:
            loaded = cluster.load()
            assert loaded is not None
            config = loaded
            certificates.ensure(cluster, config.host)
            wanted = parts.servers(cluster, config) + parts.workers(cluster, config)
            applied, checked_at = changed_at, time.time()
            supervisor.forgive()
        supervisor.reconcile(_ready_to_run(wanted, supervisor))
        tunnel_supervisor.reconcile(tunnels.parts(cluster, config))
        status = {"applied": applied, "failed": supervisor.failed()}
        if status != published:
            with suppress(OSError):  # A full disk must not end the supervision.
                write_private(cluster.status_file, json.dumps(status))
                published = status
        time.sleep(supervision.POLL_SECONDS)
    shut_down(cluster, cluster.load(), supervisor)


def _ready_to_run(wanted: list[Part], supervisor: Supervisor) -> list[Part]:
    """The front waits while an outdated MinIO runs, which may still hold the front's port."""
    running = supervisor.running().get("store")
    if running is None or running.fingerprint in (
        p.fingerprint for p in wanted if p.name == "store"
    ):
        return wanted
    return [part for part in wanted if part.name != "front"]


def shut_down(cluster: Cluster, config: Config | None, supervisor: Supervisor) -> None:
    """Stops the workers first, keeping the servers up for their last checkpoints, then the rest."""
    log.info("stopping the cluster")
    deadline = time.monotonic() + WORKERS_PATIENCE
    while config and supervisor.running().keys() - {*parts.SERVERS} and time.monotonic() < deadline:
        supervisor.reconcile(parts.servers(cluster, config))
        time.sleep(supervision.POLL_SECONDS / 2)
    running = dict(supervisor.running())
    supervision.stop([p for name, p in running.items() if name not in parts.SERVERS], 1)
    for name in parts.SERVERS:
        if name in running:
            supervision.stop([running[name]], SERVER_PATIENCE)
    supervision.stop([*supervision.recorded(cluster.tunnel_processes).values()], SERVER_PATIENCE)
    supervisor.running()


if __name__ == "__main__":
    start_logging(as_json=False)
    os.chdir("/")
    supervise(Cluster(Path(sys.argv[1])))
