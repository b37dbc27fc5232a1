"""gpuq-worker: its flags, and which of its three forms they ask for."""

import asyncio
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

import click

from gpuq_host import program
from gpuq_host.logs import add_fields, start_logging
from gpuq_host.program import DURATION, SIZE, setting
from gpuq_host.supervision import Part, Process
from gpuq_sdk import join as joins
from gpuq_sdk.contract import DEFAULT_PORT, DISTRIBUTION, check_name
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.files import try_lock
from gpuq_sdk.v1.fleet_pb2 import Gpu, Join
from gpuq_worker import supervisor
from gpuq_worker.node import gpu as gpus
from gpuq_worker.node.python.interpreter import find_python
from gpuq_worker.node.state_folder import Node

SELF = [sys.executable, "-P", "-m", "gpuq_worker"]
_M_ARENA_MAX = -8
# These flags are left out of a worker's variables while they are off. Otherwise a running worker of
# a release without them would seem to have other settings.
_LATER_FLAGS = ("log_debug", "ignore_occupied")


@click.command(context_settings={"show_default": True})
@click.version_option(package_name=DISTRIBUTION)
@setting("--join", default="", help="The join string. Prefer the variable: flags show in `ps`.")
@setting("--gpu", type=click.IntRange(0), help="Be one worker, for the GPU with this index.")
@setting("--cpu", is_flag=True, help="Be one worker, without a GPU.")
@setting("--node", default="", help="This machine's name. Default: its host name.")
@setting("--name", default="", help="With --gpu or --cpu, the worker's name. Default: NODE-gpuI.")
@setting("--class", "classes", multiple=True, help="A class to be in; may be repeated.")
@setting("--state-dir", type=Path, help="For jobs' folders and the cache; one for each node.")
@setting("--python", default="", help="What `python` means to jobs.")
@setting("--coordinator", default="", help="Dial HOST:PORT instead, as through a tunnel.")
@setting("--store-address", default="", help="Reach the store at HOST:PORT, as through a tunnel.")
@setting("--ignore-occupied", is_flag=True, help="Take jobs although something else uses the GPU.")
@setting("--require-approval", is_flag=True, help="Run a job only after `gpuqctl approve`.")
@setting("--approval-timeout", type=DURATION, default="60s", help="Then it counts as rejected.")
@setting("--allow-user", multiple=True, help="Run only this user's jobs; may be repeated.")
@setting(
    "--cache-size",
    type=SIZE,
    default="0",
    help="For inputs, saves, environments; 0: half the disk.",
)
@setting(
    "--exit-when-idle", type=DURATION, default="0", help="Exit after this long idle; 0: never."
)
@setting(
    "--detach", is_flag=True, help="Run in the background. Safe to repeat with the same flags."
)
@setting("--log-json", is_flag=True, help="Log as JSON lines.")
@setting("--log-debug", is_flag=True, help="Log each retry and wait too.")
@click.option("--list-gpus", is_flag=True, hidden=True)
def command(**flags: Any) -> None:
    """Runs gpuq jobs on this machine: one worker for each GPU, unless given --gpu or --cpu.

    SIGTERM checkpoints the running jobs, hands them back and exits.
    """
    if flags.pop("list_gpus"):
        click.echo(" ".join(str(gpu.index) for gpu in gpus.visible(gpus.discover())))
        return
    start_logging(flags["log_json"], flags["log_debug"])
    join = _check(flags)
    node, workers = Node(flags["state_dir"]), _workers(flags)
    single = flags["cpu"] or flags["gpu"] is not None
    folder = node.worker_dir(next(iter(workers))) if single else node.root
    folder.mkdir(exist_ok=True)

    part = Part("worker", SELF, _variables(flags, detach=False), folder / "worker.log")
    if (lock := try_lock(folder / "lock")) is None:
        message = f"gpuq-worker already runs here for {', '.join(workers)}"
        running = Process.read(folder / "process")
        if not flags["detach"]:
            raise StateError(f"{message}; stop that one first, or give another --name")
        if running is not None and running.fingerprint != part.fingerprint:
            raise StateError(
                f"{message}, with other settings; to change them, run `kill {running.pid}` first"
            )
        click.echo(message)
    elif flags["detach"]:
        os.close(lock)
        click.echo(supervisor.detach(node, part, list(workers), folder / "worker.log"))
    elif single:
        Process.record(folder / "process", os.getpid(), part.fingerprint)
        _work(flags, join, node, *workers.popitem())
    else:
        Process.record(folder / "process", os.getpid(), part.fingerprint)
        parts = [
            Part(name, SELF, _variables(flags, gpu=gpu.index if gpu else None, exit_when_idle=0))
            for name, gpu in workers.items()
        ]
        supervisor.supervise(node, parts, flags["exit_when_idle"])


