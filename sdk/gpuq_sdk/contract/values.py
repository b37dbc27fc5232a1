"""The types of value that submit options take, and how each is read.

Each parser takes a value from Python or JSON, or the text typed for it on a command line or in a
job file, and returns what the request carries. Its errors say what is wrong but not where: the
caller adds the flag, the field or the line.
"""

import operator
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from gpuq_sdk.contract.machines.cuda import parse_version
from gpuq_sdk.contract.machines.images import parse_image
from gpuq_sdk.contract.patterns import compile_pattern
from gpuq_sdk.contract.selection import id_list, utf8
from gpuq_sdk.contract.units import parse_dollars, parse_duration, parse_size
from gpuq_sdk.errors import InvalidArgumentError, LimitError

MAX_VALUES = 100_000
MAX_WILDCARDS = 8
# A quote opens only where no word has begun, so that an apostrophe opens none.
_PARAM_MARK = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|[][(){},]""")
STOP_SIGNALS = ("TERM", "INT", "USR1", "USR2", "HUP", "QUIT", "ALRM", "URG", "XCPU")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Shape(Enum):
    """How an option is written on the command line."""

    ONE = auto()
    SWITCH = auto()
    LIST = auto()
    """Its flag may be repeated."""
    MAP = auto()
    """Its flag may be repeated, each time with NAME=VALUE."""


@dataclass(frozen=True)
class ValueType:
    """How the values of one type are read and described."""

    parse: Callable[[Any], Any]
    json_type: Any
    """Its type in the body of an HTTP request."""
    description: str
    """That type in words."""
    shape: Shape = Shape.ONE


def whole_number(least: int, most: int) -> ValueType:
    description = f"a whole number from {least:,} to {most:,}"

    def parse(value: Any) -> int:
        with suppress(TypeError, ValueError):
            number = int(value) if isinstance(value, str) else operator.index(value)
            if least <= number <= most:
                return number
        raise InvalidArgumentError(f"{str(value)[:40]!r} is not {description}")

    return ValueType(parse, int, description)


def parse_interval(value: str | float) -> float | None:
    """A duration, 0 for `off`, or None for `auto`. A typed 0 is refused, as it could mean never or always."""
    if (word := str(value).strip().lower()) in ("off", "auto"):
        return 0 if word == "off" else None
    if seconds := parse_duration(value):
        return seconds
    raise InvalidArgumentError("the time between checkpoints must be more than 0, `auto` or `off`")


def parse_stop_signal(value: str) -> str:
    """The signal's name without SIG, or "" for the default."""
    name = value.strip().upper().removeprefix("SIG") or "TERM"
    if name not in STOP_SIGNALS:
        raise InvalidArgumentError(
            f"{value[:40]!r} is not a signal that can stop a job; use one of {', '.join(STOP_SIGNALS)}"
        )
    return "" if name == "TERM" else name


def parse_saved_path(value: str | os.PathLike[str]) -> str:
    """The path or glob relative to the job's folder, in its shortest form."""
    text = utf8(os.fspath(value))
    path = posixpath.normpath(text)
    if not text or "\0" in text or len(text) > 1024:
        raise InvalidArgumentError("a saved path must be a folder, file or glob, such as out")
    if text.startswith(("/", "~")) or ".." in text.split("/"):
        raise InvalidArgumentError(
            f"{text[:200]} is not inside the job's folder; have the job write to a relative path "
            "such as out, and save that"
        )
    if path.partition("/")[0] == "input":
        raise InvalidArgumentError(
            f"{text[:200]} is in input/, which is read-only; have the job write to another folder"
        )
    return path


def is_ignore_pattern(line: str) -> bool:
    """Whether a line of a gitignore file names files. Git skips a malformed one, but pathspec raises."""
    from pathspec import GitIgnoreSpec

    try:
        return any(each.include is not None for each in GitIgnoreSpec.from_lines([line]).patterns)
    except (ValueError, re.error):
        return False


def parse_excluded(value: str | os.PathLike[str]) -> str:
    """One line of a gitignore file, whose folder is the job's."""
    text = utf8(os.fspath(value))
    # gitignore has no ./ and would match nothing, though a shell's completion writes one.
    pattern = re.sub(r"^(!?)(\./+)+", r"\1/", text)
    if len(text) > 1024 or text.count("*") > MAX_WILDCARDS:
        raise LimitError(
            f"a pattern can have at most 1,024 characters and {MAX_WILDCARDS} stars; shorten it"
        )
    if text.lstrip("!").startswith("~/") or ".." in text.lstrip("!").split("/"):
        raise InvalidArgumentError(
            f"{text[:200]} is not inside the job's folder; give a pattern such as data/ or '*.tmp'"
        )
    if not (text.isprintable() and is_ignore_pattern(pattern)) or pattern.strip("!/") in ("", "."):
        raise InvalidArgumentError(
            f"{text[:200]!r} names no file in gitignore's syntax; give a pattern such as data/ or '*.tmp'"
        )
    return pattern


