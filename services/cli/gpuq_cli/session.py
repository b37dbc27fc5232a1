"""A command's client, with progress bars, and the options that name jobs."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import click

from gpuq_cli import completion
from gpuq_cli.views import output
from gpuq_host.program import printable
from gpuq_sdk import Client
from gpuq_sdk import join as joins
from gpuq_sdk.client.client import Progress
from gpuq_sdk.contract.selection import Jobs, id_ranges
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import UnavailableError


@contextmanager
def connect() -> Iterator[Client]:
    # The embedded cluster leaves this file while it is down, which saves waiting for an answer.
    stopped = joins.home() / "cluster" / "stopped"
    if (
        not os.environ.get("GPUQ_JOIN")
        and stopped.exists()
        and joins.find().ca == stopped.read_bytes()
    ):
        raise UnavailableError("the cluster is not running; start it with `gpuqctl up`")
    with ExitStack() as stack:
        progress = _bars(stack) if sys.stderr.isatty() else None
        yield stack.enter_context(Client(on_note=output.note, on_progress=progress))


def _bars(stack: ExitStack) -> Progress:
    shown: dict[str, Any] = {}

    def update(what: str, done: int, total: int) -> None:
        if what not in shown and done < total > 4 * MIB:
            from rich import console, progress

            columns = (progress.BarColumn(), progress.DownloadColumn(binary_units=True))
            pace = (progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
            label = progress.TextColumn("{task.description}", markup=False)
            bar = progress.Progress(label, *columns, *pace, console=console.Console(stderr=True))
            shown[what] = stack.enter_context(bar), bar.add_task(printable(what), total=total)
        if what in shown:
            bar, task = shown[what]
            bar.update(task, completed=done)
            if done >= total:
                shown.pop(what)[0].stop()

    return update


def selects_jobs(changes: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds JOBS and the filters, and passes them to the command as `jobs`.

    With `changes`, it also adds --all-users and --dry-run.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def wrapper(*first: Any, ids: tuple[str, ...], **arguments: Any) -> Any:
            id_ranges(ids)
            filters = {name: arguments.pop(name) for name in ("name", "states", "user", "on")}
            jobs = Jobs(ids, **filters, all_users=arguments.pop("all_users", False))
            return command(*first, jobs=jobs, **arguments)

        options = [
            click.argument("ids", nargs=-1, metavar="[JOBS]...", shell_complete=completion.job_ids),
            click.option("--name", default="", metavar="GLOB", help="Jobs with such a name."),
            click.option(
                "--state",
                "states",
                multiple=True,
                metavar="S",
                shell_complete=completion.states,
                help="Jobs in this state.",
            ),
            click.option("--user", default="", metavar="U", help="This user's jobs."),
            click.option(
                "--on",
                default="",
                metavar="TARGET",
                shell_complete=completion.targets,
                help="Jobs on, or pinned to, this worker or node.",
            ),
        ]
        if changes:
            options += [
                click.option("--all-users", is_flag=True, help="Let filters match others' jobs."),
                click.option("--dry-run", is_flag=True, help="Only list the jobs."),
            ]
        decorated: Callable[..., Any] = wrapper
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def require_some(jobs: Jobs) -> Jobs:
    if jobs == Jobs():
        raise click.UsageError(
            "say which jobs: ids such as 7 12-19, or --name, --state, --user or --on"
        )
    return jobs


def only_id(jobs: Jobs) -> int | None:
    """The id, if nothing but one id was given."""
    ids = list(jobs.ids) if isinstance(jobs.ids, tuple) else []
    alone = len(ids) == 1 and str(ids[0]).isdigit() and jobs == Jobs(jobs.ids)
    return int(ids[0]) if alone else None


class _JobId(click.IntRange):
    """Its name appears in click's message about a word that is no number."""

    name = "job id"


JOB = click.argument(
    "job", type=_JobId(0, 10**12 - 1), metavar="JOB", shell_complete=completion.job_ids
)
RANK = click.option(
    "--rank",
    type=click.IntRange(0, 10**6),
    metavar="R",
    help="Of a job on several nodes, this one (0).",
)
CHECKPOINT = click.option(
    "--checkpoint",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="The checkpoint of this number, as `gpuqctl status JOB` shows it.",
)
