"""gpuq-worker: its flags, and which of its three forms they ask for."""

import asyncio
import ctypes
import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from gpuq_host import in_place, program
from gpuq_host.logs import add_fields, start_logging
from gpuq_host.program import DOLLARS, DURATION, SIZE, Parsed, setting
from gpuq_host.supervision import Part, Process
from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import DEFAULT_PORT, DISTRIBUTION, VARIABLE_NAME, check_name, version
from gpuq_sdk.contract.machines.images import parse_image
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.files import try_lock
from gpuq_sdk.v1.fleet_pb2 import Gpu, Join
from gpuq_sdk.v1.handover_pb2 import Handover
from gpuq_worker import background, handover, supervisor
from gpuq_worker.node import gpu as gpus
from gpuq_worker.node.network import own_address
from gpuq_worker.node.python.interpreter import find_python, own_python
from gpuq_worker.node.state_folder import Node

_M_ARENA_MAX = -8
# These flags are left out of a worker's variables while they are off. Otherwise a running worker of
# a release without them would seem to have other settings.
_LATER_FLAGS = (
    "log_debug",
    "ignore_occupied",
    "price",
    "spot_notice",
    "exit_when_unreachable",
    "on_exit",
    "no_exec",
    "containers",
    "image",
    "network",
    "peer_address",
    "trust_users",
    "pass_env",
    "mount",
)
_FOR_THE_SUPERVISOR = {
    "exit_when_idle": 0,
    "exit_when_unreachable": 0,
    "on_exit": "",
    "spot_notice": "",
}


@click.command("gpuq-worker", context_settings={"show_default": True})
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
@setting("--network", default="", help="Nodes with the same name here can run one job together.")
@setting("--peer-address", default="", metavar="HOST", help="Where those nodes reach this one.")
@setting("--ignore-occupied", is_flag=True, help="Take jobs although something else uses the GPU.")
@setting("--require-approval", is_flag=True, help="Run a job only after `gpuqctl approve`.")
@setting("--approval-timeout", type=DURATION, default="60s", help="Then it counts as rejected.")
@setting("--allow-user", multiple=True, help="Run only this user's jobs; may be repeated.")
@setting("--trust-users", is_flag=True, help="Run every user's jobs as an admin's, unconfined.")
@setting("--pass-env", multiple=True, metavar="NAME", help="A variable that every job inherits.")
@setting(
    "--mount",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A folder that every job may read, even a confined one or one in a container.",
)
@setting("--no-exec", is_flag=True, help="Let nobody inside jobs with exec, forward or ssh.")
@setting(
    "--containers",
    type=click.Choice(["podman", "docker", "off"]),
    help="What runs jobs with --image. Default: the first of the two that works.",
)
@setting("--image", type=Parsed("image", parse_image), help="The image that this node runs in.")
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
    "--exit-when-unreachable",
    type=DURATION,
    default="0",
    help="Exit if idle after this long without the coordinator; 0: never.",
)
@setting("--on-exit", default="", help="A line of sh that releases the machine after such an exit.")
@setting("--spot-notice", default="", help="Poll this URL, and take a notice there as SIGTERM.")
@setting("--price", type=DOLLARS, default="0", help="Dollars for each GPU-hour.")
@setting(
    "--detach", is_flag=True, help="Run in the background. Repeat it to upgrade what runs already."
)
@setting("--log-json", is_flag=True, help="Log as JSON lines.")
@setting("--log-debug", is_flag=True, help="Log each retry and wait too.")
@click.option(
    "--check", is_flag=True, help="Only test this machine as a node. It needs no cluster."
)
@click.option("--list-gpus", is_flag=True, hidden=True)
@click.option("--trial", is_flag=True, hidden=True)
def command(check: bool, list_gpus: bool, trial: bool, **flags: Any) -> int:
    """Runs gpuq jobs on this machine: one worker for each GPU, unless given --gpu or --cpu.

    SIGTERM checkpoints the running jobs, hands them back and exits.
    """
    if list_gpus:
        click.echo(" ".join(str(gpu.index) for gpu in gpus.visible(gpus.discover())))
        return 0
    if check:
        return _test_machine(flags)
    start_logging(flags["log_json"], flags["log_debug"])
    earlier, given_python = handover.receive(), flags["python"]
    try:
        join = _check(flags)
        node, workers = Node(flags["state_dir"]), _workers(flags)
    except Exception as error:
        handover.go_back(earlier or Handover(), error)
        raise
    if trial:
        _try(join)
    elif earlier is not None:
        _work(flags, join, node, workers, earlier)
    else:
        _start(flags, join, node, workers, given_python)
    return 0


def main() -> None:
    program.run(command)


def _test_machine(flags: dict[str, Any]) -> int:
    from gpuq_worker.selftest import checks

    state_dir = (flags["state_dir"] or joins.home()).expanduser().resolve()
    python = find_python(flags["python"]) or own_python()
    faults = 0
    for finding in checks.run(state_dir, python, index=flags["gpu"], is_cpu=flags["cpu"]):
        text = "; ".join(filter(None, [finding.detail, finding.remedy]))
        click.echo(f"{finding.grade.value:<8} {finding.subject}: {text}")
        faults += finding.grade is checks.Grade.FAULT
    return program.REFUSED if faults else 0


