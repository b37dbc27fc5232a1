"""gpuqctl submit."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from gpuq_cli import completion, job_views, output
from gpuq_cli.commands import follow
from gpuq_cli.output import Format, formatted, note
from gpuq_cli.session import connect
from gpuq_sdk.models import Job
from gpuq_sdk.program import DURATION, SIZE, Parsed
from gpuq_sdk.submission import parse_interval
from gpuq_sdk.units import format_ids, plural

PATH = click.Path(readable=False, path_type=Path)
COUNT = click.IntRange(0, 1_000_000)
INTERVAL = Parsed("duration", lambda text: parse_interval(text) or "off")
option = click.option


class _SplitAtDashes(click.Command):
    """Before `--` stand options and scripts; after it, the command or the scripts' arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        try:
            return super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            hint = "a script's own arguments go after --"
            raise click.UsageError(
                f"{error.format_message()} If it is the job's: {hint}", ctx
            ) from None


@click.command(cls=_SplitAtDashes)
@click.argument("scripts", nargs=-1, metavar="[SCRIPT]... [-- COMMAND_OR_ARGS...]", type=PATH)
@option("--name", metavar="N", help="Default: the script's or the program's name.")
@option("--env", multiple=True, metavar="K[=V]", help="A variable; without =V, its value here.")
@option(
    "--secret",
    multiple=True,
    metavar="K",
    help="Like --env K, but never shown, and masked in logs.",
)
@option(
    "--workdir",
    type=click.Path(readable=False),
    metavar="DIR",
    help="Upload this folder, less what .gitignore and .gpuqignore name.",
)
@option(
    "--requirements",
    type=click.Path(readable=False),
    metavar="FILE",
    help="Run in a virtual environment built from this file.",
)
@option(
    "--input", "inputs", multiple=True, metavar="NAME=PATH|job:ID", help="Appears at input/NAME."
)
@option(
    "--dataset",
    type=click.Path(readable=False),
    metavar="PATH",
    help="The same as --input dataset=PATH.",
)
@option("--dataset-ref", metavar="TEXT", help="A name that the job loads itself: GPUQ_DATASET_REF.")
@option(
    "--resume-from",
    type=click.IntRange(1),
    metavar="JOB",
    shell_complete=completion.job_ids,
    help="Start from its checkpoint.",
)
@option("--gpus", type=COUNT, metavar="N", help="GPUs, on one node.")
@option("--vram", type=SIZE, help="Least memory of each GPU, such as 80G.")
@option("--ram", type=SIZE, help="Least memory of the node.")
@option("--disk", type=SIZE, help="Least free disk space of the node.")
@option(
    "--class",
    "classes",
    multiple=True,
    metavar="C",
    shell_complete=completion.classes,
    help="Run on the next idle member of C.",
)
@option(
    "--worker",
    metavar="TARGET",
    shell_complete=completion.targets,
    help="Pin to a worker, where jobs run in order, or to a node.",
)
@option(
    "--after",
    multiple=True,
    metavar="JOBS",
    shell_complete=completion.job_ids,
    help="Start once these have completed.",
)
@option(
    "--after-any",
    multiple=True,
    metavar="JOBS",
    shell_complete=completion.job_ids,
    help="Start once these have ended in any way.",
)
@option(
    "--chain",
    is_flag=True,
    help="Each script after the one before, with its output at input/previous.",
)
@option(
    "--each",
    multiple=True,
    metavar="JOBS",
    shell_complete=completion.job_ids,
    help="One job after each, with its parameters and output.",
)
@option(
    "--param", multiple=True, metavar="K=a,b,c|K=0..9", help="Sweep; {K} is replaced in arguments."
)
@option(
    "--max-parallel", type=click.IntRange(1, 1_000_000), metavar="N", help="Run at most N at once."
)
@option("--dry-run", is_flag=True, help="Only list the jobs that this would make.")
@option("--priority", type=click.IntRange(-(10**9), 10**9), metavar="N", help="Higher runs first.")
@option(
    "--preemptible", is_flag=True, help="May be checkpointed and requeued for a higher priority."
)
@option("--retries", type=COUNT, metavar="N", help="Further attempts after a failure (0).")
@option("--time-limit", type=DURATION, help="Run time allowed to each attempt; 0: no limit.")
@option("--grace", type=DURATION, help="Time from SIGTERM to SIGKILL (30s).")
@option("--checkpoint-every", type=INTERVAL, help="Least time between checkpoints (60s), or off.")
@option("--lost-after", type=DURATION, help="How long its worker may be silent.")
@option(
    "--no-requeue", is_flag=True, help="Fail rather than run again after a loss or interruption."
)
@option("--no-overlap", is_flag=True, help="A cut-off worker kills it before it starts elsewhere.")
@option("--request-id", metavar="ID", help="The same id never makes a second job.")
@option("--wait", is_flag=True, help="Then wait, and exit as `gpuqctl wait` does.")
@option("--follow", "follow_log", is_flag=True, help="Then show the log, and wait.")
@formatted
def submit(
    format: Format, scripts: tuple[Path, ...], wait: bool, follow_log: bool, **flags: Any
) -> int:
    """Queues each SCRIPT as a job, or the COMMAND after --, which runs with no shell.

    What the job writes to output/ is checkpointed while it runs, restored if it has to move, and
    kept as its result.
    """
    command = click.get_current_context().meta["command"]
    if not (scripts or command):
        raise click.UsageError("give a script, or a command after --, like `-- python train.py`")
    if flags["dry_run"] and (wait or follow_log):
        raise click.UsageError("--dry-run makes no job to wait for; leave out --wait and --follow")
    options = _options(flags)
    options["git_commit"] = _git_commit(
        Path(flags["workdir"] or (scripts[0].parent if scripts else "."))
    )
    with connect() as client:
        _warn_of_local_files(command, flags["workdir"])
        jobs = client.submit_many(command, scripts=scripts, **options)
        if flags["dry_run"]:
            format.show(jobs, (), lambda: _preview(jobs))
            return 0
        if not (wait or follow_log):
            format.jobs(jobs, lambda: _announce(jobs))
            return 0
        note(f"submitted {format_ids([job.id for job in jobs])}")
        if format.quiet and not (format.json or follow_log):
            format.jobs(jobs, lambda: None)
            format = Format(json=False, quiet=False)
        return follow.wait_for(client, format, f"{jobs[0].id}-{jobs[-1].id}", show_logs=follow_log)


