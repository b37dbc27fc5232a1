"""gpuqctl metrics and gpuqctl usage."""

import sys

import click

from gpuq_cli.session import connect, require_some, selects_jobs
from gpuq_cli.views import results as result_views
from gpuq_cli.views.output import Format, formatted, say
from gpuq_host.program import DURATION
from gpuq_sdk.contract.selection import Jobs
from gpuq_sdk.contract.series import READINGS
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.models.results import GROUPINGS, csv_header, csv_rows


@click.command()
@selects_jobs()
@click.option("--metric", "names", multiple=True, metavar="NAME", help="Only this metric.")
@click.option("--csv", "wants_csv", is_flag=True, help="Print CSV, with a row for each point.")
@formatted
def metrics(format: Format, jobs: Jobs, names: tuple[str, ...], wants_csv: bool) -> None:
    """Plots the series that jobs have logged and what they have used, across their attempts."""
    if wants_csv and format.json:
        raise click.UsageError("give --csv or --json, not both")
    with connect() as client:
        if not (chosen := client.jobs(require_some(jobs))):
            raise NotFoundError("no job matches; `gpuqctl status --all` lists the jobs")
        known = {name for job in chosen for name in (*job.metrics, *job.readings)}
        if known - READINGS.keys() and (unknown := set(names) - known - READINGS.keys()):
            raise result_views.no_such_metric(min(unknown), known)
        found = client.metrics(chosen, names, with_readings=True)
    if wants_csv:
        by_id = {job.id: job for job in chosen}
        params = sorted({name for job in chosen for name in job.params})
        sys.stdout.write(csv_header(params))
        sys.stdout.writelines(csv_rows(by_id[each.job], each, params) for each in found)
        return

    def plot() -> None:
        if found:
            result_views.plots(chosen, found)
        else:
            say(f"Nothing has been logged yet; {result_views.WHERE_FROM}.")

    format.show(found, sorted({each.name for each in found}), plot)


@click.command()
@selects_jobs()
@click.option("--since", type=DURATION, metavar="D", help="Count only this far back, such as 7d.")
@click.option("--by", type=click.Choice([*GROUPINGS]), default="user", help="What a row is (user).")
@formatted
def usage(format: Format, jobs: Jobs, since: float | None, by: str) -> None:
    """Adds up GPU time, cost and lost time. Removed jobs count too."""
    with connect() as client:
        rows = client.usage(jobs, since=since or 0, by=by)
    names = (row.job or row.node or row.user for row in rows if not row.pool)
    format.show(
        rows,
        names,
        lambda: result_views.usage_table(rows, by) if rows else say("No GPU time was used."),
    )
