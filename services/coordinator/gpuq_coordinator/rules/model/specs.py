"""Checks a submit request, normalizes its scripts, and fills a job's parameters into its spec."""

import codecs
import json
import math
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches

from gpuq_hook import launchers
from gpuq_sdk.contract import series, sources, values
from gpuq_sdk.contract.limits import (
    MAX_NAME,
    MAX_NODES,
    MAX_RETRIES,
    MAX_SPEC,
    SET_BY_GPUQ,
    VARIABLE_NAME,
    check_name,
)
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.machines.images import parse_image
from gpuq_sdk.contract.options import TABLE
from gpuq_sdk.contract.patterns import MAX_PATTERNS
from gpuq_sdk.contract.units import KIB, MIB, format_size
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.project.formats import OF_PROJECTS, format_of
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.job_pb2 import JobSpec, Script
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

MAX_SCRIPTS = MIB
MAX_PARAMS = 4 * KIB
MAX_CLASSES = 16
MAX_INPUTS = 64
MAX_SAVED_PATHS = 64
MAX_SECONDS = 10 * 365 * 86400
MIN_LOST_AFTER = 1.0
DEFAULT_GRACE = 30.0
DEFAULT_CHECKPOINT_EVERY = 60.0
PREVIOUS = "previous"

# ${K} belongs to the shell, or to Hydra.
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][A-Za-z0-9_]*)\}")


def check_request(request: SubmitJobRequest) -> None:
    spec = request.spec
    scripts = scripts_of(request)
    _check_sizes(request)
    _check_contradictions(request)
    if not scripts and not (spec.command and spec.command[0]):
        raise InvalidArgumentError("there is nothing to run; give a script, or a command after --")
    for script in scripts:
        _check_script_name(script.name)
    for name in (*spec.env, *spec.secrets, *request.stored_secrets):
        check_variable_name(name)
    texts = [*spec.command, *spec.on_resume, *spec.env.values(), *spec.secrets.values()]
    texts += [spec.name, spec.setup, spec.dataset_ref, spec.git_commit, spec.git_describe]
    texts += (value for param in request.params for value in param.values)
    if any("\0" in text for text in texts):
        raise InvalidArgumentError("an argument or variable holds a NUL byte; remove it")
    check_placement(spec.classes, spec.target)
    check_urls(spec)
    _check_inputs(request)
    _check_params(request)
    _check_saving(spec)
    _check_environment(spec)
    if len(spec.metrics) > MAX_PATTERNS:
        raise LimitError(f"--metric can be given at most {MAX_PATTERNS} times")
    values.PATTERNS.parse(spec.metrics)
    _check_stop_worst(spec)
    if spec.cuda:
        cuda.parse_version(spec.cuda)
    sizes = {"--vram": spec.vram_bytes, "--ram": spec.ram_bytes, "--disk": spec.disk_bytes}
    for option, size in sizes.items():
        if 0 < size < MIB:
            raise InvalidArgumentError(
                f"{option} {size} means {size} bytes; give a unit, like {size}G"
            )
    check_seconds("--time-limit", spec.time_limit_seconds)
    check_seconds("--silence-limit", spec.silence_limit_seconds)
    check_seconds("--idle-limit", spec.idle_limit_seconds)
    check_max_cost(spec.max_cost)
    check_seconds("--keep-failed", spec.keep_failed_seconds)
    check_seconds("--grace", spec.grace_seconds)
    check_seconds("--checkpoint-every", spec.checkpoint_every_seconds)
    check_seconds("--lost-after", spec.lost_after_seconds)
    if 0 < spec.lost_after_seconds < MIN_LOST_AFTER:
        raise InvalidArgumentError(f"--lost-after must be at least {MIN_LOST_AFTER:g}s")


def check_urls(spec: JobSpec) -> None:
    if len(spec.inputs) > MAX_INPUTS:
        raise LimitError(f"a job can have at most {MAX_INPUTS} inputs; put them in one folder")
    for each in spec.inputs:
        if each.url and each.job_id:
            raise InvalidArgumentError(f"the input {each.name[:40]} has a URL and a job; keep one")
        if each.url:
            sources.parse(each.url)
    if spec.export:
        sources.parse_bucket(PLACEHOLDER.sub("any", spec.export))


def check_variable_name(name: str) -> None:
    if not VARIABLE_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name[:40]!r} is not a variable name; use letters, digits and _"
        )
    if SET_BY_GPUQ.fullmatch(name):
        raise InvalidArgumentError(
            f"gpuq sets {name} itself; choose GPUs with --gpus, --class or --worker"
            if name.startswith("CUDA")
            else f"gpuq sets {name} itself; use another name"
        )