def _options(flags: dict[str, Any]) -> Any:
    env = {}
    for text in flags.pop("env"):
        name, has_value, value = text.partition("=")
        env[name] = value if has_value else _from_environment("--env", name)
    secrets = {}
    for name in flags.pop("secret"):
        if "=" in name:
            raise click.UsageError(
                "--secret takes only a name, so that the value stays out of your shell's "
                f"history; export {name.partition('=')[0]} first"
            )
        secrets[name] = _from_environment("--secret", name)
    pairs = {
        "params": _pairs("--param", flags.pop("param"), "seed=0..4 or lr=0.1,0.01"),
        "inputs": _pairs("--input", flags.pop("inputs"), "data=./data or model=job:7"),
    }
    options = {**flags, **pairs, "env": env, "secrets": secrets}
    return {name: value for name, value in options.items() if value is not None}


def _from_environment(flag: str, name: str) -> str:
    if name not in os.environ:
        raise click.UsageError(f"{flag} {name}: that variable is not set here; export it first")
    return os.environ[name]


def _pairs(flag: str, texts: tuple[str, ...], example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not (name and value):
            raise click.UsageError(f"{flag} {text} is malformed; write it like {example}")
        if name in pairs:
            raise click.UsageError(f"{flag} {name} is given twice; give it once")
        pairs[name] = value
    return pairs


def _git_commit(folder: Path) -> str:
    folder = folder.absolute()
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return ""
    import subprocess

    command = [
        "git",
        "-C",
        str(folder),
        "describe",
        "--always",
        "--dirty",
        "--abbrev=12",
        "--exclude=*",
    ]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=2).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _warn_of_local_files(command: list[str], workdir: str | None) -> None:
    for argument in command:
        path = argument.partition("=")[2] if argument.startswith("-") else argument
        if path in ("", ".", "..") or path.split("/")[0] in ("input", "output"):
            continue
        if os.path.isabs(path) or not os.path.exists(path):
            continue
        if workdir is None:
            note(f"{path} is a file here, and will not travel with the job; add --workdir .")
        elif path.startswith("..") or not os.path.exists(os.path.join(workdir, path)):
            note(f"{path} is a file here, but not in --workdir {workdir}, where the job starts")
        else:
            from gpuq_sdk.inputs import is_left_out

            if is_left_out(workdir, path):
                note(f"{path} is ignored in the workdir, and will not travel; send it with --input")


def _announce(jobs: list[Job]) -> None:
    ids = [job.id for job in jobs]
    if sys.stdout.isatty():
        click.echo(f"Submitted {format_ids(ids)}. Follow it with `gpuqctl logs -f {ids[0]}`.")
    else:
        click.echo("\n".join(map(str, ids)))


def _preview(jobs: list[Job]) -> None:
    rows = ((j.name, job_views.params(j), j.spec and job_views.command_line(j.spec)) for j in jobs)
    output.table(("NAME", "PARAMS", "COMMAND"), rows)
    note(f"this would make {plural(len(jobs), 'job')}")
