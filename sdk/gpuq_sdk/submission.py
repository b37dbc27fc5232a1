"""Builds a submit request from what a user gives."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from gpuq_sdk.contract import WORKDIR
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.selection import Ids, id_list, utf8
from gpuq_sdk.units import KIB, format_size, parse_duration, parse_size
from gpuq_sdk.v1.job_pb2 import JobSpec, Script
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest

PathLike = str | os.PathLike[str]
Duration = str | float
Size = str | int
MAX_INLINE = 256 * KIB
MAX_VALUES = 100_000
_LOCAL_REQUIREMENT = re.compile(r"^\s*(-r|-c|-e\s+\.|--requirement|--constraint|\.).*", re.M)


class Options(TypedDict, total=False):
    """The flags of `gpuqctl submit`. Durations are seconds or text, sizes bytes or text."""

    name: str
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    workdir: PathLike
    requirements: PathLike
    inputs: Mapping[str, PathLike | int]
    """A path, or another job: its id, or "job:ID"."""
    dataset: PathLike
    dataset_ref: str
    resume_from: int
    gpus: int
    vram: Size
    ram: Size
    disk: Size
    classes: Sequence[str]
    worker: str
    after: Ids
    after_any: Ids
    priority: int
    preemptible: bool
    retries: int
    time_limit: Duration
    grace: Duration
    checkpoint_every: Duration
    """Or "off"."""
    lost_after: Duration
    no_requeue: bool
    no_overlap: bool
    request_id: str
    git_commit: str


class SweepOptions(Options, total=False):
    params: Mapping[str, str | Iterable[object]]
    """For each name its values, or text such as "0..4" or "a,b,c"."""
    each: Ids
    chain: bool
    max_parallel: int
    dry_run: bool


def build(
    command: Sequence[str], scripts: Sequence[PathLike], options: SweepOptions
) -> tuple[SubmitJobRequest, dict[str, Path]]:
    """The request, and the local paths to upload, by input name."""
    if isinstance(scripts, str | os.PathLike):
        raise InvalidArgumentError('scripts is a list, like ["train.py"]')
    for name in ("env", "secrets", "inputs", "params"):
        if not isinstance(options.get(name, {}), Mapping):
            raise InvalidArgumentError(f"{name} is a mapping from names to values")
    if isinstance(command, str):
        raise InvalidArgumentError('a command is a list of arguments, like ["python", "train.py"]')
    if unknown := options.keys() - SweepOptions.__optional_keys__:
        raise InvalidArgumentError(f"there is no submit option {min(unknown)}")
    try:
        request = SubmitJobRequest(
            spec=_spec(command, options),
            request_id=utf8(options.get("request_id") or os.urandom(16).hex()),
            request_id_is_random=not options.get("request_id"),
            each=id_list(options.get("each", ())),
            chain=options.get("chain", False),
            max_parallel=options.get("max_parallel", 0),
            dry_run=options.get("dry_run", False),
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"an option has the wrong type or size ({error})") from None
    for name, values in options.get("params", {}).items():
        listed = param_values(name, values) if isinstance(values, str) else map(str, values)
        request.params.add(name=utf8(name), values=map(utf8, listed))
    uploads = _add_inputs(request.spec, options)
    ordered = sorted(map(Path, scripts), key=natural_order)
    request.scripts.extend(_script(path, uploads.get(WORKDIR)) for path in ordered)
    return request, uploads


def param_values(name: str, text: str) -> list[str]:
    """`a,b,c`, with `0..9` for the whole numbers between, both included."""
    values: list[str] = []
    for item in (item.strip() for item in text.split(",")):
        span = re.fullmatch(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})", item)
        start, dots, end = item.partition("..")
        looks_like_range = (
            dots and item != ".." and re.fullmatch(r"[-\d.e]*,[-\w.]*", f"{start},{end}")
        )
        if span and int(span[1]) <= int(span[2]):
            first, last = int(span[1]), int(span[2])
            if len(values) + last - first >= MAX_VALUES:
                raise LimitError(
                    f"--param {name} has {last - first + 1:,} values, and the limit is "
                    f"{MAX_VALUES:,} jobs a submit; use a smaller range"
                )
            width = len(span[1]) if re.match(r"0\d", span[1]) else 0
            values += (f"{number:0{width}}" for number in range(first, last + 1))
        elif not item or looks_like_range:
            raise InvalidArgumentError(
                f"--param {name[:40]}={text[:200]} is malformed; list values like a,b,c, or give a rising "
                "range of whole numbers like 0..9"
            )
        else:
            values.append(item)
    return values


def _spec(command: Sequence[str], options: SweepOptions) -> JobSpec:
    classes = options.get("classes", ())
    spec = JobSpec(
        name=utf8(options.get("name", "")),
        command=[utf8(str(argument)) for argument in command],
        env={utf8(name): utf8(str(value)) for name, value in options.get("env", {}).items()},
        dataset_ref=utf8(options.get("dataset_ref", "")),
        resume_from=options.get("resume_from", 0),
        gpus=options.get("gpus", 0),
        vram_bytes=parse_size(options.get("vram", 0)),
        ram_bytes=parse_size(options.get("ram", 0)),
        disk_bytes=parse_size(options.get("disk", 0)),
        classes=[classes] if isinstance(classes, str) else map(utf8, classes),
        target=utf8(options.get("worker", "")),
        after=id_list(options.get("after", ())),
        after_any=id_list(options.get("after_any", ())),
        priority=options.get("priority", 0),
        preemptible=options.get("preemptible", False),
        retries=options.get("retries", 0),
        time_limit_seconds=parse_duration(options.get("time_limit", 0)),
        lost_after_seconds=parse_duration(options.get("lost_after", 0)),
        no_requeue=options.get("no_requeue", False),
        no_overlap=options.get("no_overlap", False),
        git_commit=options.get("git_commit", ""),
    )
    for name, value in options.get("secrets", {}).items():
        if value.encode(errors="replace").decode() != value:
            raise InvalidArgumentError(f"the secret {name} is not valid UTF-8; encode it as base64")
        spec.secrets[utf8(name)] = value
    if "grace" in options:
        spec.grace_seconds = parse_duration(options["grace"])
    if "checkpoint_every" in options:
        spec.checkpoint_every_seconds = parse_interval(options["checkpoint_every"])
    if "requirements" in options:
        spec.requirements = _requirements(Path(options["requirements"]))
    return spec


def parse_interval(value: Duration) -> float:
    """A duration, or `off`, which is 0. A typed 0 could mean "never" or "always", so is refused."""
    if isinstance(value, str) and value.strip().lower() == "off":
        return 0
    if seconds := parse_duration(value):
        return seconds
    raise InvalidArgumentError("the time between checkpoints must be more than 0, or `off`")


def _add_inputs(spec: JobSpec, options: SweepOptions) -> dict[str, Path]:
    sources = list(options.get("inputs", {}).items())
    if "dataset" in options:
        sources.append(("dataset", options["dataset"]))
    uploads = {}
    for name, source in sources:
        if isinstance(source, int) or str(source).startswith("job:"):
            ids = id_list(str(source).removeprefix("job:"))
            if len(ids) != 1 or not ids[0]:
                raise InvalidArgumentError(f"the input {name} must name one job, like job:7")
            spec.inputs.add(name=utf8(name), job_id=ids[0])
        else:
            spec.inputs.add(name=utf8(name))
            uploads[name] = _existing(f"the input {name}", source)
    if "workdir" in options:
        spec.workdir = True
        uploads[WORKDIR] = _existing("the workdir", options["workdir"])
        if not uploads[WORKDIR].is_dir():
            raise InvalidArgumentError(f"--workdir {options['workdir']} is a file; give its folder")
    return uploads


def _existing(what: str, given: PathLike) -> Path:
    path = Path(given).expanduser()
    if not str(given) or not (path.is_file() or path.is_dir()):
        raise InvalidArgumentError(f"{what}: there is no file or folder {given}; check the path")
    return path.resolve()


def natural_order(path: PathLike) -> tuple[list[object], str]:
    """So that 2_train.sh comes before 10_eval.sh."""
    parts = re.split(r"([0-9]+)", Path(path).name[:255])
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _read(what: str, path: Path, hint: str) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_INLINE + 1)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read the {what} {path}: {error.strerror}; {hint}"
        ) from None
    if len(content) > MAX_INLINE:
        raise LimitError(
            f"the {what} {path} is over the limit of {format_size(MAX_INLINE)} for a job's spec; "
            "send it with --workdir and run it as a command"
        )
    return content


def _script(path: Path, workdir: Path | None) -> Script:
    hint = "check the path, or put a command after --, like `gpuqctl submit -- python train.py`"
    content, whole = _read("script", path, hint), path.absolute().parent.resolve() / path.name
    # Inside the workdir it keeps its place, so that it finds the files beside it.
    inside = workdir is not None and whole.is_relative_to(workdir)
    name = whole.relative_to(workdir).as_posix() if workdir and inside else path.name
    return Script(name=os.fsencode(name).decode(errors="replace"), content=content)


def _requirements(path: Path) -> str:
    content = _read("requirements file", path, "check the path")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines()
    text = "\n".join(lines) + "\n"
    if local := _LOCAL_REQUIREMENT.search(text):
        raise InvalidArgumentError(
            f"{path} refers to another local file ({local[0].strip()}), which would not travel; "
            "flatten it with `uv pip compile`, and send your own code with --workdir"
        )
    return text