def main() -> None:
    program.run(command)


def _check(flags: dict[str, Any]) -> Join:
    """Checks the flags, and fills in their defaults."""
    if not flags["join"]:
        raise InvalidArgumentError(
            "no join string; set GPUQ_JOIN to one from `gpuqctl token create --role worker --name N`"
        )
    join = joins.decode(flags["join"])
    if flags["cpu"] and flags["gpu"] is not None:
        raise InvalidArgumentError("give --gpu or --cpu, not both")
    if flags["name"] and not flags["cpu"] and flags["gpu"] is None:
        raise InvalidArgumentError("--name needs --gpu or --cpu; --node names the whole machine")
    if flags["require_approval"] and not flags["approval_timeout"]:
        raise InvalidArgumentError("--approval-timeout must be more than 0")
    flags["node"] = check_name("node", flags["node"] or joins.default_node_name())
    classes = (name for each in flags["classes"] for name in each.lower().split(","))
    flags["classes"] = [check_name("class", name) for name in classes]
    flags["allow_user"] = [check_name("user", n) for e in flags["allow_user"] for n in e.split(",")]
    flags["python"] = find_python(flags["python"])
    default_dir = joins.home() / "nodes" / flags["node"]
    flags["state_dir"] = (flags["state_dir"] or default_dir).expanduser().resolve()
    if flags["coordinator"]:
        join.addresses[:] = [
            joins.with_port(a, DEFAULT_PORT) for a in flags["coordinator"].split(",")
        ]
    if flags["store_address"]:
        join.store_address = joins.with_port(flags["store_address"], DEFAULT_PORT + 1)
    return join


def _workers(flags: dict[str, Any]) -> dict[str, Gpu | None]:
    """The workers that the flags ask for, by name."""
    node, name, index = flags["node"], flags["name"], flags["gpu"]
    if flags["cpu"]:
        return {check_name("worker", name or f"{node}-cpu"): None}
    present = gpus.discover()
    found = gpus.visible(present) if index is None else [g for g in present if g.index == index]
    if not found:
        indexes = ", ".join(str(gpu.index) for gpu in present)
        raise StateError(
            f"that leaves no GPU; this machine's are {indexes}, by their indexes in nvidia-smi"
            if present
            else "found no NVIDIA GPU; check the driver with nvidia-smi, or give --cpu"
        )
    return {check_name("worker", name or f"{node}-gpu{gpu.index}"): gpu for gpu in found}


def _variables(flags: dict[str, Any], **changes: Any) -> dict[str, str]:
    """The flags as the environment of another gpuq-worker, where `ps` does not show the token."""
    variables = {}
    for name, value in sorted((flags | changes).items()):
        if name in _LATER_FLAGS and not value:
            continue
        if isinstance(value, list):
            value = " ".join(value)
        text = "" if value is None else str(value)
        variables["GPUQ_CLASS" if name == "classes" else f"GPUQ_{name.upper()}"] = text
    return variables


def _work(flags: dict[str, Any], join: Join, node: Node, name: str, gpu: Gpu | None) -> None:
    # glibc would give each thread a memory arena, and keep a transfer's buffers in every one.
    getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_ARENA_MAX, 1)
    from gpuq_worker.agent.agent import Agent, Settings

    add_fields(worker=name)
    node.run_jobs_in(joins.home().resolve(), join.ca)
    settings = Settings(
        name=name,
        node_name=flags["node"],
        gpu=gpu,
        join=join,
        through_tunnel=bool(flags["coordinator"]),
        classes=flags["classes"],
        allowed_users=flags["allow_user"],
        approval_timeout=flags["approval_timeout"] if flags["require_approval"] else 0,
        python=flags["python"],
        cache_size=flags["cache_size"],
        exit_when_idle=flags["exit_when_idle"],
        ignore_occupied=flags["ignore_occupied"],
    )

    async def work() -> None:
        await Agent(settings, node).run()

    asyncio.run(work())
