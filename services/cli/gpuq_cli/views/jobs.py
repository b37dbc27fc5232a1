"""Shows jobs to people: many as a table, and one in full."""

import shlex
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from gpuq_cli.views import output
from gpuq_cli.views.output import age, say
from gpuq_sdk.contract.checkpoints import WHAT_IS_KEPT
from gpuq_sdk.contract.options import TABLE, set_in
from gpuq_sdk.contract.series import READINGS
from gpuq_sdk.contract.units import format_duration, format_number, format_size, plural
from gpuq_sdk.contract.values import DURATION
from gpuq_sdk.models import losses
from gpuq_sdk.models.jobs import Job, JobState, Snapshot
from gpuq_sdk.v1.job_pb2 import JobSpec

NOTABLE_SILENCE = timedelta(minutes=10)
_NOT_LISTED = {
    "name",
    "share",
    "dataset_ref",
    "export",
    "after",
    "after_any",
    "checkpoint_every",
    "grace",
    "lost_after",
}
_PHRASES = {
    "retries": "{} retries",
    "max_cost": "its submit may cost ${:,g}",
    "keep_checkpoints": "keeps {} checkpoints",
    "start_over": "starts over",
    "rehearse": "rehearses",
    "stop_worst": "stops the worst by {}",
    "resume_from": "resumes from job {}",
    "resume_checkpoint": "its checkpoint {}",
}


def job_table(jobs: list[Job]) -> None:
    several_users = len({job.user for job in jobs}) > 1
    rows = []
    for job in jobs:
        whose = (job.id, job.name, params(job), job.user if several_users else "")
        progress = (state(job), _where(job), job.attempt, time_taken(job), saved(job))
        rows.append((*whose, *progress, _detail(job)))
    header = ("ID", "NAME", "PARAMS", "USER", "STATE", "WORKER", "TRY", "TIME", "SAVED", "DETAIL")
    output.table(header, rows)


def state(job: Job) -> str:
    return "STOPPED" if job.was_stopped_early else job.state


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
    return "nothing saved" if job.attempts and job.state is not JobState.PENDING_REVIEW else ""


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
    if job.export and job.export.trouble:
        return job.export.trouble
    if job.state is JobState.RUNNING:
        silent_since = job.last_output_at or job.attempts[-1].started_at
        if silent_since and datetime.now(UTC) - silent_since > NOTABLE_SILENCE:
            return f"silent for {age(silent_since)}"
    if job.notes:
        return job.notes[-1]
    resume = job.attempts[-1].resume if job.attempts else None
    return resume.sentence if resume and resume.verdict in ("whole", "partial") else ""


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
        lines.append(("resume", attempt.resume.sentence if attempt.resume else ""))
        entries = (f"{name} ({plural(n, 'time')})" for name, n in attempt.entered_by.items())
        lines.append(("entered by", ", ".join(entries)))
    if job.state is not JobState.COMPLETED:
        lines.append(("will resume", job.resumes))
    lines += [("cost", losses.cost_of(job)), ("lost", losses.describe(job))]
    lines += [("metric", f"{name} = {format_number(last)}") for name, last in job.metrics.items()]
    used = (f"{name} {value:.3g} {READINGS.get(name, '')}" for name, value in job.readings.items())
    lines.append(("last used" if job.state.final else "uses", ", ".join(used).replace(" %", "%")))
    if job.attempts:
        lines.append(("last output", _when(job.last_output_at) or "nothing printed"))
    lines += [("checkpoint", _numbered(each)) for each in job.checkpoints]
    if job.result and job.state.final:
        lines.append(("result", _snapshot(job.result)))
    elif has_saved_nothing(job):
        when = "" if job.state.final else " yet, or its files have not come to rest"
        lines.append(("output", f"nothing saved{when}; {WHAT_IS_KEPT}"))
    if job.export:
        how = ": ".join(filter(None, [job.export.state, job.export.message]))
        lines.append(("export", f"{job.export.url}, {how}"))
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
        until = output.date(job.kept_until)
        lines.append(("folder", f"kept until {until}; `gpuqctl exec {job.id}` opens a shell there"))
    lines += [("note", note) for note in job.notes]
    for label, text in lines:
        if text:
            say(f"{label:<11} {text}")


def show_code(spec: JobSpec) -> None:
    """Prints the job's script and requirements, which a node's owner reads before approving."""
    texts = {"requirements": spec.requirements}
    texts[f"script {spec.script.name}"] = spec.script.content.decode(errors="backslashreplace")
    for title, text in texts.items():
        if text:
            click.echo()
            say(f"{title}:")
            for line in text.removesuffix("\n").split("\n"):
                say(f"  | {line.expandtabs(4)}")


def _spec_lines(spec: JobSpec) -> list[tuple[str, str]]:
    """Each line takes out the options that it words. The last has the rest, so it shows a new one too."""
    options = {
        name: value for name, value in set_in(spec).items() if value and name not in _NOT_LISTED
    }
    take = options.pop
    installs = [spec.requirements_file] if take("requirements", None) else []
    patterns = (f"{name}={text}" for name, text in take("metrics", {}).items())
    variables = [f"{name}={shlex.quote(value)}" for name, value in take("env", {}).items()]
    variables += [f"{name}=(secret)" for name in take("secrets", ())]
    inputs = ["a workdir"] if take("workdir", None) else []
    for name, source in take("inputs", {}).items():
        inputs.append(name if source is True else f"{name} ({source.replace('job:', 'job ', 1)})")
    return [
        ("on resume", shlex.join(take("on_resume", ()))),
        ("image", take("image", "")),
        ("setup", take("setup", "")),
        ("installs", " + ".join(filter(None, [*installs, *take("extras", ())]))),
        ("saves", shlex.join(take("save", ()))),
        ("excludes", shlex.join(take("exclude", ()))),
        ("patterns", shlex.join(patterns)),
        ("env", " ".join(variables)),
        ("inputs", ", ".join(inputs)),
        ("git commit", spec.git_commit),
        ("needs", ", ".join(_take_needs(options))),
        ("options", ", ".join(_phrase(name, value) for name, value in options.items())),
    ]


def _take_needs(options: dict[str, Any]) -> Iterator[str]:
    if nodes := options.pop("nodes", 0):
        yield plural(nodes, "node")
    if gpus := options.pop("gpus", 0):
        yield plural(gpus, "GPU") + (" on each" if nodes > 1 else "")
    for name, what in (("vram", "GPU memory"), ("ram", "RAM"), ("disk", "disk")):
        if name in options:
            yield f"{format_size(options.pop(name))} {what}"
    if cuda := options.pop("cuda", ""):
        yield f"CUDA {cuda}"
    yield from (f"class {name}" for name in options.pop("classes", ()))
    if "worker" in options:
        yield f"on {options.pop('worker')}"


def _phrase(name: str, value: Any) -> str:
    default = name.replace("_", " ") + ("" if value is True else " {}")
    shown = format_duration(value) if TABLE[name].type is DURATION else value
    return _PHRASES.get(name, default).format(shown)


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
