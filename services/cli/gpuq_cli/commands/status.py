"""gpuqctl status."""

import shutil
import sys
import time
from collections import Counter

import click

from gpuq_cli.session import connect, only_id, selects_jobs
from gpuq_cli.views import jobs as job_views
from gpuq_cli.views import pools as pool_views
from gpuq_cli.views import results as result_views
from gpuq_cli.views.output import Format, formatted, say
from gpuq_sdk import Client
from gpuq_sdk.contract.selection import Jobs
from gpuq_sdk.contract.units import plural
from gpuq_sdk.errors import PermissionDeniedError
from gpuq_sdk.models.fleet import Cluster, Worker
from gpuq_sdk.models.jobs import Job, JobState

QUEUED_SHOWN = 200
WATCH_SECONDS = 1
CLEAR = "\033[H\033[J"


@click.command()
@selects_jobs()
@click.option("--all", "everything", is_flag=True, help="List every job.")
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@click.option(
    "--sort",
    metavar="[-]NAME",
    help="Show parameters and metrics, sorted by this one. With a dash, the highest comes first.",
)
@formatted
def status(format: Format, jobs: Jobs, everything: bool, watch: bool, sort: str | None) -> None:
    """Shows running, queued and recently finished jobs; or the whole story of one."""
    redraws = watch and sys.stdout.isatty()
    with connect() as client:
        while True:
            if sort is not None:
                _show_sorted(client, format, jobs, sort, watch)
            elif redraws and not (format.json or format.quiet or only_id(jobs)):
                _screenful(client, jobs, everything)
            else:
                if redraws:
                    click.echo(CLEAR, nl=False)
                _show(client, format, jobs, everything)
            if not watch:
                return
            time.sleep(WATCH_SECONDS)


def _screenful(client: Client, jobs: Jobs, everything: bool) -> None:
    """Running jobs first, then the front of the queue, then the jobs that ended last."""
    columns, lines = shutil.get_terminal_size()
    pools = [pool_views.summary(pool) for pool in client.pools()]
    room = max(lines - 6 - len(pools), 1)
    found = client.jobs(jobs) if everything or jobs != Jobs() else _current(client, room + 1)
    order = {JobState.RUNNING: 0, JobState.PENDING_REVIEW: 0, JobState.QUEUED: 1}
    found.sort(key=lambda job: (order.get(job.state, 2), -job.id if job.state.final else 0))
    summary = _summary(client.cluster(), client.workers())
    click.echo(CLEAR, nl=False)
    if found:
        job_views.job_table(found[:room])
    click.echo("... and more\n" if len(found) > room else "")
    for line in (summary, *pools):
        say(line if len(line) <= columns else line[: columns - 1] + "…")


def _current(client: Client, most_queued: int | None, with_specs: bool = False) -> list[Job]:
    queued = client.jobs(Jobs(states=["QUEUED"]), limit=most_queued, with_specs=with_specs)
    running = client.jobs(Jobs(states=["RUNNING", "PENDING_REVIEW"]), with_specs=with_specs)
    finished = client.recently_finished(with_specs=with_specs)
    # Later reads win, so a job that moved on between them is shown once.
    latest = {job.id: job for job in (*queued, *running, *finished)}
    return [latest[job_id] for job_id in sorted(latest)]


def _show(client: Client, format: Format, jobs: Jobs, everything: bool) -> None:
    if (job_id := only_id(jobs)) is not None:
        _show_one(client, format, job_id)
    elif everything or jobs != Jobs():
        found = client.jobs(jobs, with_specs=format.json)
        format.jobs(found, lambda: job_views.job_table(found) if found else say("No job matches."))
    else:
        found = _current(client, None if format.json or format.quiet else QUEUED_SHOWN, format.json)
        format.jobs(found, lambda: _overview(client, found))


def _show_sorted(client: Client, format: Format, jobs: Jobs, sort: str, watch: bool) -> None:
    found = client.jobs(jobs, with_specs=format.json)
    name = sort.removeprefix("-")
    having = [job for job in found if result_views.value_of(job, name) is not None]
    known = {each for job in found for each in job.metrics}
    # A job that has not ended may yet log the metric, unless the name looks like a slip.
    is_awaited = not all(job.state.final for job in found) and (watch or not known)
    if found and not (having or is_awaited):
        raise result_views.no_such_metric(name, known)
    found = result_views.sort_jobs(having if jobs == Jobs() else found, name, sort != name)
    if watch and sys.stdout.isatty():
        click.echo(CLEAR, nl=False)
        found = found[: max(shutil.get_terminal_size().lines - 2, 1)]
    nothing = f"No job has logged {name} yet." if jobs == Jobs() else "No job matches."
    format.jobs(found, lambda: result_views.sweep_table(found, name) if found else say(nothing))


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
        job_views.show_job(job)
        if job.state == "PENDING_REVIEW" and job.spec is not None:
            job_views.show_code(job.spec)

    format.jobs([job], tell)


def _overview(client: Client, jobs: list[Job]) -> None:
    cluster = client.cluster()
    if jobs:
        job_views.job_table(jobs)
    else:
        say("No jobs yet. Submit one with `gpuqctl submit train.sh`.")
    if cluster.queued_jobs > QUEUED_SHOWN:
        say(f"... and {cluster.queued_jobs - QUEUED_SHOWN:,} more queued; --all lists every job")
    click.echo()
    say(_summary(cluster, client.workers()))
    for pool in client.pools():
        say(pool_views.summary(pool))


def _summary(cluster: Cluster, workers: list[Worker]) -> str:
    states = Counter(sorted("left" if w.has_left else w.state.lower() for w in workers))
    tally = ", ".join(f"{count} {state}" for state, count in states.most_common())
    nodes = plural(len({worker.node for worker in workers}), "node")
    fleet = f"{plural(len(workers), 'worker')} on {nodes}: {tally}" if workers else "no workers"
    reviews = f"{cluster.jobs_in_review:,} in review, " if cluster.jobs_in_review else ""
    return f"{cluster.running_jobs:,} running, {reviews}{cluster.queued_jobs:,} queued; {fleet}"