def check_placement(classes: Sequence[str], target: str) -> None:
    if len(classes) > MAX_CLASSES:
        raise LimitError(f"a job can ask for at most {MAX_CLASSES} classes")
    for name in classes:
        check_name("class", name)
    if target:
        check_name("worker or node", target)


def check_pin(spec: JobSpec, target: str) -> None:
    if target and spec.nodes > 1:
        raise InvalidArgumentError(
            "--worker names one node, and the job has --nodes; choose its nodes with --class"
        )


def check_seconds(option: str, seconds: float) -> None:
    if not (math.isfinite(seconds) and 0 <= seconds <= MAX_SECONDS):
        raise InvalidArgumentError(f"{option} must be between 0 and ten years")


def check_max_cost(dollars: float) -> None:
    if not 0 <= dollars < math.inf:
        raise InvalidArgumentError("--max-cost must be an amount in dollars, or 0 for no limit")


def check_job_name(name: str) -> str:
    if len(name) > MAX_NAME:
        raise LimitError(
            f"the name has {len(name)} characters, and the limit is {MAX_NAME}; shorten --name"
        )
    return name


def scripts_of(request: SubmitJobRequest) -> list[Script]:
    return [request.spec.script] if request.spec.HasField("script") else list(request.scripts)


def normalize_script(script: Script) -> tuple[Script, list[str]]:
    """Undoes what Windows editors do to a script, and says what that was."""
    content = script.content
    faults = []
    # Only a byte order mark is trusted, since a script may be a binary or carry one.
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = json.detect_encoding(content)
        content = content.decode(
            encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace"
        ).encode(errors="surrogateescape")
        faults.append("byte order mark" if encoding == "utf-8-sig" else "UTF-16 encoding")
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
    return PLACEHOLDER.sub(lambda match: params.get(match[1], match[0]), text)


def normalize(spec: JobSpec) -> None:
    """Gives the options that can be written in several ways their one stored form."""
    spec.classes[:] = sorted({name.lower() for name in spec.classes})
    spec.save[:] = dict.fromkeys(map(values.parse_saved_path, spec.save))
    spec.exclude[:] = map(values.parse_excluded, spec.exclude[:])
    spec.stop_signal = values.parse_stop_signal(spec.stop_signal)
    spec.image = parse_image(spec.image)
    spec.cuda = spec.cuda and cuda.parse_version(spec.cuda)


def apply_updates(spec: JobSpec, job: JobRecord) -> None:
    """Sets the options that `update` can change to what they are now."""
    spec.priority = job.priority
    spec.target = job.target
    spec.time_limit_seconds = job.time_limit_seconds
    spec.classes[:] = job.classes
    spec.share = job.is_shared
    spec.exclude.extend(job.exclude)


def excluded(spec: JobSpec, job: JobRecord) -> list[str]:
    """The job's --exclude patterns, with its parameters and its updates."""
    return [fill(pattern, job.params) for pattern in (*spec.exclude, *job.exclude)]


def resolve(job: JobRecord, submission: SubmissionRecord) -> JobSpec:
    """The spec of one job of a submission, with the secrets' values."""
    spec = deepcopy(submission.spec)
    spec.name = job.name
    apply_updates(spec, job)
    if submission.scripts:
        spec.script.CopyFrom(submission.scripts[job.script])
    if job.params:
        for texts in (spec.command, spec.on_resume, spec.save):
            texts[:] = [fill(text, job.params) for text in texts]
        spec.save[:] = map(values.parse_saved_path, spec.save[:])
        spec.exclude[:] = excluded(submission.spec, job)
        spec.setup = fill(spec.setup, job.params)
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
    if spec.nodes > MAX_NODES:
        raise LimitError(f"--nodes can be at most {MAX_NODES}")
    check_pin(spec, spec.target)
    is_completed = not (scripts_of(request) or spec.no_hook)
    if is_completed and (why := launchers.conflict(spec.command, spec.nodes, spec.gpus)):
        raise InvalidArgumentError(why)
    if both := set(spec.after) & set(spec.after_any):
        raise InvalidArgumentError(f"job {min(both)} is in --after and --after-any; keep one")
    if twice := set(spec.env) & {*spec.secrets, *request.stored_secrets}:
        raise InvalidArgumentError(f"{min(twice)} is in --env and --secret; keep one")


def check_saved_paths(spec: JobSpec, job: JobRecord) -> None:
    """Checks --save and --exclude with the job's parameters filled in, which could lead outside."""
    for pattern in spec.exclude:
        if "{" in pattern:
            values.parse_excluded(fill(pattern, job.params))
    for path in spec.save:
        if "{" in path:
            values.parse_saved_path(fill(path, job.params))


