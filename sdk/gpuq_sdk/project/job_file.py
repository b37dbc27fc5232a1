"""Reads a job file: a submit's command and options, kept as YAML."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuq_sdk.contract import values
from gpuq_sdk.contract.limits import MAX_SPEC, VARIABLE_NAME
from gpuq_sdk.contract.options import TABLE, PathLike
from gpuq_sdk.contract.sources import is_url
from gpuq_sdk.contract.values import Shape
from gpuq_sdk.errors import GpuqError, InvalidArgumentError
from gpuq_sdk.project import documents
from gpuq_sdk.project.documents import error_at, scalar

if TYPE_CHECKING:
    from yaml import Node

_OPTIONS = {option.flag.removeprefix("--"): name for name, option in TABLE.items() if option.flag}
_OTHER_KEYS = ("command", "script", "args", "wait", "follow")
_SHELL_WORD = re.compile(r"\|\|?|&&?|;|\d?>>?.*|<")


@dataclass
class JobFile:
    """What a job file asks for."""

    command: list[str] = field(default_factory=list)
    """The command, or the arguments of the scripts if there are any."""
    scripts: list[PathLike] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """The options, by their names in the SDK."""
    wait: bool = False
    follow: bool = False

    def overridden(
        self, command: Sequence[str], scripts: Sequence[PathLike], options: Mapping[str, Any]
    ) -> "JobFile":
        """This file with what was given beside it. Maps and secrets are merged by name."""
        merged = dict(self.options)
        for given, rival in (("classes", "worker"), ("worker", "classes")):
            if options.get(given):
                merged.pop(rival, None)
        for name, value in options.items():
            if name == "secrets" and name in merged:
                value = _by_name(merged[name]) | _by_name(value)
            elif isinstance(value, Mapping):
                value = {**merged.get(name, {}), **value}
            if value is not None:
                merged[name] = value
        if command and command[0].startswith("-") and not (scripts or self.scripts):
            # No program's name starts with a dash, so these words are extra arguments.
            command = [*self.command, *command]
        keeps_command = not command and not (scripts and not self.scripts)
        return JobFile(
            self.command if keeps_command else list(command),
            list(scripts or self.scripts),
            merged,
            self.wait,
            self.follow,
        )


def read(file: PathLike) -> JobFile:
    path = Path(file).expanduser()
    job = JobFile()
    entries = documents.yaml_mapping(documents.read_text(path, "job file", MAX_SPEC), path)
    lines: dict[str, int] = {}
    for typed, (line, node) in entries.items():
        key = typed.removeprefix("--").replace("_", "-")
        if key not in _OPTIONS and key not in _OTHER_KEYS:
            raise error_at(path, line, _unknown(typed))
        if key in lines:
            raise error_at(path, line, f"{key} is given twice; keep one")
        if not documents.is_blank(node):
            lines[key] = line
            _read_entry(job, key, node, path)
    if "command" in lines and ("script" in lines or "args" in lines):
        problem = "give either `command`, or `script` with `args`, but not both"
        raise error_at(path, lines["command"], problem)
    if "args" in lines and "script" not in lines:
        problem = "`args` belong to a `script`; add one, or use `command`"
        raise error_at(path, lines["args"], problem)
    return job


def _read_entry(job: JobFile, key: str, node: "Node", file: Path) -> None:
    try:
        if key in ("command", "args"):
            job.command = _arguments(_texts(node, file))
        elif key == "script":
            job.scripts = [_beside(file, scalar(each, file)) for each in documents.items(node)]
        elif key in ("wait", "follow"):
            setattr(job, key, values.SWITCH.parse(scalar(node, file)))
        else:
            job.options[_OPTIONS[key]] = _option(TABLE[_OPTIONS[key]].type, node, file)
    except documents.LineError:
        raise
    except GpuqError as error:
        raise error_at(file, documents.line_of(node), f"{key}: {error}") from None


def _option(kind: values.ValueType, node: "Node", file: Path) -> Any:
    """The option's value as the SDK takes it, once it is known to be good."""
    if kind.shape is Shape.MAP:
        return _map(kind, node, file)
    if kind is values.SECRETS:
        if any(not documents.is_scalar(each) for each in documents.items(node)):
            raise InvalidArgumentError("list only the names, so that no value stands in this file")
        return [_variable_name(scalar(each, file)) for each in documents.items(node)]
    if kind in values.LOCAL:
        text = scalar(node, file)
        return text if is_url(text) else _beside(file, text)
    several = kind.shape is Shape.LIST or kind is values.ARGUMENTS
    value = _texts(node, file) if several else scalar(node, file)
    parsed = kind.parse(value)
    return parsed if kind.shape is Shape.SWITCH else value


def _map(kind: values.ValueType, node: "Node", file: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, (line, value) in documents.entries(node, file).items():
        given: Any = _texts(value, file) if kind is values.PARAMS else _text(value, file)
        try:
            if kind is not values.INPUTS:
                kind.parse({name if kind is values.PATTERNS else _variable_name(name): given})
            elif not (str(given).startswith("job:") or is_url(given)):
                given = _beside(file, str(given))
        except GpuqError as error:
            raise error_at(file, line, error) from None
        found[name] = given
    return found


def _texts(node: "Node", file: Path) -> str | list[str]:
    """One text, or a list of them, as it was written."""
    if _is_placeholder(node) or documents.is_scalar(node):
        return _text(node, file)
    return [_text(each, file) for each in documents.items(node)]


def _text(node: "Node", file: Path) -> str:
    if _is_placeholder(node):
        return f"{{{node.value[0][0].value}}}"
    return scalar(node, file)


def _is_placeholder(node: "Node") -> bool:
    """Whether the node is an unquoted {seed}, which YAML reads as a mapping with one empty key."""
    if node.id != "mapping" or len(node.value) != 1:  # type: ignore[attr-defined]
        return False
    key, value = node.value[0]
    return bool(node.flow_style) and documents.is_scalar(key) and value.value == ""  # type: ignore[attr-defined]


def _arguments(given: str | list[str]) -> list[str]:
    words = values.split_arguments(given)
    if isinstance(given, str):
        several_lines = "\n" in given.replace("\\\n", "").strip()
        if several_lines or "$" in given or any(map(_SHELL_WORD.fullmatch, words)):
            raise InvalidArgumentError(
                'it runs with no shell; for pipes, variables or several lines write [bash, -c, "..."]'
            )
        return values.split_arguments(given.replace("\\\n", ""))
    return words


def _variable_name(name: str) -> str:
    if not VARIABLE_NAME.fullmatch(name):
        raise InvalidArgumentError("a name here can have only letters, digits and _")
    return name


def _beside(file: Path, text: str) -> Path:
    path = file.parent / os.path.expanduser(text)
    if not text or not os.path.exists(path):
        raise InvalidArgumentError(
            f"there is no file or folder {path}; paths are relative to the job file"
        )
    return path


def _by_name(secrets: Mapping[str, str] | Sequence[str]) -> dict[str, str | None]:
    return dict(secrets) if isinstance(secrets, Mapping) else dict.fromkeys(secrets)


def _unknown(key: str) -> str:
    if key in ("channels", "dependencies"):
        return f"there is no key {key!r}; if this is a conda environment, give it to --requirements"
    known = [*_OPTIONS, *_OTHER_KEYS]
    if near := get_close_matches(key[:40].lower(), known, 1, 0.5):
        return f"there is no key {key[:40]!r}; did you mean {near[0]}?"
    return f"there is no key {key[:40]!r}; the keys are the long options of `gpuqctl submit`"
