"""The reverse tunnels that carry nodes' connections to the embedded cluster, one for each node.

`node add` writes a tunnel's settings, and the cluster's supervisor keeps a process running for each.
"""

import json
import os
import random
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuq_cli.local import tunnel
from gpuq_cli.local.cluster import LOOPBACK, Cluster, Config
from gpuq_host import supervision
from gpuq_host.supervision import Part, Process
from gpuq_sdk import join as joins
from gpuq_sdk.errors import StateError
from gpuq_sdk.files import write_private
from gpuq_sdk.models.fleet import Finding

OPEN_SECONDS = 45


def undoer(cluster: Cluster, name: str) -> Callable[[], None]:
    """Returns a function that puts the tunnel back as it is now, or closes it if there is none."""
    if not (file := _settings(cluster, name)).exists():
        return partial(close, cluster, name)
    return partial(write_private, file, file.read_text())


def open_to(cluster: Cluster, name: str, ssh: list[str], host: str) -> int:
    """Returns, once the tunnel stands, the first of its three ports on the node's loopback."""
    if not Process.read(cluster.supervisor_record) or joins.find().ca != joins.read_ca(cluster.ca):
        raise StateError("--tunnel needs the cluster that `gpuqctl up` runs on this machine")
    file = _settings(cluster, name)
    port = random.randrange(20_000, 32_000)
    if file.exists():
        port = json.loads(file.read_text())["port"]
    # The supervisor was started from another shell, and ssh may name its files by relative paths.
    shell = {key: os.environ[key] for key in ("SSH_AUTH_SOCK", "PATH") if key in os.environ}
    settings = {"ssh": ssh, "host": host, "port": port, "env": shell, "folder": os.getcwd()}
    write_private(file, json.dumps(settings))
    config = cluster.load()
    deadline = time.monotonic() + OPEN_SECONDS
    assert config is not None
    wanted = _part(cluster, config, file).fingerprint
    while time.monotonic() < deadline:
        process = supervision.recorded(cluster.tunnel_processes).get(name)
        if process is not None and process.fingerprint == wanted:
            complaint = tunnel.complaint(_status(cluster, name), process.pid)
            if complaint == "":
                return port
            if complaint is not None:
                raise StateError(
                    f"the tunnel does not open: {complaint}; `{shlex.join([*ssh, host])}` must work "
                    "without a prompt, and its server must allow TCP forwarding"
                )
        time.sleep(supervision.POLL_SECONDS)
    raise StateError(f"the tunnel does not open; the log is {cluster.log(f'tunnel-{name}')}")


def close(cluster: Cluster, name: str) -> None:
    _settings(cluster, name).unlink(missing_ok=True)


def findings(cluster: Cluster) -> Iterator[Finding]:
    for name, process in supervision.recorded(cluster.tunnel_processes).items():
        if complaint := tunnel.complaint(_status(cluster, name), process.pid):
            remedy = "it returns once ssh can log in; if your agent has changed, repeat `gpuqctl node add`"
            yield Finding(f"the tunnel to {name}", complaint, remedy)
        else:
            yield Finding(f"the tunnel to {name}", "stands")


def worker_flags(cluster: Cluster, port: int) -> list[str]:
    """A node reaches an external store by itself."""
    config = cluster.load() or Config()
    store = [] if config.store else [f"--store-address={LOOPBACK}:{port + 1}"]
    return [f"--coordinator={LOOPBACK}:{port}", *store]


def parts(cluster: Cluster, config: Config) -> list[Part]:
    found = []
    for file in sorted(cluster.tunnels.glob("*.json")):
        with suppress(FileNotFoundError):
            found.append(_part(cluster, config, file))
    return found


def _part(cluster: Cluster, config: Config, file: Path) -> Part:
    name = file.stem
    settings = json.loads(file.read_text())
    ends = (config.port, None if config.store else config.store_port, config.web_port)
    forwards = [
        f"-R{LOOPBACK}:{settings['port'] + index}:{LOOPBACK}:{end}"
        for index, end in enumerate(ends)
        if end
    ]
    own = [sys.executable, "-P", "-m", tunnel.__name__, str(_status(cluster, name))]
    command = [*own, settings["folder"], settings["host"], *settings["ssh"], *forwards]
    return Part(name, command, settings["env"], cluster.log(f"tunnel-{name}"))


def _settings(cluster: Cluster, name: str) -> Path:
    return cluster.tunnels / f"{name}.json"


def _status(cluster: Cluster, name: str) -> Path:
    return cluster.tunnel_processes / f"{name}.status"
