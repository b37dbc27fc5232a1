"""Shows jobs to people: many as a table, and one in full."""

import shlex
from datetime import UTC, datetime, timedelta

import click

from gpuq_cli.views import output
from gpuq_cli.views.output import age, say
from gpuq_sdk.contract.checkpoints import WHAT_IS_KEPT
from gpuq_sdk.contract.options import set_in
from gpuq_sdk.contract.units import format_duration, format_number, format_size, plural
from gpuq_sdk.models import losses
from gpuq_sdk.models.jobs import Job, JobState, Snapshot
from gpuq_sdk.v1.job_pb2 import JobSpec

NOTABLE_SILENCE = timedelta(minutes=10)
# show_job() has its own wording for these options, or omits them. It prints any other as name and value.
_NOT_LISTED_BY_NAME = {
    "name",
    "env",
    "secrets",
    "workdir",
    "requirements",
    "extras",
    "setup",
    "inputs",
    "dataset_ref",
    "save",
    "exclude",
    "start_over",
    "share",
    "on_resume",
    "checkpoint_every",
    "keep_checkpoints",
    "resume_from",
    "resume_checkpoint",
    "gpus",
    "nodes",
    "vram",
    "ram",
    "disk",
    "classes",
    "worker",
    "after",
    "after_any",
    "priority",
    "preemptible",
    "retries",
    "time_limit",
    "silence_limit",
    "stop_signal",
    "grace",
    "lost_after",
    "no_requeue",
    "no_overlap",
    "image",
    "keep_failed",
    "metrics",
}


def job_table(jobs: list[Job]) -> None:
    several_users = len({job.user for job in jobs}) > 1
    output.table(
        ("ID", "NAME", "PARAMS", "USER", "STATE", "WORKER", "TRY", "TIME", "SAVED", "DETAIL"),
        (
            (
                job.id,
                job.name,
                params(job),
                job.user if several_users else "",
                job.state,
                _where(job),
                job.attempt,
                time_taken(job),
                saved(job),
                _detail(job),
            )
            for job in jobs
        ),
    )


def time_taken(job: Job) -> str:
    """How long its attempts have run, or how long it has waited for its first."""
    if job.attempts:
        return format_duration(losses.run_seconds(job))
    return "" if job.state.final else age(job.submitted_at)


def _where(job: Job) -> str | None:
    others = len(job.attempts[-1].members) - 1 if job.worker else 0
    return f"{job.worker} +{others}" if others else job.worker


def params(job: Job) -> str:
    return " ".join(f"{name}={value}" for name, value in job.params.items())


def saved(job: Job) -> str:
    if job.redacted and not job.shared:
        return ""
    if job.state.final and job.result:
        return format_size(job.result.bytes)
    if job.checkpoint and job.state is not JobState.COMPLETED:
        return f"{age(job.checkpoint.created_at)} ago"
    return "nothing saved" if job.attempts else ""


def has_saved_nothing(job: Job) -> bool:
    """The job has started, and a fetch would find nothing."""
    has_result = job.state.final and job.result
    has_checkpoint = job.checkpoint and job.state is not JobState.COMPLETED
    is_elsewhere = job.result_is_unstored or (job.redacted and not job.shared)
    return bool(job.attempts) and not (has_result or has_checkpoint or is_elsewhere)


def command_line(job: Job) -> str:
    return shlex.join(job.command or ())


def _detail(job: Job) -> str:
    """The one thing most worth knowing about a job in a list."""
    if job.message:
        return job.message
    if job.state is JobState.RUNNING:
        silent_since = job.last_output_at or job.attempts[-1].started_at
        if silent_since and datetime.now(UTC) - silent_since > NOTABLE_SILENCE:
            return f"silent for {age(silent_since)}"
    return job.notes[-1] if job.notes else ""


def show_job(job: Job) -> None:
    why = f" ({job.reason})" if job.reason else ""
    if job.message:
        why += f": {job.message}"
    lines = [("job", f"{job.id}  {job.name}"), ("state", f"{job.state}{why}"), ("user", job.user)]
    if job.spec is not None:
        lines += [("command", command_line(job)), *_spec_lines(job.spec)]
    lines += [("params", params(job)), ("submitted", _when(job.submitted_at))]
    lines += [("finished", _when(job.finished_at))]
    for attempt in job.attempts:
        where = " + ".join(", ".join([each.worker, *each.partners]) for each in attempt.members)
        took = age(attempt.started_at, attempt.finished_at)
        lines.append((f"attempt {attempt.number}", f"{where}, {took}, {attempt.ending}"))
        entries = (f"{name} ({plural(n, 'time')})" for name, n in attempt.entered_by.items())
        lines.append(("entered by", ", ".join(entries)))
    lines += [("cost", losses.cost_of(job)), ("lost", losses.describe(job))]
    lines += [("metric", f"{name} = {format_number(last)}") for name, last in job.metrics.items()]
    if job.attempts:
        lines.append(("last output", _when(job.last_output_at) or "nothing printed"))
    lines += [("checkpoint", _numbered(each)) for each in job.checkpoints]
    if job.result and job.state.final:
        lines.append(("result", _snapshot(job.result)))
    elif has_saved_nothing(job):
        when = "" if job.state.final else " yet, or its files have not come to rest"
        lines.append(("output", f"nothing saved{when}; {WHAT_IS_KEPT}"))
    lines.append(("stored", format_size(job.stored_bytes) if job.stored_bytes else ""))
    if job.result_is_unstored:
        lines.append(("not stored", f"its node has files that `gpuqctl fetch {job.id}` brings"))
    elif job.has_unstored_files:
        way = f"`gpuqctl exec {job.id}` reaches them, and `gpuqctl rm {job.id}` gives them up"
        lines.append(("not stored", f"its node holds the files that its notes name; {way}"))
    if job.shared:
        lines.append(("shared", "every user may read its files and its log"))
    elif job.redacted:
        lines.append(("private", f"its command, files and log are for {job.user} and admins"))
    if job.kept_until:
        until = f"{job.kept_until.astimezone():%Y-%m-%d %H:%M}"
        lines.append(("folder", f"kept until {until}; `gpuqctl exec {job.id}` opens a shell there"))
    lines += [("note", note) for note in job.notes]
    for label, text in lines:
        if text:
            say(f"{label:<11} {text}")


