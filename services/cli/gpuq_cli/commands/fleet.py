"""gpuqctl workers, drain, undrain and class."""

import time
from itertools import groupby

import click

from gpuq_cli import completion
from gpuq_cli.session import connect
from gpuq_cli.views import jobs as job_views
from gpuq_cli.views import output
from gpuq_cli.views.output import Format, age, formatted, note, say
from gpuq_sdk import Client
from gpuq_sdk.contract.selection import Jobs
from gpuq_sdk.contract.units import format_duration, format_ids, format_size, plural
from gpuq_sdk.errors import StateError
from gpuq_sdk.models.fleet import Worker, WorkerState

POLL_SECONDS = 0.25


@click.command()
@click.argument(
    "words", nargs=-1, metavar="[TARGET] | forget TARGET", shell_complete=completion.targets
)
@formatted
def workers(format: Format, words: tuple[str, ...]) -> None:
    """Shows workers and their nodes. `workers forget TARGET` drops lost ones."""
    is_forget = len(words) == 2 and words[0] == "forget"
    if len(words) > 1 and not is_forget:
        raise click.UsageError(
            "write `gpuqctl workers [TARGET]` or `gpuqctl workers forget TARGET`"
        )
    with connect() as client:
        if is_forget:
            _tell(format, client.forget(words[1]), "Forgot")
        else:
            found = client.workers(*words)
            format.show(found, (worker.name for worker in found), lambda: _tables(found))


@click.command()
@click.argument("target", shell_complete=completion.targets)
@click.option("--now", is_flag=True, help="Checkpoint and move the running jobs.")
@click.option("--wait", is_flag=True, help="Return when the last output and log are stored.")
@formatted
def drain(format: Format, target: str, now: bool, wait: bool) -> None:
    """Gives a worker or node no new jobs.

    With --wait, it exits with 1 if queued jobs are pinned there, since they cannot run anywhere else.
    """
    with connect() as client:
        for job in client.jobs(Jobs(on=target, states=["RUNNING"])):
            if job_views.has_saved_nothing(job) and not job.resumes:
                note(f"job {job.id} has nothing saved so far; if it is moved, it starts over")
        drained = client.drain(target, now=now)
        while wait and _holds_jobs(client, target, drained):
            time.sleep(POLL_SECONDS)
            drained = client.workers(target)
        stranded = [job.id for job in client.jobs(Jobs(on=target, states=["QUEUED"]))]
    _tell(format, drained, "Drained" if wait else "Draining")
    if stranded:
        message = (
            f"{format_ids(stranded)} cannot leave {target}, being pinned there; run "
            f"`gpuqctl update --on {target} --all-users --worker OTHER`"
        )
        if wait:
            raise StateError(message)
        note(message)


@click.command()
@click.argument("target", shell_complete=completion.targets)
@formatted
def undrain(format: Format, target: str) -> None:
    """Lets a drained worker or node take jobs again."""
    with connect() as client:
        _tell(format, client.undrain(target), "Back in service:")


@click.group("class")
def classes() -> None:
    """Shows and edits classes: named sets of workers that a job can ask for."""


@classes.command("list")
@formatted
def list_classes(format: Format) -> None:
    """Lists the classes and their members."""
    members: dict[str, list[str]] = {}
    with connect() as client:
        for worker in client.workers():
            for name in worker.classes:
                members.setdefault(name, []).append(worker.name)
    rows = [(name, len(members[name]), " ".join(members[name])) for name in sorted(members)]
    found = [{"name": name, "workers": members[name]} for name in sorted(members)]
    format.listing(found, ("CLASS", "COUNT", "WORKERS"), rows, "No workers.")


@classes.command()
@click.argument("name", shell_complete=completion.classes)
@click.argument("targets", nargs=-1, required=True, shell_complete=completion.targets)
@formatted
def add(format: Format, name: str, targets: tuple[str, ...]) -> None:
    """Adds workers or nodes to a class."""
    with connect() as client:
        _tell(format, client.edit_class(name, targets), f"In class {name}:")


@classes.command()
@click.argument("name", shell_complete=completion.classes)
@click.argument("targets", nargs=-1, required=True, shell_complete=completion.targets)
@formatted
def remove(format: Format, name: str, targets: tuple[str, ...]) -> None:
    """Takes workers or nodes out of a class, even one that they got from their flags or hardware."""
    with connect() as client:
        _tell(format, client.edit_class(name, targets, remove=True), f"Not in class {name}:")


def _holds_jobs(client: Client, target: str, found: list[Worker]) -> bool:
    draining = any(worker.state is WorkerState.DRAINING for worker in found)
    return draining or bool(client.jobs(Jobs(on=target, states=["RUNNING"]), limit=1))


def _tell(format: Format, found: list[Worker], what: str) -> None:
    names = [worker.name for worker in found]
    format.show(found, names, lambda: say(f"{what} {', '.join(names)}"))


def _tables(found: list[Worker]) -> None:
    if not found:
        say("No workers. `gpuqctl token create --role worker --name N` prints how to add one.")
        return
    header = ("WORKER", "STATE", "JOB", "GPU", "USE", "MEMORY", "TEMP", "BEAT", "CLASSES", "DETAIL")
    output.table(header, map(_worker_row, found))
    click.echo()
    nodes = groupby(sorted(found, key=lambda worker: worker.node), lambda worker: worker.node)
    header_of_nodes = ("NODE", "LIVE", "UPTIME", "DISK FREE", "SHM FREE", "PINNED")
    output.table(header_of_nodes, (_node_row(node, list(members)) for node, members in nodes))


def _worker_row(worker: Worker) -> tuple[object, ...]:
    gpu = worker.gpu
    card = ["none", "", "", ""]
    if gpu is not None:
        used = "" if gpu.memory_used_bytes is None else f"{format_size(gpu.memory_used_bytes)} / "
        card = [
            gpu.model.removeprefix("NVIDIA "),
            "" if gpu.utilization is None else f"{gpu.utilization}%",
            used + format_size(gpu.memory_bytes),
            "" if gpu.temperature is None else f"{gpu.temperature} C",
        ]
    rest = (age(worker.heartbeat_at), ",".join(worker.classes), worker.message)
    return (worker.name, worker.state, worker.job, *card, *rest)


def _node_row(node: str, members: list[Worker]) -> tuple[object, ...]:
    live = [worker for worker in members if worker.state is not WorkerState.LOST]
    # The jobs of a worker that has its node's name are already counted with the node's.
    pinned = members[0].node_pinned_jobs + sum(w.pinned_jobs for w in members if w.name != node)
    measured = ["", "", ""]
    if live and live[0].uptime_seconds:
        free = (live[0].disk_free_bytes, live[0].shm_free_bytes)
        measured = [format_duration(live[0].uptime_seconds), *map(format_size, free)]
    waiting = f"{plural(pinned, 'job')} waiting" if pinned else ""
    return (node, f"{len(live)}/{len(members)}", *measured, waiting)
