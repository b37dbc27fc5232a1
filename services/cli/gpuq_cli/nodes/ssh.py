"""Joins machines through the user's own ssh.

Each gets a token of its own. Its join string is kept, so that adding it again changes no setting.
"""

import ipaddress
import shlex
import subprocess
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuq_cli.local import tunnels
from gpuq_cli.local.cluster import LOOPBACK, Cluster
from gpuq_cli.views.output import note
from gpuq_sdk import Client
from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import check_name
from gpuq_sdk.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, StateError
from gpuq_sdk.files import write_private
from gpuq_sdk.models.fleet import Worker, WorkerState

SSH_FAILED = 255


class Login(NamedTuple):
    """How to reach a machine."""

    ssh: list[str]
    host: str


def name_of(host: str, flags: list[str]) -> str:
    """Rented machines often share a host name, so a node is named as the user knows it."""
    words = [part for flag in flags for part in flag.split("=", 1)]
    if given := [value for flag, value in pairwise(words) if flag == "--node"]:
        return check_name("node", given[-1])
    try:
        name = urlsplit(f"//{host.removeprefix('ssh://')}").hostname or ""
    except ValueError:
        raise InvalidArgumentError(f"{host!r} is not a host; write it like me@gpubox") from None
    with suppress(ValueError):
        name = str(ipaddress.ip_address(name)).replace(".", "-")
    return joins.default_node_name(name or "node")


def add(client: Client, name: str, login: Login, flags: list[str], tunnel: bool) -> list[Worker]:
    """If it fails, the node's token and tunnel are left as they were before."""
    with ExitStack() as undo:
        join = _join_string(client, name, undo)
        flags = ["--node", name, *flags]
        through = ""
        if tunnel:
            cluster = Cluster(joins.home() / "cluster")
            undo.callback(tunnels.undoer(cluster, name))
            port = tunnels.open_to(cluster, name, login.ssh, login.host)
            flags += tunnels.worker_flags(cluster, port)
            through = f"{LOOPBACK}:{port + 2}"
        _run(login, client.install_line(join, flags, web_address=through), tunnel)
        workers = [
            w for w in client.workers() if w.node == name and w.state is not WorkerState.LOST
        ]
        if not workers:
            raise StateError(
                "its workers have not joined; open the cluster's ports, or add --tunnel"
            )
        undo.pop_all()
    return workers


def is_known(name: str) -> bool:
    return _record(name).exists()


def forget(client: Client, name: str) -> None:
    """Revokes the node's token, and closes its tunnel, if it was added this way."""
    with suppress(NotFoundError):
        client.revoke_token(_token(name))
    tunnels.close(Cluster(joins.home() / "cluster"), name)
    _record(name).unlink(missing_ok=True)


def _token(name: str) -> str:
    return f"ssh.{name}"


def _record(name: str) -> Path:
    return joins.home() / "ssh-nodes" / check_name("node", name)


def _join_string(client: Client, name: str, undo: ExitStack) -> str:
    try:
        join = client.create_token(_token(name), "worker")
    except AlreadyExistsError:
        if is_known(name) and joins.decode(join := _record(name).read_text()).ca == joins.find().ca:
            return join
        raise StateError(
            f"{name} was added from another machine; add it there, or run `gpuqctl node rm {name}`"
        ) from None
    undo.callback(_record(name).unlink, missing_ok=True)
    undo.callback(client.revoke_token, _token(name), force=True)
    write_private(_record(name), join)
    return join


def _run(login: Login, line: str, has_tunnel: bool) -> None:
    """The line goes in on stdin, so that `ps` shows its token on neither machine."""
    command = [*login.ssh, "-T", "-oRemoteCommand=none", "--", login.host, "sh -s"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    said = ""
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as ssh:  # type: ignore[call-overload]
        with suppress(BrokenPipeError), ssh.stdin:
            ssh.stdin.write(f"{line} < /dev/null\n")
        for text in filter(None, map(str.strip, ssh.stdout)):
            said = text.removeprefix("gpuq: ").removeprefix("error: ")
            if not text.startswith("error: "):
                note(f"{login.host}: {said}")
    if ssh.returncode == SSH_FAILED:
        raise StateError(
            f"ssh could not log in; see that `{shlex.join([*login.ssh, login.host])}` works, or give --ssh"
        )
    if ssh.returncode and said.startswith("curl:") and not has_tunnel:
        raise StateError(
            "it cannot reach the cluster; add --tunnel, or use `gpuqctl up --advertise`"
        )
    if ssh.returncode:
        raise StateError(said or f"the install line exited with {ssh.returncode}")
