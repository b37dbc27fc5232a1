"""Checks a submit request, mends its scripts, and fills a job's parameters into its spec."""

import codecs
import math
import re
from collections.abc import Mapping, Sequence

from gpuq_sdk.contract import MAX_NAME, check_name
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.units import KIB, MIB, format_size
from gpuq_sdk.v1.job_pb2 import JobSpec, Script
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

MAX_SPEC = 256 * KIB
MAX_SCRIPTS = MIB
MAX_PARAMS = 4 * KIB
MAX_RETRIES = 1000
MAX_CLASSES = 16
MIN_SECRET = 6
MAX_SECONDS = 10 * 365 * 86400
MIN_LOST_AFTER = 1.0
DEFAULT_GRACE = 30.0
DEFAULT_CHECKPOINT_EVERY = 60.0
PREVIOUS = "previous"

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")
_SET_BY_GPUQ = re.compile(
    r"CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPUQ_(JOB_ID|ATTEMPT|WORKER|OUTPUT_DIR|INPUT_DIR"
    r"|RESUMED|SAVE_LOCK|DATASET_REF|TREE|PARAM_.*)"
)


def check_request(request: SubmitJobRequest) -> None:
    spec = request.spec
    scripts = scripts_of(request)
    _check_sizes(request)
    _check_contradictions(request)
    if not scripts and not (spec.command and spec.command[0]):
        raise InvalidArgumentError("there is nothing to run; give a script, or a command after --")
    for script in scripts:
        _check_script_name(script.name)
    for name in (*spec.env, *spec.secrets):
        if not _IDENTIFIER.fullmatch(name):
            raise InvalidArgumentError(
                f"{name[:40]!r} is not a variable name; use letters, digits and _"
            )
        if _SET_BY_GPUQ.fullmatch(name):
            raise InvalidArgumentError(
                f"gpuq sets {name} itself; choose GPUs with --gpus, --class or --worker"
                if name.startswith("CUDA")
                else f"gpuq sets {name} itself; use another name"
            )
    values = (value for param in request.params for value in param.values)
    texts = (*spec.command, *spec.env.values(), *spec.secrets.values(), spec.dataset_ref, *values)
    if any("\0" in text for text in texts):
        raise InvalidArgumentError("an argument or variable holds a NUL byte; remove it")
    check_placement(spec.classes, spec.target)
    _check_inputs(request)
    _check_params(request)
    sizes = {"--vram": spec.vram_bytes, "--ram": spec.ram_bytes, "--disk": spec.disk_bytes}
    for option, size in sizes.items():
        if 0 < size < MIB:
            raise InvalidArgumentError(
                f"{option} {size} means {size} bytes; give a unit, like {size}G"
            )
    check_seconds("--time-limit", spec.time_limit_seconds)
    check_seconds("--grace", spec.grace_seconds)
    check_seconds("--checkpoint-every", spec.checkpoint_every_seconds)
    check_seconds("--lost-after", spec.lost_after_seconds)
    if 0 < spec.lost_after_seconds < MIN_LOST_AFTER:
        raise InvalidArgumentError(f"--lost-after must be at least {MIN_LOST_AFTER:g}s")


def check_placement(classes: Sequence[str], target: str) -> None:
    if len(classes) > MAX_CLASSES:
        raise LimitError(f"a job can ask for at most {MAX_CLASSES} classes")
    for name in classes:
        check_name("class", name)
    if target:
        check_name("worker or node", target)


def check_seconds(option: str, seconds: float) -> None:
    if not (math.isfinite(seconds) and 0 <= seconds <= MAX_SECONDS):
        raise InvalidArgumentError(f"{option} must be between 0 and ten years")


def check_job_name(name: str) -> str:
    if len(name) > MAX_NAME:
        raise LimitError(
            f"the name has {len(name)} characters, and the limit is {MAX_NAME}; shorten --name"
        )
    return name


def likely_mistakes(record: SubmissionRecord, job: JobRecord) -> list[str]:
    spec, warnings = record.spec, []
    texts = (*spec.command, spec.name, *spec.env.values())
    used = {
        m[1]
        for text in texts
        for m in _PLACEHOLDER.finditer(text)
        if text[m.start() - 1 : m.start()] != "$"
    }
    if (unknown := used - {*job.params}) and (unused := {*job.params} - used):
        warnings.append(
            f"{{{min(unknown)}}} is no parameter and stays as it is; did you mean {{{min(unused)}}}?"
        )
    if short := [
        name for name, value in sorted(spec.secrets.items()) if 0 < len(value) < MIN_SECRET
    ]:
        warnings.append(
            f"the secret {short[0]} is so short that masking it will hide other text too"
        )
    return warnings


def scripts_of(request: SubmitJobRequest) -> list[Script]:
    return [request.spec.script] if request.spec.HasField("script") else list(request.scripts)


def mend(script: Script) -> tuple[Script, list[str]]:
    """Undoes what Windows editors do to a script, and says what that was."""
    content, faults = script.content, []
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
        faults.append("UTF-16 encoding")
    elif content.startswith(codecs.BOM_UTF8):
        content = content.removeprefix(codecs.BOM_UTF8)
        faults.append("byte order mark")
    # A script with a payload after its text must keep those bytes as they are.
    if b"\0" not in content:
        if b"\r\n" in content:
            content = re.sub(rb"\r+\n", b"\n", content)
            faults.append("CRLF line ends")
        elif b"\r" in content and b"\n" not in content:
            content = content.replace(b"\r", b"\n")
            faults.append("CR line ends")
    notes = [f"mended the {' and '.join(faults)} of {script.name}"] if faults else []
    return Script(name=script.name, content=content), notes


