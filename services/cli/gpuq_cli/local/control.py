"""Brings the embedded cluster up and down."""

import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from gpuq_cli.local import certificates, parts, rented, supervisor
from gpuq_cli.local.cluster import LOOPBACK, Cluster, Config
from gpuq_cli.local.configure import configure
from gpuq_host import in_place, supervision
from gpuq_host.supervision import Part, Process, Supervisor
from gpuq_sdk import Client
from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import (
    CLUSTER_HOME_FILE,
    PROVIDER_PATH,
    SECRET_KEY_FINDING,
    is_provider_variable,
    version,
)
from gpuq_sdk.errors import GpuqError, StateError, UnavailableError
from gpuq_sdk.files import write_private
from gpuq_sdk.v1.fleet_pb2 import Join

Note = Callable[[str], None]
READY_SECONDS = 120
EXTERNAL_STORE_SECONDS = 10
UPGRADE_SECONDS = 30


def up(cluster: Cluster, flags: dict[str, Any], note: Note, from_variables: Set[str]) -> Config:
    if sys.platform != "linux":
        raise StateError("a cluster runs on Linux only; join one with `gpuqctl login JOIN`")
    with _alone(cluster):
        old = cluster.load()
        was_running = bool(supervision.recorded(cluster.processes))
        config = configure(cluster, flags, note, from_variables)
        certificates.ensure(cluster, config.host)
        _remember_provider_variables(cluster, note)
        write_private(cluster.node / CLUSTER_HOME_FILE, os.fsencode(cluster.root.parent))
        cluster.remember_passed_variables(config.pass_env, os.environ)
        if not (key := cluster.root / "secrets" / "key").exists():
            note(f"secrets are encrypted under a new key; keep a copy of {key} apart from backups")
        wanted = parts.servers(cluster, config) + parts.workers(cluster, config)
        _tell_of_restarts(cluster, wanted, note)
        _end_outdated_supervisor(cluster)
        cluster.save(config)
        try:
            _start_supervisor(cluster, config)
            _await_ready(cluster, config, wanted)
        except (GpuqError, KeyboardInterrupt):
            # Flags that do not work are not remembered.
            if not was_running:
                _stop(cluster)
            if old is None:
                cluster.config_file.unlink()
            elif not was_running:
                cluster.save(old)
            else:
                # Settings of a release without the front lack these, and cannot run without them.
                cluster.save(
                    replace(old, minio_port=config.minio_port, nginx_program=config.nginx_program)
                )
            raise
        cluster.stopped.unlink(missing_ok=True)
        save_login(parts.local_join(cluster, config, "admin"), note)
        _upgrade_workers(cluster, config, note)
        _tell_of_missing_key(cluster, config, note)
    if os.environ.get("GPUQ_JOIN"):
        note("GPUQ_JOIN is set, and overrides this cluster's login; unset it to use this cluster")
    return config


def down(cluster: Cluster, note: Note, keep_rented: bool = False) -> bool:
    if not cluster.root.exists():
        return False
    with _alone(cluster), ExitStack() as stack:
        running = supervision.recorded(cluster.processes)
        config = cluster.load()
        if running and config is not None:
            stack.enter_context(rented.released(cluster, config, keep_rented, note))
        if any((cluster.node / "jobs").glob("*")):
            note("checkpointing the running jobs")
        _stop(cluster)
    if cluster.rented.exists():
        note("machines are still rented, and cost money; `gpuqctl up` takes them back")
    return bool(running)


