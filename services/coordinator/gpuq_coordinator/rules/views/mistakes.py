"""Warnings about a submit that is valid, but will probably not do what its user expects."""

import re
import shlex
from collections.abc import Iterator

from gpuq_coordinator.rules.model.specs import PLACEHOLDER
from gpuq_sdk.contract.limits import CHECKPOINT_PLACEHOLDER
from gpuq_sdk.v1.job_pb2 import JobSpec, Script
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

MIN_SECRET = 6
_SBATCH = re.compile(rb"^#SBATCH\s+([^#\n]*)", re.M)
_SBATCH_OPTION = re.compile(r"(?:^|\s)(--[a-z-]+|-[a-zA-Z])[=\s]*([^\s-]\S*)?")
_ABSOLUTE_OUTPUT = re.compile(
    r"--[\w.]{0,20}(out(put)?|save|ckpt|checkpoints?|root)[-_]?dir[= ]/(?!dev/)\S{1,200}"
)
_BETTER_HIGH = re.compile(r"(?<![a-z])(acc|reward|return|score|f1|auc|m?iou|map|bleu|top)", re.I)
_QUOTES = "\"'"
_SHORT_NAMES = {"-a": "--array", "-t": "--time", "-J": "--job-name", "-G": "--gpus"}


def find(record: SubmissionRecord, job: JobRecord) -> Iterator[str]:
    spec = record.spec
    yield from _about_placeholders(spec, job)
    if (raced := spec.stop_worst.removeprefix("-")) and raced not in spec.metrics:
        yield (
            f"no --metric is named {raced}, so --stop-worst works only if the runs write that tag to "
            "TensorBoard event files"
        )
    if spec.stop_worst == raced and _BETTER_HIGH.search(raced) and "loss" not in raced.lower():
        yield f"--stop-worst keeps the runs with the lowest {raced}; for the highest, write -{raced}"
    if short := [
        name for name, value in sorted(spec.secrets.items()) if 0 < len(value) < MIN_SECRET
    ]:
        yield f"the secret {short[0]} is so short that masking it will hide other text too"
    if spec.on_resume and _is_shell_line(spec) and not re.search(r"\$\{?[@*0-9]", spec.command[2]):
        yield (
            "the arguments of --on-resume go to the shell, and not to the program in its line; "
            """pass them on, like -- bash -c 'python train.py "$@"' bash"""
        )
    if outside := _ABSOLUTE_OUTPUT.search(" ".join(spec.command)):
        yield (
            f"{outside[0]} lies outside the job's folder, so what is saved there is stored only when "
            "the job ends, and does not outlast its node; give a relative path"
        )
    if slurm := next((script for script in record.scripts if _SBATCH.search(script.content)), None):
        yield _about_sbatch(slurm)


def _about_placeholders(spec: JobSpec, job: JobRecord) -> Iterator[str]:
    texts = (*spec.command, spec.name, *spec.env.values(), *spec.save, *spec.exclude)
    used = {match[1] for text in texts for match in PLACEHOLDER.finditer(text)}
    if (unknown := used - {*job.params}) and (unused := {*job.params} - used):
        yield f"{{{min(unknown)}}} is no parameter and stays as it is; did you mean {{{min(unused)}}}?"
    named = {m[1] for text in spec.on_resume for m in PLACEHOLDER.finditer(text)}
    if unknown := named - {*job.params, "checkpoint", "step"}:
        yield f"{{{min(unknown)}}} in --on-resume stays as it is; did you mean {CHECKPOINT_PLACEHOLDER}?"
    values = (argument.rpartition("=")[2] for argument in spec.command)
    if CHECKPOINT_PLACEHOLDER in values and "checkpoint" not in job.params:
        yield f"{CHECKPOINT_PLACEHOLDER} is filled in only within --on-resume; move that argument there"


def _is_shell_line(spec: JobSpec) -> bool:
    program, *rest = spec.command or [""]
    return program.endswith("sh") and len(rest) > 1 and bool(re.fullmatch(r"-[a-z]*c", rest[0]))


def _about_sbatch(script: Script) -> str:
    text = b" ".join(_SBATCH.findall(script.content)).decode(errors="replace")
    flags = [_equal_flag(*option) for option in _SBATCH_OPTION.findall(text)]
    equal = " ".join(dict.fromkeys(filter(None, flags)))[:400]
    return f"gpuq does not honour the #SBATCH lines of {script.name}" + (
        f"; the equal flags are {equal}"
        if equal
        else "; ask for what it needs with flags such as --gpus"
    )


def _equal_flag(name: str, value: str) -> str:
    """gpuq's flag for one of sbatch's, or "" if there is none."""
    name = _SHORT_NAMES.get(name, name)
    if name in ("--gpus", "--gpus-per-node") or (name == "--gres" and value.startswith("gpu")):
        count = value.rpartition(":")[2]
        return f"--gpus {count if count.isdigit() else 1}"
    if name == "--mem" and re.fullmatch(r"\d+[KMGT]?B?", value, re.I):
        return f"--ram {value}M" if value.isdigit() else f"--ram {value}"
    if name == "--time" and (time := re.fullmatch(r"(?:(\d+)-)?([\d:]+)", value)):
        return f"--time-limit {_duration(time[1], time[2].split(':'))}"
    if name == "--array" and (array := re.fullmatch(r"([\d,-]+)(?:%(\d+))?", value)):
        limit = f" --max-parallel {array[2]}" if array[2] else ""
        return (
            f"--param task={array[1].replace('-', '..')} --env SLURM_ARRAY_TASK_ID={{task}}{limit}"
        )
    if name == "--signal" and (
        signal := re.fullmatch(r"(?:[RB]+:)?(?:SIG)?([A-Z]+\d?)(?:@(\d+))?", value)
    ):
        return f"--stop-signal {signal[1]} --grace {signal[2] or 60}"
    if name == "--job-name" and value:
        return f"--name {shlex.quote(value.strip(_QUOTES))}"
    return "--no-requeue" if name == "--no-requeue" else ""


def _duration(days: str | None, parts: list[str]) -> str:
    """Slurm writes minutes, minutes:seconds or hours:minutes:seconds; after days, hours come first."""
    units = "hms" if days or len(parts) == 3 else "ms"
    counts = [(days or "", "d"), *zip(parts, units, strict=False)]
    return (
        "".join(f"{count.lstrip('0')}{unit}" for count, unit in counts if count.strip("0")) or "0"
    )
