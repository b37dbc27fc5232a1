"""gpuqctl logs and gpuqctl wait."""

import sys
from collections.abc import Callable, Iterable
from functools import partial

import click

from gpuq_cli.session import RANK, connect, only_id, require_some, selects_jobs
from gpuq_cli.views import jobs as job_views
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host import program
from gpuq_host.program import DURATION
from gpuq_sdk import Client
from gpuq_sdk.contract.selection import Ids, Jobs, id_ranges
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, NotFoundError, WaitTimeoutError
from gpuq_sdk.models.jobs import Job, JobState
from gpuq_sdk.models.logs import LogLines, LogPart

TIMED_OUT = 124
MAX_NAMED = 10


@click.command()
@selects_jobs()
@click.option("-f", "--follow", is_flag=True, help="Go on across requeues until the job ends.")
@click.option("--attempt", type=click.IntRange(1, 10**9), metavar="N", help="Only this attempt.")
@click.option(
    "--tail",
    type=click.IntRange(0, 10**9),
    metavar="N",
    help="Only the last N lines, as a terminal would show them.",
)
@RANK
@formatted
def logs(
    format: Format,
    jobs: Jobs,
    follow: bool,
    attempt: int | None,
    tail: int | None,
    rank: int | None,
) -> None:
    """Prints the log of a job, or of several one after another.

    The jobs' bytes go to stdout, and gpuq's notes to stderr.
    """
    job_id = only_id(require_some(jobs))
    if follow and job_id is None:
        raise click.UsageError("--follow takes one job; for several, use --tail N without it")
    with connect() as client:
        read = partial(client.logs, follow=follow, attempt=attempt, tail=tail, rank=rank or 0)
        if job_id is None:
            _print_several(client.jobs(jobs), read, format, attempt or 1)
            return
        if (found := client.get(job_id)).state is JobState.QUEUED and not format.quiet:
            note(f"job {job_id} is queued: {found.message}")
        elif not (found.attempts or format.quiet):
            note(f"job {job_id} never started: {found.message}")
        if format.json:
            for line in map(LogLines(job_id).encode, read(job_id)):
                click.echo(line, nl=False)
        else:
            _print_log(read(job_id), format.quiet, rank=rank or 0)


def _print_several(
    jobs: list[Job], read: Callable[[int], Iterable[LogPart]], format: Format, attempts: int
) -> None:
    """Jobs that have had fewer than `attempts` attempts get only their heading."""
    if not jobs:
        raise NotFoundError("no job matches; `gpuqctl status --all` lists the jobs")
    for job in jobs:
        parts = read(job.id) if len(job.attempts) >= attempts else ()
        if format.json:
            for line in map(LogLines(job.id).encode, parts):
                click.echo(line, nl=False)
            continue
        if not format.quiet:
            title = " ".join(filter(None, [job.name, job_views.params(job)]))
            say(f"==> job {job.id}: {title} ({job.state}) <==")
        if _print_log(parts, quiet=True):
            click.echo()


@click.command()
@selects_jobs()
@click.option("--timeout", type=DURATION, help="Give up after this long, with exit code 124.")
@formatted
def wait(format: Format, jobs: Jobs, timeout: float | None) -> int:
    """Waits for jobs to end.

    Exits 0 if all completed or were stopped early, else with the first unsuccessful job's exit code
    (1 if it has none, or if an export fails), or 125 if gpuq itself failed.
    """
    require_some(jobs)
    try:
        with connect() as client:
            return wait_for(client, format, jobs, timeout=timeout)
    except GpuqError as error:
        return _failed(error)


def wait_for(
    client: Client,
    format: Format,
    jobs: Jobs | Ids,
    show_logs: bool = False,
    timeout: float | None = None,
) -> int:
    try:
        if show_logs:
            for job in client.jobs(jobs):
                if job.state is JobState.QUEUED:
                    note(f"job {job.id} is queued: {job.message}")
                _print_log(client.logs(job.id, follow=True), format.quiet, to_stderr=format.json)
        ended = client.wait_all(jobs, timeout=timeout)
        if not ended:
            raise NotFoundError("no job matches; `gpuqctl status --all` lists the jobs")
        if format.json:
            ended = _with_specs(client, ended)
    except KeyboardInterrupt:
        ranges = id_ranges(jobs.ids if isinstance(jobs, Jobs) else jobs)
        named = " ".join(str(a) if a == b else f"{a}-{b}" for a, b in ranges) or "JOBS"
        note(f"detached; the work goes on. To stop it, run `gpuqctl cancel {named}`")
        raise
    except GpuqError as error:
        return _failed(error)
    if not (show_logs and format.quiet):
        format.jobs(ended, lambda: _summarise(ended))
    unsuccessful = [job for job in ended if _is_unsuccessful(job)]
    if unsuccessful:
        return unsuccessful[0].exit_code or 1
    return int(any(job.export and job.export.trouble for job in ended))


def _is_unsuccessful(job: Job) -> bool:
    return job.state is not JobState.COMPLETED and not job.was_stopped_early


def _with_specs(client: Client, jobs: list[Job]) -> list[Job]:
    """The same jobs with their commands and options, unless one has been removed meanwhile."""
    listed = client.jobs(f"{jobs[0].id}-{jobs[-1].id}", with_specs=True)
    found = {job.id: job for job in listed if job.state.final}
    return [found.get(job.id, job) for job in jobs]


def _failed(error: GpuqError) -> int:
    program.complain(error)
    if isinstance(error, InvalidArgumentError):
        return program.BAD_USAGE
    return TIMED_OUT if isinstance(error, WaitTimeoutError) else program.GPUQ_FAILED


def _summarise(jobs: list[Job]) -> None:
    if completed := [job.id for job in jobs if job.state is JobState.COMPLETED]:
        note(f"{format_ids(completed)} COMPLETED")
    noted = [(job.id, text) for job in jobs for text in job.notes]
    noted[:0] = [(job.id, job.export.trouble) for job in jobs if job.export and job.export.trouble]
    for job_id, text in noted[:MAX_NAMED]:
        note(f"job {job_id}: {text}")
    if stopped := [job.id for job in jobs if job.was_stopped_early]:
        note(f"{format_ids(stopped)} stopped early")
    others = [job for job in jobs if _is_unsuccessful(job)]
    for job in others[:MAX_NAMED]:
        note(f"job {job.id} {job.state}: {job.message}")
    if others[MAX_NAMED:]:
        note(f"{format_ids([job.id for job in others[MAX_NAMED:]])} did not complete either")


def _print_log(
    parts: Iterable[LogPart], quiet: bool, to_stderr: bool = False, rank: int = 0
) -> bool:
    """Returns whether the output ends in the middle of a line."""
    stream = (sys.stderr if to_stderr else sys.stdout).buffer
    mid_line = False
    for part in parts:
        if part.data:
            stream.write(part.data)
            stream.flush()
            mid_line = not part.data.endswith(b"\n")
        elif not quiet:
            if mid_line and sys.stderr.isatty():
                click.echo(err=True)
            mid_line = False
            if mark := part.mark(rank):
                note(mark)
    return mid_line
