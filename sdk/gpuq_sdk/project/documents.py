"""Reads users' text and YAML files, and makes errors that name the file and the line."""

import io
import json
from pathlib import Path
from typing import TYPE_CHECKING

from gpuq_sdk.contract.units import MIB, format_size
from gpuq_sdk.errors import InvalidArgumentError, LimitError

if TYPE_CHECKING:
    from yaml import Node

MAX_SIZE = MIB
MAX_LOCK_SIZE = 32 * MIB


class LineError(InvalidArgumentError):
    """A fault in a user's file. Its message already names the file and the line."""


def error_at(file: object, line: int, problem: object) -> LineError:
    return LineError(f"{file}, line {line}: {problem}")


def decode(content: bytes) -> str:
    """Text in UTF-8 or UTF-16, with or without a byte order mark, and with plain line ends."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()


def read_text(path: Path, what: str, most: int = MAX_SIZE) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read the {what} {path}: {error.strerror}; check the path"
        ) from None
    if len(content) > most:
        raise LimitError(f"the {what} {path} is over {format_size(most)}; check the path")
    return decode(content)


def line_of(node: "Node") -> int:
    return node.start_mark.line + 1


def yaml_mapping(text: str, file: object) -> dict[str, tuple[int, "Node"]]:
    """A YAML document's top-level values, each with its key's line.

    The values stay nodes, whose scalars are the text that was typed. So `no`, `1e-4`, `3.10` and
    `007` stay text, and the caller converts each to the type that its option needs.
    """
    import yaml

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        remedy = "indent with spaces, and put quotes around text that has : # { [ or * in it"
        raise error_at(file, mark.line + 1 if mark else 1, f"{error.problem}; {remedy}") from None
    except (yaml.YAMLError, RecursionError):
        raise InvalidArgumentError(f"{file} is not a YAML file; check the path") from None
    if root is None:
        raise InvalidArgumentError(f"{file} is empty; check the path")
    return entries(root, file)


def entries(node: "Node", file: object) -> dict[str, tuple[int, "Node"]]:
    """A mapping's values, each with its key's line."""
    if node.id != "mapping":  # type: ignore[attr-defined]
        raise error_at(file, line_of(node), "expected lines like `name: value` here")
    found: dict[str, tuple[int, Node]] = {}
    for key, value in node.value:
        name = scalar(key, file)
        if name in found:
            raise error_at(file, line_of(key), f"{name[:40]} is given twice; keep one")
        found[name] = line_of(key), value
    return found


def is_scalar(node: "Node") -> bool:
    return isinstance(node.value, str)


def is_blank(node: "Node") -> bool:
    """Whether the value is empty, as in `name:` or `name: null`."""
    return node.tag.endswith(":null")


def scalar(node: "Node", file: object) -> str:
    if not is_scalar(node):
        problem = "expected a single value; put quotes around one that has { [ or : in it"
        raise error_at(file, line_of(node), problem)
    return str(node.value)


def items(node: "Node") -> list["Node"]:
    """A list's items. Any other value stands for a list of one."""
    if is_blank(node):
        return []
    return list(node.value) if node.id == "sequence" else [node]  # type: ignore[attr-defined]