def _split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets and quotes. One that is never closed is plain text."""
    items = []
    start = 0
    depth = 0
    for mark in _PARAM_MARK.finditer(text):
        if mark[0] in "([{":
            depth += 1
        elif mark[0] in ")]}":
            depth = max(depth - 1, 0)
        elif mark[0] == "," and not depth:
            items.append(text[start : mark.start()])
            start = mark.end()
    return [*items, *(text[start:].split(",") if depth else [text[start:]])]


def param_values(name: str, text: str) -> list[str]:
    """`a,b,c`, with `0..9` for the whole numbers between, both included."""
    values: list[str] = []
    for item in (item.strip() for item in _split_values(text)):
        span = re.fullmatch(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})", item)
        start, dots, end = item.partition("..")
        looks_like_range = (
            dots and item != ".." and re.fullmatch(r"[-\d.e]*,[-\w.]*", f"{start},{end}")
        )
        if span and int(span[1]) <= int(span[2]):
            first = int(span[1])
            last = int(span[2])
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


def split_arguments(value: str | Iterable[object]) -> list[str]:
    """Text is split as a shell would split it."""
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InvalidArgumentError(
            f"{str(value)[:200]!r} cannot be split into arguments ({error}); check its quotes"
        ) from None
    return [utf8(str(word)) for word in words]


def _switch(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if value.lower() not in _SWITCHES:
        raise InvalidArgumentError(f"{value[:40]!r} is neither true nor false")
    return _SWITCHES[value.lower()]


def _each(parse: Callable[[Any], str]) -> Callable[[Any], list[str]]:
    """Makes the parser of an option that takes a list, or a single item in place of one."""
    return lambda value: [
        parse(each) for each in ([value] if isinstance(value, str | os.PathLike) else value)
    ]


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArgumentError("it is a mapping from names to values")
    return value


def _variables(value: Any) -> dict[str, str]:
    return {utf8(name): utf8(str(each)) for name, each in _mapping(value).items()}


def _secrets(value: Any) -> dict[str, str | None]:
    """None stands for the user's stored secret."""
    for name, secret in _mapping(value).items():
        if secret is not None and secret.encode(errors="replace").decode() != secret:
            raise InvalidArgumentError(f"the secret {name} is not valid UTF-8; encode it as base64")
    return {utf8(name): secret for name, secret in value.items()}


def _patterns(value: Any) -> dict[str, str]:
    found = _variables(value)
    for name, pattern in found.items():
        compile_pattern(name, pattern)
    return found


def _params(value: Any) -> dict[str, list[str]]:
    grid = {}
    jobs = 1
    for name, given in _mapping(value).items():
        listed = param_values(name, given) if isinstance(given, str) else map(str, given)
        grid[utf8(name)] = [utf8(each) for each in listed]
        # Checked as it grows, since a short request can hold thousands of ranges.
        jobs *= len(grid[name]) or 1
        if jobs > MAX_VALUES:
            raise LimitError(
                f"the parameters would make at least {jobs:,} jobs, and the limit is {MAX_VALUES:,} "
                "a submit; use a smaller grid, or several submits"
            )
    return grid


TEXT = ValueType(utf8, str, "text")
SWITCH = ValueType(_switch, bool, "true or false", Shape.SWITCH)
COUNT = whole_number(0, 10**6)
JOB = whole_number(0, 10**12)
DURATION = ValueType(parse_duration, str | float, 'seconds, or text like "5m"')
INTERVAL = ValueType(parse_interval, str | float, 'seconds, or text like "5m", "auto" or "off"')
DOLLARS = ValueType(parse_dollars, str | float, "an amount in dollars")
CUDA = ValueType(parse_version, str | float, 'a version, like "12.4"')
SIZE = ValueType(parse_size, str | int, 'bytes, or text like "24G"')
SIGNAL = ValueType(parse_stop_signal, str, 'a signal\'s name, like "USR1"')
IMAGE = ValueType(parse_image, str, 'an image, like "python:3.12"')
ARGUMENTS = ValueType(split_arguments, str | list[str], "text to split, or a list of texts")
NAMES = ValueType(_each(utf8), list[str], "a list of texts", Shape.LIST)
SAVED_PATHS = ValueType(_each(parse_saved_path), list[str], "a list of texts", Shape.LIST)
EXCLUDED = ValueType(_each(parse_excluded), list[str], "a list of texts", Shape.LIST)
JOBS = ValueType(id_list, int | str | list[int | str], 'job ids, like [7, "12-19"]', Shape.LIST)
VARIABLES = ValueType(_variables, dict[str, str], "an object of texts", Shape.MAP)
PATTERNS = ValueType(
    _patterns, dict[str, str], 'an object like {"loss": "loss ([0-9.]+)"}', Shape.MAP
)
SECRETS = ValueType(
    _secrets, dict[str, str | None], "an object of texts, with null for a stored secret", Shape.LIST
)
PARAMS = ValueType(
    _params,
    dict[str, str | list[str | int | float]],
    'an object like {"seed": "0..4", "lr": [0.1, 0.01]}',
    Shape.MAP,
)

# These name files on the submitter's machine. Over HTTP, the body carries or announces the content.
UPLOAD = ValueType(os.fspath, bool, "true, for one that you upload next")
DATASET = ValueType(os.fspath, bool | str, "a URL, or true for one that you upload next")
FILE = ValueType(os.fspath, str, "the file's text")
INPUTS = ValueType(
    _mapping,
    dict[str, bool | int | str],
    'an object like {"data": true, "model": "job:7", "rows": "s3://lab/rows"}',
    Shape.MAP,
)
LOCAL = (UPLOAD, DATASET, FILE, INPUTS)
