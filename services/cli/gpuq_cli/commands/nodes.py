"""gpuqctl node and upgrade."""

from itertools import takewhile

import click

from gpuq_cli import completion
from gpuq_cli.nodes import ssh, waiting
from gpuq_cli.session import connect
from gpuq_cli.views.output import Format, age, formatted, note, say
from gpuq_host.program import REFUSED, complain
from gpuq_sdk.contract import limits as contract
from gpuq_sdk.contract.units import format_dollars, plural
from gpuq_sdk.contract.values import split_arguments
from gpuq_sdk.errors import GpuqError, NotFoundError
from gpuq_sdk.models.fleet import Worker, WorkerState


@click.group()
def node() -> None:
    """Adds machines over ssh, lists them, and removes them."""


@node.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True, metavar="[USER@]HOST... [-- WORKER FLAGS]")
@click.option("--tunnel", is_flag=True, help="Carry the node's connections through ssh too.")
@click.option(
    "--ssh",
    "ssh_command",
    default="ssh",
    metavar="COMMAND",
    help="Use this, such as 'ssh -p 2222'.",
)
@formatted
def add(format: Format, words: tuple[str, ...], tunnel: bool, ssh_command: str) -> int:
    """Installs gpuq on machines through your own ssh, and starts their workers.

    Safe to repeat, which also upgrades them. Each node is named after its HOST.
    """
    hosts = list(takewhile(lambda word: not word.startswith("-"), words))
    flags = list(words[len(hosts) :])
    command = split_arguments(ssh_command)
    if not command:
        raise click.UsageError("give --ssh a command, such as 'ssh -p 2222'")
    if not (hosts and all(hosts)):
        raise click.UsageError("name a host, as in `gpuqctl node add me@gpubox -- --class fast`")
    names = [ssh.name_of(host, flags) for host in hosts]
    if len(set(names)) < len(names):
        raise click.UsageError(
            "two hosts would get one name; add each by itself, with `-- --node N`"
        )
    joined: list[Worker] = []
    failures = 0
    with connect() as client:
        for host, name in zip(hosts, names, strict=True):
            try:
                joined += ssh.add(client, name, ssh.Login(command, host), flags, tunnel)
            except GpuqError as error:
                complain(f"{host}: {error}")
                failures += 1
    workers = [worker.name for worker in joined]
    format.show(joined, workers, lambda: say(f"Joined: {', '.join(workers)}") if joined else None)
    return REFUSED if failures else 0


@node.command("list")
@click.option("--departed", is_flag=True, help="List the nodes that have left, in that order.")
@formatted
def list_nodes(format: Format, departed: bool) -> None:
    """Lists the nodes, with the cost of those that a pool has rented."""
    with connect() as client:
        found = client.nodes(departed=departed)
    rows = [
        (
            each.name,
            len(each.workers),
            ", ".join(sorted(set(each.gpu_models))),
            each.pool,
            "" if each.cost is None else format_dollars(each.cost),
            each.departed_at and f"{age(each.departed_at)} ago",
            each.message,
        )
        for each in found
    ]
    header = ("NODE", "WORKERS", "GPU", "POOL", "COST", "LEFT", "DETAIL")
    format.listing(found, header, rows, "No nodes.")
    if any(each.last_lines for each in found) and not (format.json or format.quiet):
        note("--json has the last lines of the machines that did not start")


@node.command()
@click.argument("name", metavar="NODE", shell_complete=completion.targets)
@click.option("--now", is_flag=True, help="Checkpoint and move the running jobs.")
@formatted
def rm(format: Format, name: str, now: bool) -> None:
    """Drains a node, waits for its jobs, and stops its workers. A rented one is destroyed."""
    with connect() as client:
        try:
            waiting.remove(client, name, now)
        except NotFoundError:
            # A node that has been lost for long has left the lists, but its tunnel is still tried.
            if not ssh.is_known(name):
                raise
        ssh.forget(client, name)
    format.show({"name": name}, [name], lambda: say(f"Removed {name}"))


@click.command()
@click.argument("target", default="", shell_complete=completion.targets)
@formatted
def upgrade(format: Format, target: str) -> int:
    """Brings workers to the coordinator's version, while their jobs run on.

    It exits with 1 if any worker keeps its version, and says why.
    """
    with connect() as client:
        version = client.cluster().version
        if version != contract.version():
            note(
                f"the coordinator runs {version}; if it is the older, upgrade it first, with `gpuqctl up`"
            )
        live = [each for each in client.workers(target) if each.state is not WorkerState.LOST]
        outdated = {each.name for each in live if each.version != version}
        failures = waiting.upgrade(client, target, outdated, version)
        found = client.workers(target)
    for name, why in sorted(failures.items()):
        complain(f"{name} was not upgraded: {why}")
    upgraded = sorted(outdated - failures.keys())
    done = f"Upgraded {plural(len(upgraded), 'worker')} to {version}"
    message = done if outdated else f"Every live worker runs {version}"
    format.show(found, upgraded, lambda: say(message))
    return REFUSED if failures else 0
