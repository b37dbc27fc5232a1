"""Turns the body of POST /jobs into a submit request. It names no file of this machine."""

import json
from collections.abc import AsyncIterator, Callable
from difflib import get_close_matches
from typing import Any, cast

from aiohttp import web

from gpuq_coordinator.rules.specs import MAX_SECONDS
from gpuq_coordinator.rules.submit import MAX_JOBS_PER_SUBMIT
from gpuq_coordinator.web import exchange
from gpuq_sdk import submission
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.selection import one_id, utf8
from gpuq_sdk.units import MIB, format_size
from gpuq_sdk.v1.job_pb2 import Script
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest

MAX_BODY = 2 * MIB
MAX_FIELDS = 1000

_Kind = tuple[str, Callable[[Any], bool]]


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _within(least: int, most: float, *types: type) -> Callable[[Any], bool]:
    """Text, if it is among the types, is left to the SDK's parsers."""
    return lambda value: type(value) in types and (type(value) is str or least <= value <= most)


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and all(map(fits, value))


def _object_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is dict and all(map(fits, value.values()))


def _is_values(value: Any) -> bool:
    return type(value) is str or _list_of(_is(str, int, float))(value)


def _is_source(value: Any) -> bool:
    return value is True or type(value) is int or (type(value) is str and value.startswith("job:"))


def _is_ids(value: Any) -> bool:
    return _is(int, str)(value) or _list_of(_is(int, str))(value)


_IS_DURATION = _within(0, MAX_SECONDS, str, int, float)
_KINDS: dict[str, _Kind] = {
    "name script script_name requirements": ("text", _is(str)),
    "dataset_ref worker request_id git_commit": ("text", _is(str)),
    "command classes": ("a list of texts", _list_of(_is(str))),
    "gpus retries max_parallel": ("a whole number from 0 to a million", _within(0, 10**6, int)),
    "priority": ("a whole number within a billion of 0", _within(-(10**9), 10**9, int)),
    "resume_from": ("a job's id", _within(1, 10**12, int)),
    "time_limit grace checkpoint_every lost_after": ('seconds, or text like "5m"', _IS_DURATION),
    "vram ram disk": ('bytes, or text like "24G"', _within(0, 2**63, str, int)),
    "preemptible no_requeue no_overlap chain dry_run": ("true or false", _is(bool)),
    "dataset workdir": ("true, for one that you upload next", _is(bool)),
    "env secrets": ("an object of texts", _object_of(_is(str))),
    "after after_any each": ('job ids, like [7, "12-19"]', _is_ids),
    "params": ('an object like {"seed": "0..4", "lr": [0.1, 0.01]}', _object_of(_is_values)),
    "inputs": ('an object like {"data": true, "model": "job:7"}', _object_of(_is_source)),
}
OPTIONS = {name: kind for names, kind in _KINDS.items() for name in names.split()}


async def read(request: web.Request) -> SubmitJobRequest:
    room = MAX_BODY

    async def whole(parts: AsyncIterator[bytes]) -> bytes:
        nonlocal room
        found = bytearray()
        async for part in parts:
            if (room := room - len(part)) < 0:
                raise LimitError(
                    f'the body is over {format_size(MAX_BODY)}; submit with "dataset": true, '
                    "and send large files to /jobs/ID/upload"
                )
            found += part
        return bytes(found)

    if request.content_type != "multipart/form-data":
        return _build(_options(await whole(exchange.body(request))), [])
    options: dict[str, Any] = {}
    scripts, fields = [], 0
    async for name, file_name, content in exchange.form(request):
        if (fields := fields + 1) > MAX_FIELDS:
            raise LimitError(f"the form has over {MAX_FIELDS:,} fields; submit in several goes")
        if name == "options":
            options |= _options(await whole(content))
        elif name == "script":
            scripts.append(Script(name=utf8(file_name or "job"), content=await whole(content)))
        else:
            raise InvalidArgumentError(
                f"there is no field {name[:40]!r}; give -F script=@FILE, and the rest as JSON, "
                "like -F 'options={\"gpus\": 1}'"
            )
    return _build(options, scripts)


def _options(text: bytes) -> dict[str, Any]:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        given = error
    if not isinstance(given, dict):
        why = f"not JSON ({str(given)[:100]})" if isinstance(given, Exception) else "no JSON object"
        raise InvalidArgumentError(
            f'the options are {why}; send one like {{"command": ["nvidia-smi"]}}, or a script '
            "with -F script=@FILE"
        )
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        if name not in OPTIONS:
            near = get_close_matches(name[:40], OPTIONS, 1)
            hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(sorted(OPTIONS))}"
            raise InvalidArgumentError(f"there is no option {name[:40]!r}; {hint}")
        description, fits = OPTIONS[name]
        if not fits(value):
            raise InvalidArgumentError(f"{name} must be {description}")
    return options


def _build(options: dict[str, Any], scripts: list[Script]) -> SubmitJobRequest:
    # To the SDK these are paths, so they must never reach it.
    inputs, requirements = options.pop("inputs", {}), options.pop("requirements", "")
    workdir, dataset = options.pop("workdir", False), options.pop("dataset", False)
    name = utf8(options.pop("script_name", "job"))
    if "script" in options:
        scripts.append(Script(name=name, content=utf8(options.pop("script")).encode()))
    _check_grid(options.get("params", {}))
    command = options.pop("command", [])
    request, _ = submission.build(command, (), cast(submission.SweepOptions, options))
    request.scripts.extend(sorted(scripts, key=lambda each: submission.natural_order(each.name)))
    request.spec.workdir, request.spec.requirements = workdir, utf8(requirements)
    for name, source in [*inputs.items(), *[("dataset", True)] * dataset]:
        job_id = 0 if source is True else one_id(str(source).removeprefix("job:"))
        if source is not True and not job_id:
            raise InvalidArgumentError(f'the input {name[:40]!r} must name a job, like "job:7"')
        request.spec.inputs.add(name=utf8(name), job_id=job_id)
    return request


def _check_grid(params: dict[str, Any]) -> None:
    """Before the ranges are spelled out, since a short body can hold thousands of them."""
    count = 1
    for name, values in params.items():
        count *= (
            len(submission.param_values(name, values) if isinstance(values, str) else values) or 1
        )
        if count > MAX_JOBS_PER_SUBMIT:
            raise LimitError(
                f"params would make over {MAX_JOBS_PER_SUBMIT:,} jobs, the limit for a submit; "
                "use a smaller grid"
            )