def check_pattern_count(count: int) -> None:
    if count > MAX_SAVED_PATHS:
        raise LimitError(
            f"a job can have at most {MAX_SAVED_PATHS} patterns to exclude; use a glob or a folder"
        )


def _check_saving(spec: JobSpec) -> None:
    check_pattern_count(len(spec.exclude))
    if spec.start_over and (spec.on_resume or spec.resume_from):
        other = "--on-resume" if spec.on_resume else "--resume-from"
        raise InvalidArgumentError(f"--start-over contradicts {other}; leave one out")
    is_off = spec.HasField("checkpoint_every_seconds") and not spec.checkpoint_every_seconds
    obstacles = {
        "--start-over": spec.start_over,
        "--no-requeue": spec.no_requeue,
        "--checkpoint-every off": is_off,
    }
    if spec.rehearse and (given := [flag for flag in obstacles if obstacles[flag]]):
        raise InvalidArgumentError(f"--rehearse contradicts {given[0]}; leave one out")
    if len(spec.save) > MAX_SAVED_PATHS:
        raise LimitError(
            f"a job can have at most {MAX_SAVED_PATHS} saved paths; use a glob or a folder"
        )
    if spec.keep_checkpoints:
        TABLE["keep_checkpoints"].type.parse(spec.keep_checkpoints)
    if spec.resume_checkpoint and not spec.resume_from:
        raise InvalidArgumentError("--resume-checkpoint needs --resume-from, to say whose it is")


def _check_stop_worst(spec: JobSpec) -> None:
    name = spec.stop_worst.removeprefix("-")
    if spec.stop_worst and not (0 < len(name) <= series.MAX_NAME and name.isprintable()):
        raise InvalidArgumentError("--stop-worst takes a metric's name, like loss or -accuracy")
    if name not in spec.metrics and (near := get_close_matches(name, [*spec.metrics], 1, 0.85)):
        raise InvalidArgumentError(f"no --metric is named {name}; did you mean {near[0]}?")


def _check_environment(spec: JobSpec) -> None:
    file = spec.requirements_file
    if file and not _is_relative_path(file):
        raise InvalidArgumentError(f"{file[:200]!r} is not a path inside the workdir")
    is_project = bool(file) and format_of(file) in OF_PROJECTS
    if (is_project and spec.requirements) or (file and not (spec.requirements or spec.workdir)):
        raise InvalidArgumentError(
            f"{file[:200]} must be a file of the job's workdir; add --workdir"
        )
    if spec.extras and not is_project:
        raise InvalidArgumentError(
            "--extra needs --requirements with a pyproject.toml or its lock file"
        )


def _is_relative_path(name: str) -> bool:
    """Whether the path lies inside the job's folder, and outside input/ and output/."""
    parts = name.split("/")
    odd = any(part in ("", ".", "..") or len(part.encode()) > 255 for part in parts)
    return not (odd or "\0" in name or len(name) > 1024 or parts[0] in ("input", "output"))


def _check_script_name(name: str) -> None:
    if not _is_relative_path(name):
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


def _check_params(request: SubmitJobRequest) -> None:
    seen = set()
    size = 0
    for param in request.params:
        if not VARIABLE_NAME.fullmatch(param.name) or not param.values:
            raise InvalidArgumentError(
                f"--param {param.name[:40]!r} needs a name of letters, digits and _ and at least "
                "one value, such as seed=0..4"
            )
        # Names that differ only in case would become the same GPUQ_PARAM_ variable.
        if param.name.upper() in seen:
            raise InvalidArgumentError(f"--param {param.name} is given twice; join the values")
        seen.add(param.name.upper())
        size += len(param.name) + max(len(value) for value in param.values)
    if size > MAX_PARAMS:
        raise LimitError(
            f"a job's parameters can take at most {format_size(MAX_PARAMS)}; pass long values "
            "in a file, with --workdir"
        )


def must_succeed(spec: pb.JobSpec) -> list[int]:
    """The jobs that must complete before a job with this spec can start."""
    return [*spec.after, *(each.job_id for each in spec.inputs if each.job_id)]


def read_jobs(spec: pb.JobSpec) -> list[int]:
    """The jobs whose files a job with this spec gets."""
    return [i for i in (spec.resume_from, *(each.job_id for each in spec.inputs)) if i]


def named_jobs(spec: pb.JobSpec) -> list[int]:
    """Every job that a spec refers to."""
    return [*must_succeed(spec), *spec.after_any, *([spec.resume_from] if spec.resume_from else [])]
