"""gpuqctl fetch."""

from pathlib import Path
from typing import Any

import click

from gpuq_cli.session import CHECKPOINT, connect, require_some, selects_jobs
from gpuq_cli.views import output
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host.program import printable
from gpuq_sdk import Client
from gpuq_sdk.contract.selection import Jobs, id_ranges
from gpuq_sdk.contract.units import format_ids, format_size
from gpuq_sdk.errors import NotFoundError


@click.command()
@selects_jobs()
@click.option(
    "-o",
    "--output",
    "destination",
    type=Path,
    metavar="DIR|FILE.tar.gz",
    help="Default: job-ID, or jobs.",
)
@CHECKPOINT
@click.option("--code", is_flag=True, help="The workdir and script as they were submitted.")
@click.option("--include", multiple=True, metavar="GLOB", help="Only these files or folders.")
@click.option("--list", "only_list", is_flag=True, help="Only list the files.")
@click.option("--force", is_flag=True, help="Overwrite local files that differ.")
@formatted
def fetch(
    format: Format,
    jobs: Jobs,
    destination: Path | None,
    only_list: bool,
    force: bool,
    **choice: Any,
) -> None:
    """Brings a job's final output, or its newest checkpoint. Several jobs go to DIR/ID."""
    ranges = id_ranges(require_some(jobs).ids)
    # The layout depends on how the jobs are named, not on how many match, so that a script's paths
    # never change.
    single = len(ranges) == 1 and ranges[0][0] == ranges[0][1] and jobs == Jobs(jobs.ids)
    with connect() as client:
        if only_list:
            _list(client, format, jobs, choice, single)
            return
        if single:
            job = client.get(ranges[0][0])
            destination = destination or Path(f"job-{ranges[0][0]}")
            client.fetch(job.id, destination, force=force, **choice)
            places = {job.id: destination}
        else:
            destination = destination or Path("jobs")
            ids = client.fetch_all(jobs, destination, force=force, **choice)
            places = {i: destination / str(i) if destination.is_dir() else destination for i in ids}
    shown = [{"id": job_id, "path": str(path)} for job_id, path in places.items()]
    format.show(shown, places, lambda: say(f"Fetched {format_ids(list(places))} to {destination}"))


def _list(client: Client, format: Format, jobs: Jobs, choice: dict[str, Any], single: bool) -> None:
    files = []
    for job in client.jobs(jobs):
        try:
            sizes = client.files(job.id, **choice)
        except NotFoundError as nothing:
            if single:
                raise
            note(str(nothing))
            continue
        files += [(job.id, path, size) for path, size in sorted(sizes.items())]
    rows = [(format_size(size), path if single else f"{i}/{path}") for i, path, size in files]
    format.show(
        [{"id": job_id, "path": path, "bytes": size} for job_id, path, size in files],
        (printable(path) for _, path in rows),
        lambda: output.table(("SIZE", "PATH"), rows) if rows else note("no file matches"),
    )
