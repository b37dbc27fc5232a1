"""gpuqctl cancel, retry, update and rm."""

from typing import Any

import click

from gpuq_cli import completion
from gpuq_cli.session import CHECKPOINT, connect, require_some, selects_jobs
from gpuq_cli.views import jobs as job_views
from gpuq_cli.views.output import Format, formatted, say
from gpuq_host.program import DOLLARS, DURATION
from gpuq_sdk.contract.selection import Jobs
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.models.jobs import Job


@click.command()
@selects_jobs(changes=True)
@formatted
def cancel(format: Format, jobs: Jobs, dry_run: bool) -> None:
    """Stops jobs: their stop signal, then SIGKILL after their grace period. Their output is kept."""
    require_some(jobs)
    with connect() as client:
        changed = client.cancel(jobs, dry_run=dry_run)
    stopping = [job.id for job in changed if job.reason in ("STOPPING", "UPLOADING")]
    later = f"; {format_ids(stopping)} will end once the output is stored" if stopping else ""
    _report(format, changed, dry_run, "Cancelled", "unfinished", later)


@click.command()
@selects_jobs(changes=True)
@click.option("--fresh", is_flag=True, help="Start from nothing, not from the checkpoint.")
@CHECKPOINT
@formatted
def retry(format: Format, jobs: Jobs, dry_run: bool, fresh: bool, checkpoint: int | None) -> None:
    """Queues failed or cancelled jobs again, with the jobs that failed by depending on them.

    A job whose result could not be stored does not run again, but has that stored.
    """
    require_some(jobs)
    with connect() as client:
        changed = client.retry(jobs, fresh=fresh, checkpoint=checkpoint, dry_run=dry_run)
    _report(format, changed, dry_run, "Queued", "failed or cancelled")


@click.command()
@selects_jobs(changes=True)
@click.option(
    "--priority", type=click.IntRange(-(10**9), 10**9), metavar="N", help="Higher runs first."
)
@click.option("--time-limit", type=DURATION, help="Also for a running attempt; 0 lifts it.")
@click.option("--max-cost", type=DOLLARS, help="For all jobs of their submits; 0 lifts it.")
@click.option(
    "--class",
    "classes",
    multiple=True,
    metavar="C",
    shell_complete=completion.classes,
    help="Move them to this class.",
)
@click.option(
    "--worker",
    metavar="TARGET",
    shell_complete=completion.targets,
    help="Pin them here; '' lets them run anywhere.",
)
@click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Stop storing this, even while they run."
)
@click.option("--export", metavar="URL", help="Copy their results there; '' gives an export up.")
@click.option(
    "--share/--no-share", default=None, help="Let every user read their files and logs, or not."
)
@formatted
def update(format: Format, jobs: Jobs, dry_run: bool, **changes: Any) -> None:
    """Changes unfinished jobs. `update --on node2 --worker node3-gpu0` rescues a dead node's queue.

    --export, --share and --no-share also change finished jobs.
    """
    require_some(jobs)
    with connect() as client:
        changed = client.update(jobs, dry_run=dry_run, **changes)
    _report(format, changed, dry_run, "Updated", "unfinished")


@click.command()
@selects_jobs(changes=True)
@click.option("--older-than", type=DURATION, help="Only those that ended so long ago, such as 30d.")
@click.option(
    "--checkpoints", is_flag=True, help="Only their checkpoints; keep results, logs and metrics."
)
@formatted
def rm(
    format: Format, jobs: Jobs, dry_run: bool, older_than: float | None, checkpoints: bool
) -> None:
    """Deletes finished jobs, with their outputs, logs and inputs."""
    if older_than is None:
        require_some(jobs)
    with connect() as client:
        changed = client.remove(
            jobs, older_than=older_than, checkpoints=checkpoints, dry_run=dry_run
        )
    done = "Dropped the checkpoints of" if checkpoints else "Removed"
    _report(format, changed, dry_run, done, "finished" if older_than is None else "so old")


def _report(
    format: Format, jobs: list[Job], dry_run: bool, done: str, kind: str, more: str = ""
) -> None:
    def tell() -> None:
        if not jobs:
            say(f"Nothing changed: no job that matches is {kind}.")
        elif dry_run:
            job_views.job_table(jobs)
        else:
            say(f"{done} {format_ids([job.id for job in jobs])}{more}")

    format.jobs(jobs, tell)
