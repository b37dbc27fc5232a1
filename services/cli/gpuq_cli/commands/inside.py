"""gpuqctl exec, forward and ssh-config, and the ssh-proxy that ssh runs."""

import os
import shlex
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import click

from gpuq_cli.output import note, say
from gpuq_cli.session import JOB, connect
from gpuq_host import program
from gpuq_sdk.client import Client
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, NotFoundError, StateError
from gpuq_sdk.selection import utf8
from gpuq_sdk.tunnels import BLOCK, Tunnel

HOST_PREFIX = "gpuq-"
_SSH_CONFIG = """\
# gpuq checks your token and encrypts the connection, so ssh has no key to check.
Host {patterns}
    ProxyCommand {command} ssh-proxy %n
    StrictHostKeyChecking no
    UserKnownHostsFile {nowhere}
    LogLevel ERROR
    ForwardAgent no
"""


@click.command(
    "exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@JOB
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND]")
def exec_(job: int, command: tuple[str, ...]) -> int:
    """Opens a shell, or runs a command, in a job's folder, environment and container.

    The job must be running, or have failed a short while ago. Exits with the command's code, or with
    125 if gpuq itself failed.
    """
    words = command[1:] if command[:1] == ("--",) else command
    try:
        with connect() as client, ThreadPoolExecutor(1) as thread:
            # The worker answers while asyncssh is being imported.
            opening = thread.submit(client._open_tunnel, job)
            import asyncio

            from gpuq_cli.inside import shell

            line = utf8(shlex.join(words)) if words else None
            return asyncio.run(shell.run(opening.result(), line))
    except GpuqError as error:
        program.complain(error)
        return program.GPUQ_FAILED


@click.command()
@JOB
@click.argument("ports", nargs=-1, required=True, metavar="[LOCAL:]PORT...")
def forward(job: int, ports: tuple[str, ...]) -> None:
    """Makes a job's ports appear on this machine's loopback, until Ctrl-C or the job's end.

    It follows the job to another node. With 0 as LOCAL, it takes any free port.
    """
    import asyncio

    from gpuq_cli.inside.ports import Forwarder

    pairs = [_port_pair(text) for text in ports]
    with connect() as client, ExitStack() as stack:
        listeners = {stack.enter_context(_listen(local, port)): port for local, port in pairs}
        tunnel = client._open_tunnel(job)
        for listener, port in listeners.items():
            say(f"http://127.0.0.1:{listener.getsockname()[1]} leads to port {port} of job {job}")
        sys.stdout.flush()
        asyncio.run(Forwarder(job, lambda: _unless_ended(client, job)).run(listeners, tunnel))
    note(f"job {job} has ended")


@click.command("ssh-config")
def ssh_config() -> None:
    """Prints lines for ~/.ssh/config. Then `ssh gpuq-12`, scp, rsync and editors reach job 12."""
    words = [sys.executable, "-P", "-m", "gpuq_cli"]
    command = shlex.join(words) if os.name == "posix" else subprocess.list2cmdline(words)
    # Only names with a number match, so that a machine named gpuq-server is left alone.
    patterns = " ".join(f"{HOST_PREFIX}{digit}*" for digit in range(1, 10))
    text = _SSH_CONFIG.format(
        patterns=patterns, command=command.replace("%", "%%"), nowhere=os.devnull
    )
    click.echo(text, nl=False)


@click.command("ssh-proxy", hidden=True)
@click.argument("host")
def ssh_proxy(host: str) -> None:
    """Joins stdin and stdout to the SSH server inside a job. ssh runs this."""
    if not (number := host.removeprefix(HOST_PREFIX)).isdecimal() or len(number) > 12:
        raise InvalidArgumentError(f"{host[:40]!r} names no job; write {HOST_PREFIX}12 for job 12")
    with connect() as client:
        tunnel = client._open_tunnel(int(number))
        threading.Thread(target=_send_stdin, args=(tunnel.socket,), daemon=True).start()
        with suppress(ConnectionError), open(1, "wb", closefd=False) as stdout:
            while data := tunnel.socket.recv(BLOCK):
                stdout.write(data)
                stdout.flush()
        if tunnel.error is not None:
            raise tunnel.error


def _send_stdin(tunnel: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, BLOCK):
            tunnel.sendall(data)
        tunnel.shutdown(socket.SHUT_WR)


def _unless_ended(client: Client, job_id: int) -> Tunnel | None:
    try:
        return None if client.get(job_id).state.final else client._open_tunnel(job_id)
    except NotFoundError:
        return None


def _port_pair(text: str) -> tuple[int, int]:
    words = text.split(":")
    numbers = [int(word) for word in words if word.isdecimal() and len(word) <= 5]
    if len(words) > 2 or len(numbers) != len(words) or max(numbers) > 65535 or not numbers[-1]:
        raise InvalidArgumentError(
            f"{text[:40]!r} is not a port; write 6006, or 16006:6006 for another port on this machine"
        )
    return numbers[0], numbers[-1]


def _listen(local: int, port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", local))
    except OSError as error:
        raise StateError(
            f"cannot listen on port {local} here ({os.strerror(error.errno or 0)}); give another as "
            f"LOCAL:{port}, or 0:{port} for any free one"
        ) from None
