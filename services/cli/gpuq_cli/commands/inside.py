"""gpuqctl exec, forward and ssh-config, and the ssh-proxy that ssh runs."""

import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import click

from gpuq_cli.session import JOB, RANK, connect
from gpuq_cli.views.output import note, say
from gpuq_host import program
from gpuq_sdk import Client
from gpuq_sdk.contract.selection import utf8
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, NotFoundError, StateError
from gpuq_sdk.transport.tunnels import BLOCK, Tunnel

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


class _Exec(click.Command):
    """The command begins after `--`, or else at the first word after JOB that is not an option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" not in args:
            words = [
                i
                for i, word in enumerate(args)
                if word[:1] != "-" and args[i - 1 : i] != ["--rank"]
            ]
            args = [*args[: words[1]], "--", *args[words[1] :]] if words[1:] else args
        return super().parse_args(ctx, args)


@click.command("exec", cls=_Exec)
@JOB
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND]")
@RANK
@click.option("-i", "-t", "_as_in_docker", is_flag=True, hidden=True, expose_value=False)
def exec_(job: int, rank: int | None, command: tuple[str, ...]) -> int:
    """Opens a shell, or runs a command, in a job's folder, environment and container.

    The job must be running, or have failed a short while ago. Exits with the command's code, or with
    125 if gpuq itself failed.
    """
    try:
        with connect() as client, ThreadPoolExecutor(1) as thread:
            # The worker answers while asyncssh is being imported.
            opening = thread.submit(client._open_tunnel, job, rank)
            import asyncio

            from gpuq_cli.inside import shell

            line = utf8(shlex.join(command)) if command else None
            return asyncio.run(shell.run(opening.result(), line))
    except GpuqError as error:
        program.complain(error)
        return program.GPUQ_FAILED


@click.command()
@JOB
@click.argument("ports", nargs=-1, required=True, metavar="[LOCAL:]PORT...")
@RANK
def forward(job: int, rank: int | None, ports: tuple[str, ...]) -> None:
    """Makes a job's ports appear on this machine's loopback, until Ctrl-C or the job's end.

    It follows the job to another node. With 0 as LOCAL, it takes any free port.
    """
    import asyncio

    from gpuq_cli.inside.ports import Forwarder

    pairs = [_port_pair(text) for text in ports]
    with connect() as client, ExitStack() as stack:
        listeners = {stack.enter_context(_listen(local, port)): port for local, port in pairs}
        tunnel = client._open_tunnel(job, rank)
        for listener, port in listeners.items():
            say(f"http://127.0.0.1:{listener.getsockname()[1]} leads to port {port} of job {job}")
        sys.stdout.flush()
        asyncio.run(Forwarder(job, lambda: _unless_ended(client, job, rank)).run(listeners, tunnel))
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
    if (match := re.fullmatch(HOST_PREFIX + r"([0-9]{1,12})(?:-([0-9]{1,4}))?", host)) is None:
        raise InvalidArgumentError(f"{host[:40]!r} names no job; write {HOST_PREFIX}12 for job 12")
    with connect() as client:
        tunnel = client._open_tunnel(int(match[1]), int(match[2]) if match[2] else None)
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


def _unless_ended(client: Client, job_id: int, rank: int | None) -> Tunnel | None:
    try:
        return None if client.get(job_id).state.final else client._open_tunnel(job_id, rank)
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
