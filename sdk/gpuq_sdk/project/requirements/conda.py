"""Reads a conda environment.yml."""

import re
from difflib import get_close_matches
from typing import TYPE_CHECKING

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project import documents
from gpuq_sdk.project.documents import error_at, items, line_of, scalar
from gpuq_sdk.project.requirements import pip_list
from gpuq_sdk.project.requirements.model import Requirements

if TYPE_CHECKING:
    from yaml import Node

DEFAULT_CHANNEL = "conda-forge"
_KEYS = ("name", "channels", "dependencies", "variables", "prefix")
_FROM_DEFAULTS = re.compile(r"^(defaults|main|pkgs/main)(/[\w-]+)?::")
_SUBDIR = re.compile(r"/(noarch|linux-\w+)$")


def read(found: Requirements) -> None:
    file = found.path
    entries = documents.yaml_mapping(found.text, file)
    for key, (line, _) in entries.items():
        # conda ignores unknown keys, so only a near miss of a known key is refused, as a typo.
        if key not in _KEYS and (near := get_close_matches(key.lower(), _KEYS, 1, 0.8)):
            raise error_at(file, line, f"there is no key {key[:40]!r}; did you mean {near[0]}?")
    if "dependencies" not in entries:
        raise InvalidArgumentError(
            f"{file} has no `dependencies`, so it is no conda environment; check the path"
        )
    channels = items(entries["channels"][1]) if "channels" in entries else []
    found.channels = _channels([scalar(each, file) for each in channels])
    if "variables" in entries and not documents.is_blank(entries["variables"][1]):
        variables = documents.entries(entries["variables"][1], file)
        found.variables = {name: scalar(value, file) for name, (_, value) in variables.items()}
    for node in items(entries["dependencies"][1]):
        if documents.is_scalar(node):
            found.conda_specs.append(_checked_spec(node, file))
        else:
            _read_pip_section(found, node)
    # A package can name its own channel, which the file need not list.
    named = (_SUBDIR.sub("", each.partition("::")[0]) for each in found.conda_specs if "::" in each)
    found.channels = list(dict.fromkeys([*found.channels, *named]))
    with_builds = sum(
        re.fullmatch(r"[^=<> ]+=[^=]+=[^=]+", e) is not None for e in found.conda_specs
    )
    found.is_export = "prefix" in entries or with_builds > len(found.conda_specs) / 2


def _channels(names: list[str]) -> list[str]:
    """Returns the channels to use. `defaults` means conda-forge, and `nodefaults` leaves it out."""
    names = [*names, "defaults"] if "nodefaults" not in names else names
    chosen = (DEFAULT_CHANNEL if name == "defaults" else name for name in names)
    return [name for name in dict.fromkeys(chosen) if name != "nodefaults"] or [DEFAULT_CHANNEL]


def _checked_spec(node: "Node", file: str) -> str:
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    try:
        MatchSpec(spec := scalar(node, file))
    except InvalidMatchSpecError:
        problem = (
            f"{spec[:80]!r} is not a conda package; write it like numpy=2.1, or put it under pip:"
        )
        raise error_at(file, line_of(node), problem) from None
    return _FROM_DEFAULTS.sub(f"{DEFAULT_CHANNEL}::", spec)


def _read_pip_section(found: Requirements, node: "Node") -> None:
    section = documents.entries(node, found.path)
    if list(section) != ["pip"]:
        problem = "only `pip:` can have a list of its own; write a package like numpy=2.1"
        raise error_at(found.path, line_of(node), problem)
    lines = [(line_of(each), scalar(each, found.path)) for each in items(section["pip"][1])]
    pip_list.read(found, found.path, lines, start=found.folder)
    found.listing += "".join(f"{line}\n" for _, line in lines)
