"""gpuqctl status."""

import sys
import time
from collections import Counter

import click

from gpuq_cli import job_views
from gpuq_cli.output import Format, formatted, say
from gpuq_cli.session import connect, selects_jobs
from gpuq_sdk.client import Client
from gpuq_sdk.errors import PermissionDeniedError
from gpuq_sdk.models import Job
from gpuq_sdk.selection import Jobs
from gpuq_sdk.units import plural

QUEUED_SHOWN = 200
WATCH_SECONDS = 1


@click.command()
@selects_jobs()
@click.option("--all", "everything", is_flag=True, help="List every job.")
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@formatted
def status(format: Format, jobs: Jobs, everything: bool, watch: bool) -> None:
    """Shows running, queued and recently finished jobs; or the whole story of one."""
    with connect() as client:
        while True:
            if watch and sys.stdout.isatty():
                click.echo("\033[H\033[J", nl=False)
            _show(client, format, jobs, everything)
            if not watch:
                return
            time.sleep(WATCH_SECONDS)


def _show(client: Client, format: Format, jobs: Jobs, everything: bool) -> None:
    ids = list(jobs.ids) if isinstance(jobs.ids, tuple) else []
    if len(ids) == 1 and str(ids[0]).isdigit() and jobs == Jobs(jobs.ids):
        _show_one(client, format, int(ids[0]))
    elif everything or jobs != Jobs():
        found = client.jobs(jobs)
        format.jobs(found, lambda: job_views.job_table(found) if found else say("No job matches."))
    else:
        for_people = not (format.json or format.quiet)
        queued = client.jobs(Jobs(states=["QUEUED"]), limit=QUEUED_SHOWN if for_people else None)
        running = client.jobs(Jobs(states=["RUNNING", "PENDING_REVIEW"]))
        # Later reads win, so a job that moved on between them is shown once.
        latest = {job.id: job for job in (*queued, *running, *client.recently_finished())}
        found = [latest[job_id] for job_id in sorted(latest)]
        format.jobs(found, lambda: _overview(client, found, len(queued)))


def _show_one(client: Client, format: Format, job_id: int) -> None:
    try:
        job = client.get(job_id)
    except PermissionDeniedError:
        # A node's owner may read just the jobs that await their review.
        in_review = [job for job in client.reviews() if job.id == job_id]
        if not in_review:
            raise
        (job,) = in_review

    def tell() -> None:
        job_views.story(job)
        if job.state == "PENDING_REVIEW" and job.spec is not None:
            job_views.show_code(job.spec)

    format.jobs([job], tell)


def _overview(client: Client, jobs: list[Job], queued_shown: int) -> None:
    cluster, workers = client.cluster(), client.workers()
    if jobs:
        job_views.job_table(jobs)
    else:
        say("No jobs yet. Submit one with `gpuqctl submit train.sh`.")
    if queued_shown == QUEUED_SHOWN < cluster.queued_jobs:
        say(f"... and {cluster.queued_jobs - queued_shown:,} more queued; --all lists every job")
    states = Counter(worker.state.lower() for worker in workers)
    tally = ", ".join(f"{count} {state}" for state, count in states.most_common())
    nodes = plural(len({worker.node for worker in workers}), "node")
    fleet = f"{plural(len(workers), 'worker')} on {nodes}: {tally}" if workers else "no workers"
    click.echo()
    say(f"{cluster.running_jobs:,} running, {cluster.queued_jobs:,} queued; {fleet}")
