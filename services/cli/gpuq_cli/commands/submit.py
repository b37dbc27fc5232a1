"""gpuqctl submit and gpuqctl rerun."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from gpuq_cli.commands import follow
from gpuq_cli.session import JOB, connect
from gpuq_cli.submit_flags import SubmitCommand, given_options, submit_flags
from gpuq_cli.views import jobs as job_views
from gpuq_cli.views import output
from gpuq_cli.views.output import Format, formatted, note
from gpuq_sdk import Client
from gpuq_sdk.contract.units import format_ids, plural
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.project import git
from gpuq_sdk.project.job_file import JobFile
from gpuq_sdk.project.job_file import read as read_job_file

PATH = click.Path(readable=False, path_type=Path)
WAIT = click.option("--wait", is_flag=True, help="Then wait, and exit as `gpuqctl wait` does.")
FOLLOW = click.option("--follow", "follow_log", is_flag=True, help="Then show the log, and wait.")


@click.command(cls=SubmitCommand)
@click.argument("scripts", nargs=-1, metavar="[SCRIPT]... [-- COMMAND_OR_ARGS...]", type=PATH)
@submit_flags
@click.option("--file", type=PATH, metavar="FILE", help="A job file in YAML, which flags override.")
@WAIT
@FOLLOW
@formatted
def submit(
    format: Format,
    scripts: tuple[Path, ...],
    file: Path | None,
    wait: bool,
    follow_log: bool,
    **flags: Any,
) -> int:
    """Queues each SCRIPT as a job, or the COMMAND after --, which runs with no shell.

    All that the job writes in its folder is checkpointed while it runs, restored if it has to move,
    and kept as its result.
    """
    command = click.get_current_context().meta["command"]
    stored = read_job_file(file) if file else JobFile()
    job = stored.overridden(command, scripts, given_options(flags))
    if not (job.scripts or job.command):
        raise click.UsageError("give a script, or a command after --, like `-- python train.py`")
    dry_run = _is_dry_run(job.options, wait or follow_log)
    if "workdir" not in job.options:
        folder = Path(job.scripts[0]).parent if job.scripts else Path()
        job.options["git_commit"] = git.commit_of(folder)
        _warn_of_local_files(job.command)
    with connect() as client:
        jobs = client.submit_many(job.command, scripts=job.scripts, **job.options)
        return _report(client, format, jobs, dry_run, wait or job.wait, follow_log or job.follow)


@click.command(cls=SubmitCommand, options_metavar="[OPTIONS] [-- ARGS...]")
@JOB
@submit_flags
@WAIT
@FOLLOW
@formatted
def rerun(format: Format, job: int, wait: bool, follow_log: bool, **flags: Any) -> int:
    """Queues a new job from that job's stored code, inputs and options, whatever its state.

    Options override the job's own, and the ARGS after -- are added to its command. To go on where
    it stopped, add --resume-from with the same id.
    """
    options = given_options(flags)
    dry_run = _is_dry_run(options, wait or follow_log)
    with connect() as client:
        jobs = client.rerun(job, click.get_current_context().meta["command"], **options)
        return _report(client, format, jobs, dry_run, wait, follow_log)


def _is_dry_run(options: dict[str, Any], waits: bool) -> bool:
    if options.get("dry_run") and waits:
        raise click.UsageError("--dry-run makes no job to wait for; leave out --wait and --follow")
    return bool(options.get("dry_run"))


def _report(
    client: Client, format: Format, jobs: list[Job], dry_run: bool, wait: bool, follow_log: bool
) -> int:
    if dry_run:
        format.show(jobs, (), lambda: _preview(jobs))
        return 0
    if not (wait or follow_log):
        if format.json:
            jobs = client.jobs(f"{jobs[0].id}-{jobs[-1].id}", with_specs=True)
        format.jobs(jobs, lambda: _announce(jobs))
        return 0
    note(f"submitted {format_ids([job.id for job in jobs])}")
    if format.quiet and not (format.json or follow_log):
        format.jobs(jobs, lambda: None)
        format = Format(json=False, quiet=False)
    return follow.wait_for(client, format, f"{jobs[0].id}-{jobs[-1].id}", show_logs=follow_log)


def _warn_of_local_files(command: list[str]) -> None:
    if any(os.path.exists(argument.rpartition("=")[2]) for argument in command):
        from gpuq_sdk.project import hints  # Most submits are spared the time of this import.

        for hint in hints.about_arguments(command, None, None):
            note(hint)


def _announce(jobs: list[Job]) -> None:
    ids = [job.id for job in jobs]
    if sys.stdout.isatty():
        click.echo(f"Submitted {format_ids(ids)}. Follow it with `gpuqctl logs -f {ids[0]}`.")
    else:
        click.echo("\n".join(map(str, ids)))


def _preview(jobs: list[Job]) -> None:
    rows = ((job.name, job_views.params(job), job_views.command_line(job)) for job in jobs)
    output.table(("NAME", "PARAMS", "COMMAND"), rows)
    note(f"this would make {plural(len(jobs), 'job')}")
