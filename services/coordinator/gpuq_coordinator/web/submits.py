"""Turns the body of POST /jobs into a submit request, without reading any local file."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import msgspec
from aiohttp import web

from gpuq_coordinator.web import exchange
from gpuq_sdk.contract import request as requests
from gpuq_sdk.contract import values
from gpuq_sdk.contract.options import TABLE
from gpuq_sdk.contract.selection import utf8
from gpuq_sdk.contract.units import MIB, format_size
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, LimitError
from gpuq_sdk.project import documents, env_file
from gpuq_sdk.v1.job_pb2 import Script
from gpuq_sdk.v1.job_service_pb2 import RerunJobRequest, SubmitJobRequest

MAX_BODY = 2 * MIB
MAX_FIELDS = 1000

OPTIONS = {name: option.type for name, option in TABLE.items()} | {
    "command": values.NAMES,
    "script": values.TEXT,
    "script_name": values.TEXT,
    "requirements_file": values.TEXT,
}
"""The submit options, plus the fields that replace the command line's arguments and files."""
_FIELDS = {option.flag: name for name, option in TABLE.items() if option.flag}
_FIELDS |= {"--fresh": "fresh", "--checkpoint": "checkpoint", "--since": "since"}
# A flag stays as it is in a command between backticks, and in the user's own text between quotes.
_FLAG = re.compile(r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|(?<![\w=-])--[a-z][a-z-]*| after --$""")


def with_fields(message: str) -> str:
    """Rewords a message for HTTP callers, who set fields and know no flags."""

    def reword(match: re.Match[str]) -> str:
        if match[0] in _FIELDS:
            return f'"{_FIELDS[match[0]]}"'
        return "" if match[0] == " after --" else match[0]

    return _FLAG.sub(reword, message)


@contextmanager
def naming_fields() -> Iterator[None]:
    try:
        yield
    except GpuqError as error:
        error.args = (with_fields(str(error)),)
        raise


async def read(request: web.Request) -> SubmitJobRequest:
    return _build(*await _read_body(request))


async def read_rerun(request: web.Request) -> RerunJobRequest:
    options, scripts = await _read_body(request) if request.body_exists else ({}, [])
    return requests.rerun(exchange.job_id(request), _build(options, scripts), options)


async def _read_body(request: web.Request) -> tuple[dict[str, Any], list[Script]]:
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
        return _options(await whole(exchange.body(request))), []
    options: dict[str, Any] = {}
    scripts = []
    fields = 0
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
    return options, scripts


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
        try:
            msgspec.convert(value, OPTIONS[name].json_type)
        except msgspec.ValidationError:
            raise InvalidArgumentError(f"{name} must be {OPTIONS[name].description}") from None
    return options


def _build(options: dict[str, Any], scripts: list[Script]) -> SubmitJobRequest:
    given = {name: value for name, value in options.items() if name in TABLE}
    # The coordinator's own environment must never fill in a ${NAME}.
    variables = env_file.parse(
        documents.decode(utf8(options.get("env_file", "")).encode()), "env_file", {}
    )
    plain = {
        name: value for name, value in variables.items() if name not in options.get("secrets", {})
    }
    request = requests.build(
        options.get("command", []), given | {"env": plain | options.get("env", {})}
    )
    if "script" in options:
        name = utf8(options.get("script_name", "job"))
        scripts.append(Script(name=name, content=utf8(options["script"]).encode()))
    request.scripts.extend(sorted(scripts, key=lambda each: requests.natural_order(each.name)))
    spec = request.spec
    spec.workdir = options.get("workdir", False)
    spec.requirements = utf8(options.get("requirements", ""))
    spec.requirements_file = utf8(options.get("requirements_file", ""))
    sources = list(options.get("inputs", {}).items())
    if options.get("dataset"):
        sources.append(("dataset", options["dataset"]))
    for name, source in sources:
        if requests.add_input(spec, name, source) and source is not True:
            raise InvalidArgumentError(f"inputs must be {values.INPUTS.description}")
    return request