def default_name(spec: JobSpec, script: Script | None) -> str:
    if script is not None:
        path = script.name
    else:
        path = next((arg for arg in spec.command[:3] if arg.endswith((".py", ".sh"))), "")
        path = path if path and " " not in path else spec.command[0]
    name = path.rstrip("/").rpartition("/")[2]
    return (name.rpartition(".")[0] if name.endswith((".py", ".sh")) else name)[:MAX_NAME]


def fill(text: str, params: Mapping[str, str]) -> str:
    """Replaces {K} for each parameter K. Other braces stay, and so do those inside values."""
    if "{" not in text:
        return text
    return _PLACEHOLDER.sub(lambda match: params.get(match[1], match[0]), text)


def resolve(job: JobRecord, submission: SubmissionRecord) -> JobSpec:
    """The spec of one job of a submission, with the secrets' values."""
    spec = JobSpec()
    spec.CopyFrom(submission.spec)
    spec.name, spec.priority, spec.target = job.name, job.priority, job.target
    spec.time_limit_seconds = job.time_limit_seconds
    spec.classes[:] = job.classes
    if submission.scripts:
        spec.script.CopyFrom(submission.scripts[job.script])
    if job.params:
        spec.command[:] = [fill(argument, job.params) for argument in spec.command]
        spec.env.update({name: fill(value, job.params) for name, value in spec.env.items()})
    if job.previous:
        spec.inputs.add(name=PREVIOUS, job_id=job.previous)
    if not spec.HasField("grace_seconds"):
        spec.grace_seconds = DEFAULT_GRACE
    if not spec.HasField("checkpoint_every_seconds"):
        spec.checkpoint_every_seconds = DEFAULT_CHECKPOINT_EVERY
    return spec


def _check_sizes(request: SubmitJobRequest) -> None:
    scripts = [script.ByteSize() for script in request.scripts]
    size = request.spec.ByteSize() + max(scripts, default=0)
    if size > MAX_SPEC:
        raise LimitError(
            f"the job's spec with its script takes {format_size(size)}, and the limit is "
            f"{format_size(MAX_SPEC)}; send large files with --workdir or --input"
        )
    if sum(scripts) > MAX_SCRIPTS:
        raise LimitError(
            f"the scripts take {format_size(sum(scripts))} together, and the limit is "
            f"{format_size(MAX_SCRIPTS)}; submit them in several goes"
        )
    if request.spec.retries > MAX_RETRIES:
        raise LimitError(f"--retries can be at most {MAX_RETRIES}")
    if len(request.request_id) > MAX_NAME:
        raise LimitError(f"--request-id can have at most {MAX_NAME} characters")
    check_job_name(request.spec.name)


def _check_contradictions(request: SubmitJobRequest) -> None:
    spec = request.spec
    if spec.HasField("script") and request.scripts:
        raise InvalidArgumentError("give either spec.script or scripts, not both")
    if request.chain and len(request.scripts) < 2:
        raise InvalidArgumentError("--chain needs two or more scripts; for one, use --after JOB")
    if spec.no_requeue and (spec.retries or spec.preemptible):
        other = "--retries" if spec.retries else "--preemptible"
        raise InvalidArgumentError(f"--no-requeue contradicts {other}; leave one out")
    if spec.classes and spec.target:
        raise InvalidArgumentError(
            "--class lets any member run the job and --worker only one; leave one out"
        )
    if both := set(spec.after) & set(spec.after_any):
        raise InvalidArgumentError(f"job {min(both)} is in --after and --after-any; keep one")
    if twice := set(spec.env) & set(spec.secrets):
        raise InvalidArgumentError(f"{min(twice)} is in --env and --secret; keep one")


def _check_script_name(name: str) -> None:
    parts = name.split("/")
    odd = any(part in ("", ".", "..") or len(part.encode()) > 255 for part in parts)
    if odd or "\0" in name or len(name) > 1024 or parts[0] in ("input", "output"):
        raise InvalidArgumentError(
            f"a script cannot be named {name[:40]!r}; use a relative path outside input/ and "
            "output/, such as train.py"
        )


def _check_inputs(request: SubmitJobRequest) -> None:
    taken = {PREVIOUS} if request.chain or request.each else set()
    for each in request.spec.inputs:
        if check_name("input", each.name) in taken:
            raise InvalidArgumentError(
                f"two inputs are named {each.name} (--chain and --each make one named "
                f"{PREVIOUS}, --dataset one named dataset); rename one"
            )
        taken.add(each.name)
    if len(taken) > 64:
        raise LimitError("a job can have at most 64 inputs; put them in one folder")


def _check_params(request: SubmitJobRequest) -> None:
    seen, size = set(), 0
    for param in request.params:
        if not _IDENTIFIER.fullmatch(param.name) or not param.values:
            raise InvalidArgumentError(
                f"--param {param.name[:40]!r} needs a name of letters, digits and _ and at least "
                "one value, such as seed=0..4"
            )
        # Both would become the same GPUQ_PARAM_ variable.
        if param.name.upper() in seen:
            raise InvalidArgumentError(f"--param {param.name} is given twice; join the values")
        seen.add(param.name.upper())
        size += len(param.name) + max(len(value) for value in param.values)
    if size > MAX_PARAMS:
        raise LimitError(
            f"a job's parameters can take at most {format_size(MAX_PARAMS)}; pass long values "
            "in a file, with --workdir"
        )