def _start(
    flags: dict[str, Any], join: Join, node: Node, workers: dict[str, Gpu | None], given_python: str
) -> None:
    needs_supervisor = flags["exit_when_unreachable"] or flags["on_exit"]
    single = (flags["cpu"] or flags["gpu"] is not None) and not needs_supervisor
    folder = node.worker_dir(next(iter(workers))) if single else node.root
    folder.mkdir(exist_ok=True)
    # The Python that was found is no setting, since another shell's PATH would lead to another.
    part = _part(
        "worker", _variables(flags, detach=False, python=given_python), folder / "worker.log"
    )
    if (lock := try_lock(folder / "lock")) is None:
        if not flags["detach"]:
            raise StateError(
                f"gpuq-worker already runs here for {', '.join(workers)}; stop that one first, or "
                "give another --name"
            )
        click.echo(background.revisit(node, part, list(workers), Process.read(folder / "process")))
        return
    if flags["detach"]:
        os.close(lock)
        click.echo(background.start(node, part, list(workers)))
        return
    if not single:
        node.dismissal.unlink(missing_ok=True)
    Process.record(folder / "process", os.getpid(), part.fingerprint)
    if single:
        handover.follow_earlier_upgrade(folder, lock)
        _work(flags, join, node, workers, Handover(locks=[lock]))
        return
    _watch_for_notice(flags)
    parts = [
        _part(name, _variables(flags, gpu=gpu.index if gpu else None, **_FOR_THE_SUPERVISOR))
        for name, gpu in workers.items()
    ]
    limits = (flags["exit_when_idle"], flags["exit_when_unreachable"], flags["on_exit"])
    supervisor.supervise(node, parts, supervisor.Limits(*limits))


def _part(name: str, variables: dict[str, str], log: Path | None = None) -> Part:
    return Part(name, in_place.WORKER, variables, log, upgrades_in_place=True)


def _watch_for_notice(flags: dict[str, Any]) -> None:
    if flags["spot_notice"]:
        from gpuq_worker.node import spot_notice

        spot_notice.watch(flags["spot_notice"])


def _try(join: Join) -> None:
    """Shows a worker that is about to move to this release that the release works on this node."""
    from gpuq_sdk import Client

    import_module("gpuq_worker.agent.agent")
    with Client(joins.encode(join)) as client:
        client.cluster()
    click.echo(handover.describe_release())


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
    if flags["spot_notice"] and not flags["spot_notice"].startswith(("http://", "https://")):
        raise InvalidArgumentError("--spot-notice takes a URL, which starts with http://")
    flags["node"] = check_name("node", flags["node"] or joins.default_node_name())
    classes = (name for each in flags["classes"] for name in each.lower().split(","))
    flags["classes"] = [check_name("class", name) for name in classes]
    flags["allow_user"] = [check_name("user", n) for e in flags["allow_user"] for n in e.split(",")]
    flags["pass_env"] = [name for each in flags["pass_env"] for name in each.split(",")]
    for name in flags["pass_env"]:
        if not VARIABLE_NAME.fullmatch(name) or name.startswith("GPUQ_"):
            raise InvalidArgumentError(
                "--pass-env takes the name of a variable that is set here, and none of gpuq's own"
            )
    flags["mount"] = list(flags["mount"])
    if flags["network"]:
        check_name("network", flags["network"])
    elif flags["peer_address"]:
        raise InvalidArgumentError("--peer-address needs --network, to say whose peer this node is")
    if not re.fullmatch(
        r"[\w.-]{0,253}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", flags["peer_address"]
    ):
        raise InvalidArgumentError("--peer-address takes a host name or an address, without a port")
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
        # An empty variable keeps a supervisor's own setting from reaching its workers.
        if name in _LATER_FLAGS and not (value or flags[name]):
            continue
        if isinstance(value, list):
            value = (os.pathsep if name == "mount" else " ").join(value)
        text = "" if value is None else str(value)
        variables["GPUQ_CLASS" if name == "classes" else f"GPUQ_{name.upper()}"] = text
    return variables


def _work(
    flags: dict[str, Any], join: Join, node: Node, workers: dict[str, Gpu | None], earlier: Handover
) -> None:
    # glibc would give each thread a memory arena, and keep a transfer's buffers in every one.
    getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_ARENA_MAX, 1)
    from gpuq_worker.agent.agent import Agent
    from gpuq_worker.agent.settings import Settings
    from gpuq_worker.node.guests import Guests
    from gpuq_worker.prepare import earlier_paths
    from gpuq_worker.runtime import tools

    ((name, gpu),) = workers.items()
    add_fields(worker=name)
    node.locks += earlier.locks
    if earlier.run_dir:
        node.run_dir = Path(os.fsdecode(earlier.run_dir))
    else:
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
        python=flags["python"] or own_python(),
        cache_size=flags["cache_size"],
        exit_when_idle=flags["exit_when_idle"],
        ignore_occupied=flags["ignore_occupied"],
        price=flags["price"],
        no_exec=flags["no_exec"],
        container_tool=tools.take_over(earlier)
        if earlier.HasField("engine")
        else tools.find(flags["containers"], gpu),
        has_namespaces=earlier_paths.has_namespaces(),
        guests=Guests(
            node,
            trusts_users=flags["trust_users"],
            pass_env=flags["pass_env"],
            mounts=flags["mount"],
        ),
        image=flags["image"] or "",
        network=flags["network"],
        peer_address=flags["peer_address"] or (flags["network"] and own_address(join.addresses[0])),
        version=version(),
        variables=_variables(flags),
    )

    async def work() -> None:
        try:
            agent = Agent(settings, node, earlier)
        except Exception as error:
            handover.go_back(earlier, error)
            raise
        if earlier.fallback:
            handover.remember(node.worker_dir(name), earlier.installed_version, in_place.WORKER)
        _watch_for_notice(flags)
        await agent.run()

    asyncio.run(work())