def attend(cluster: Cluster, note: Note) -> None:
    """Stays until Ctrl-C or SIGTERM, which stop the cluster, or until something else stops it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        while Process.read(cluster.supervisor_record):
            time.sleep(0.5)
    except KeyboardInterrupt:
        down(cluster, note)


def summary(cluster: Cluster, config: Config) -> dict[str, Any]:
    pids = {name: process.pid for name, process in supervision.recorded(cluster.processes).items()}
    return {
        "coordinator": f"{LOOPBACK}:{config.port}",
        "store": config.store.partition("://")[2].rstrip("/") or f"{LOOPBACK}:{config.store_port}",
        "etcd": f"{LOOPBACK}:{config.etcd_port}",
        "web": f"{'http' if config.listen_host == LOOPBACK else 'https'}://{LOOPBACK}:{config.web_port}",
        "pids": {name: pids.get(name) for name in parts.SERVERS},
    }


def save_login(join: Join, note: Note) -> None:
    """Saves the login. The old one goes to login.previous, since it cannot be retrieved again."""
    file = joins.home() / "login"
    with suppress(FileNotFoundError, GpuqError):
        if joins.decode(text := file.read_text()).token != join.token:
            write_private(file.with_name("login.previous"), text)
            note(f"to go back to the earlier login, run `gpuqctl login < {file}.previous`")
    joins.save(join)


@contextmanager
def _alone(cluster: Cluster) -> Iterator[None]:
    cluster.root.mkdir(parents=True, exist_ok=True, mode=0o700)
    with (cluster.root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _remember_provider_variables(cluster: Cluster, note: Note) -> None:
    before = cluster.provider_variables()
    before.pop(PROVIDER_PATH, None)
    cluster.remember_provider_variables(os.environ)
    changed = sorted(name for name, _ in before.items() - cluster.provider_variables().items())
    if changed and cluster.rented.exists():
        note(
            f"{', '.join(changed)} changed while machines are rented; if the new keys are another "
            "account's, the pool refuses them until those machines have gone"
        )


def _tell_of_restarts(cluster: Cluster, wanted: list[Part], note: Note) -> None:
    running = supervision.recorded(cluster.processes)
    for part in wanted:
        is_outdated = part.name in running and running[part.name].fingerprint != part.fingerprint
        status = in_place.status(cluster.node / "workers" / part.name)
        if is_outdated and status and not status.get("idle_since"):
            note(
                f"{part.name} restarts with its new settings; its job is checkpointed, and resumes"
            )


def _tell_of_missing_key(cluster: Cluster, config: Config, note: Note) -> None:
    with Client(joins.encode(parts.local_join(cluster, config, "admin"))) as client:
        for finding in client.diagnose():
            if finding.subject == SECRET_KEY_FINDING:
                note(f"{finding.detail}; {finding.remedy}")


def _release() -> str:
    return f"{version()} {sys.executable}"


def _end_outdated_supervisor(cluster: Cluster) -> None:
    """SIGTERM would make it stop the cluster. Its processes run on, and the next one adopts them."""
    process = Process.read(cluster.supervisor_record)
    if process is not None and process.fingerprint != _release():
        process.signal(signal.SIGKILL)
        while process.alive:
            time.sleep(0.01)


def _upgrade_workers(cluster: Cluster, config: Config, note: Note) -> None:
    folders = [cluster.node / "workers" / part.name for part in parts.workers(cluster, config)]
    if outdated := [each for each in folders if in_place.is_outdated(in_place.status(each))]:
        note(f"moving this machine's workers to {version()}, while their jobs run on")
        if waiting := in_place.upgrade(outdated, UPGRADE_SECONDS):
            note(f"{waiting}, and will then move by itself")


def _start_supervisor(cluster: Cluster, config: Config) -> None:
    if Process.read(cluster.supervisor_record):
        return
    # gpuq's settings and its keys are removed, since admins' jobs inherit this environment. So are the
    # variables that etcd and MinIO would read settings from.
    keys = {config.store_access_key, config.store_secret_key} - {""}
    env = {
        name: value
        for name, value in os.environ.items()
        if name == "GPUQ_CONTAINERS"
        or (
            not name.startswith(("GPUQ_", "ETCD_", "MINIO_"))
            and not is_provider_variable(name)
            and not (name.startswith("AWS_") and value in keys)
        )
    }
    command = [sys.executable, "-P", "-m", supervisor.__name__, str(cluster.root)]
    child = supervision.spawn(Part("supervisor", command, log=cluster.log("supervisor")), env)
    Process.record(cluster.supervisor_record, child.pid, _release())
    # This stops Popen's warning about a child that is meant to outlive this process.
    child.returncode = 0


def _stop(cluster: Cluster) -> None:
    if process := Process.read(cluster.supervisor_record):
        supervision.stop([process], supervisor.WORKERS_PATIENCE + 60)
    if any(map(supervision.recorded, (cluster.processes, cluster.tunnel_processes))):
        # Its supervisor had died.
        supervisor.shut_down(cluster, cluster.load(), Supervisor(cluster.processes))
    if cluster.ca.exists():
        write_private(cluster.stopped, parts.local_join(cluster, Config(), "admin").ca)


def _await_ready(cluster: Cluster, config: Config, wanted: list[Part]) -> None:
    began = time.monotonic()
    store_deadline = None
    with Client(joins.encode(parts.local_join(cluster, config, "admin")), patience=0) as client:
        while True:
            try:
                running = _check_processes(cluster, wanted)
                client.cluster()
                if config.store:
                    store_deadline = store_deadline or time.monotonic() + EXTERNAL_STORE_SECONDS
                client.check_store()
                store_deadline = None
                _check_workers(client, running)
            except UnavailableError as obstacle:
                if store_deadline and time.monotonic() > store_deadline:
                    raise StateError(
                        f"{obstacle}. The log is {cluster.log('coordinator')}"
                    ) from None
                if time.monotonic() > began + READY_SECONDS:
                    raise StateError(
                        f"not ready: {obstacle}. The logs are in {cluster.logs}"
                    ) from None
                time.sleep(0.05)
            else:
                return


def _check_processes(cluster: Cluster, wanted: list[Part]) -> dict[str, Process]:
    failed = [] if Process.read(cluster.supervisor_record) else ["supervisor"]
    with suppress(FileNotFoundError):
        status = json.loads(cluster.status_file.read_text())
        if status["applied"] == cluster.config_file.stat().st_mtime_ns:
            failed += status["failed"]
    for name in failed:
        why = supervision.last_words(cluster.log(name))[:300]
        raise StateError(f"{name} does not start: {why} (the log is {cluster.log(name)})")
    running = supervision.recorded(cluster.processes)
    if {n: p.fingerprint for n, p in running.items()} != {p.name: p.fingerprint for p in wanted}:
        raise UnavailableError("its processes are still starting or stopping")
    return running


def _check_workers(client: Client, running: dict[str, Process]) -> None:
    joined = {worker.name: worker for worker in client.workers()}
    for name in running.keys() - {*parts.SERVERS}:
        worker = joined.get(name)
        if worker is None or worker.pid != running[name].pid or worker.state == "LOST":
            raise UnavailableError(f"{name} has not joined")
        if "the store" in worker.message or worker.message == "not connected":
            raise UnavailableError(f"{name}: {worker.message}")