def show_code(spec: JobSpec) -> None:
    """Prints the job's script and requirements, so that a node's owner can read them before
    approving.
    """
    texts = {"requirements": spec.requirements}
    texts[f"script {spec.script.name}"] = spec.script.content.decode(errors="backslashreplace")
    for title, text in texts.items():
        if text:
            click.echo()
            say(f"{title}:")
            for line in text.removesuffix("\n").split("\n"):
                say(f"  | {line.expandtabs(4)}")


def _spec_lines(spec: JobSpec) -> list[tuple[str, str]]:
    sizes = (("GPU memory", spec.vram_bytes), ("RAM", spec.ram_bytes), ("disk", spec.disk_bytes))
    needs = [plural(spec.nodes, "node")] if spec.nodes else []
    needs += (
        [plural(spec.gpus, "GPU") + (" on each" if spec.nodes > 1 else "")] if spec.gpus else []
    )
    needs += [f"{format_size(size)} {what}" for what, size in sizes if size]
    needs += [f"class {name}" for name in spec.classes]
    if spec.target:
        needs.append(f"on {spec.target}")
    flags = {
        f"priority {spec.priority}": spec.priority,
        f"{spec.retries} retries": spec.retries,
        f"time limit {format_duration(spec.time_limit_seconds)}": spec.time_limit_seconds,
        f"silence limit {format_duration(spec.silence_limit_seconds)}": spec.silence_limit_seconds,
        f"stop signal {spec.stop_signal}": spec.stop_signal,
        f"keeps {spec.keep_checkpoints} checkpoints": spec.keep_checkpoints,
        f"keep failed {format_duration(spec.keep_failed_seconds)}": spec.keep_failed_seconds,
        "starts over": spec.start_over,
        "preemptible": spec.preemptible,
        "no requeue": spec.no_requeue,
        "no overlap": spec.no_overlap,
        f"resumes from job {spec.resume_from}": spec.resume_from,
        f"its checkpoint {spec.resume_checkpoint}": spec.resume_checkpoint,
    }
    flags |= {
        f"{name} {value}": True
        for name, value in set_in(spec).items()
        if name not in _NOT_LISTED_BY_NAME
    }
    inputs = ["a workdir"] if spec.workdir else []
    inputs += [f"{e.name} (job {e.job_id})" if e.job_id else e.name for e in spec.inputs]
    variables = [f"{name}={shlex.quote(value)}" for name, value in sorted(spec.env.items())]
    return [
        ("on resume", shlex.join(spec.on_resume)),
        ("image", spec.image),
        ("setup", spec.setup),
        ("installs", " + ".join(filter(None, [spec.requirements_file, *spec.extras]))),
        ("saves", shlex.join(spec.save)),
        ("excludes", shlex.join(spec.exclude)),
        ("patterns", shlex.join(f"{name}={text}" for name, text in sorted(spec.metrics.items()))),
        ("env", " ".join([*variables, *(f"{name}=(secret)" for name in sorted(spec.secrets))])),
        ("inputs", ", ".join(inputs)),
        ("git commit", spec.git_commit),
        ("needs", ", ".join(needs)),
        ("options", ", ".join(text for text, is_set in flags.items() if is_set)),
    ]


def _when(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S} ({age(moment)} ago)" if moment else ""


def _numbered(checkpoint: Snapshot) -> str:
    unread = ", never read, so kept" if checkpoint.unread else ""
    return f"{checkpoint.number}: {_snapshot(checkpoint)}{unread}"


def _snapshot(each: Snapshot) -> str:
    text = f"{plural(each.files, 'file')}, {format_size(each.bytes)}"
    text += f" ({format_size(each.uploaded_bytes)} sent), by attempt {each.attempt}"
    text += f", {age(each.created_at)} ago"
    if each.open_files:
        text += f", {each.open_files} copied while open"
    if each.damaged:
        text += ", DAMAGED"
    return text
