"""Checks a pip requirements list, and finds the local files that it names."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement

from gpuq_sdk.project import documents
from gpuq_sdk.project.documents import error_at
from gpuq_sdk.project.requirements.model import Requirements

VARIABLE = re.compile(r"\$\{([A-Za-z0-9_]+)\}")
_OPTION = re.compile(r"(--[a-z-]+|-[a-zA-Z])[\s=]*(.*)")
_INCLUDES = ("-r", "--requirement", "-c", "--constraint")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "--no-index", "--trusted-host")
_OTHER_OPTIONS = (
    *_INDEX_OPTIONS,
    *("--no-binary", "--only-binary", "--prefer-binary", "--require-hashes", "--use-feature"),
    *("--pre", "--all-releases", "--only-final", "--pypi-url"),
)
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|git\+|/|\$\{", re.I)
_ARCHIVE = re.compile(r"\.(whl|zip|tar\.gz|tgz|tar\.bz2)$")


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that says something, with its number, joined with its continuations."""
    pending, first = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line)
        first = first if pending else number
        pending += line.removesuffix("\\")
        if not line.endswith("\\"):
            if pending.strip():
                yield first, pending.strip()
            pending = ""


def read(
    found: Requirements,
    file: str,
    lines: Iterable[tuple[int, str]],
    start: str,
    *,
    only_constrains: bool = False,
) -> None:
    """Reads a list. As in pip, an included list is relative to this one, and a project to `start`."""
    for number, line in lines:
        found.lines.append(line)
        where = f"{file}, line {number}"
        option = _OPTION.fullmatch(line)
        name, value = (_in_full(option[1]), option[2].strip("'\"")) if option else ("", line)
        if name in _INCLUDES:
            is_constraint = only_constrains or name in ("-c", "--constraint")
            _include(found, file, value, start, where, only_constrains=is_constraint)
        elif name in ("-f", "--find-links"):
            _find_links(found, file, value, start, where)
        elif name in ("", "-e", "--editable"):
            location = _location(value, editable=bool(name))
            if location.startswith("/"):
                found.absolute_paths[unquote(location)] = where
            elif location:
                location = found.refer_to_project(start, location, where)
            elif problem := _problem_with(value):
                raise error_at(file, number, problem)
            plain = re.split(r"\s+--", value)[0]
            if only_constrains:
                found.pins.append(plain)
            elif location.endswith(".whl"):
                found.ready_made.append(posixpath.join(".", location))
            elif not location and ("://" not in plain or ".whl" in plain):
                found.ready_made.append(plain)
        elif name not in _OTHER_OPTIONS:
            raise error_at(file, number, f"pip has no option {name} for a list; remove the line")
        elif name in _INDEX_OPTIONS:
            found.index_options.append(f"{name} {value}".strip())


def _in_full(option: str) -> str:
    """pip takes the start of an option's name, such as --extra-index, if only one starts so."""
    known = (*_INCLUDES, *_OTHER_OPTIONS, "--find-links", "--editable")
    fitting = [name for name in known if name.startswith(option)]
    return fitting[0] if len(fitting) == 1 else option


def _include(
    found: Requirements, file: str, reference: str, start: str, where: str, *, only_constrains: bool
) -> None:
    if _REMOTE.match(reference):
        return
    reference = reference.removeprefix("file:")
    known = {found.path, *found.inputs} & found.needed.keys()
    path = found.refer_to(posixpath.dirname(file), reference, where)
    if path not in known:
        text = documents.read_text(found.root / path, "requirements file")
        read(found, path, logical_lines(text), start, only_constrains=only_constrains)


def _find_links(found: Requirements, file: str, reference: str, start: str, where: str) -> None:
    if _REMOTE.match(reference):
        found.index_options.append(f"--find-links {reference}")
        return
    beside = posixpath.dirname(file)
    base = beside if (found.root / beside / reference).exists() else start
    folder = found.refer_to(base, reference, where)
    found.index_options.append(f"--find-links ./{folder}")
    found.depend_on(folder, "*.whl", "*.tar.gz", "*.zip")


def _location(requirement: str, editable: bool) -> str:
    """The path that a requirement names, or "" if it names none."""
    text = re.split(r"\s*;|\s+--", requirement)[0]
    named = re.match(r"[\w.-]+\s*(\[[^\]]*\])?\s*@\s*(.*)", text)
    location = named[2] if named else text
    location = re.sub(r"^file:(//(?=/))?", "", location.strip())
    if VARIABLE.search(location) or (_REMOTE.match(location) and not location.startswith("/")):
        return ""
    location = re.sub(r"(\[[^\]]*\])?(#.*)?$", "", location, count=1)
    is_path = location.startswith(".") or "/" in location or _ARCHIVE.search(location)
    return location if named or editable or is_path else ""


def _problem_with(requirement: str) -> str:
    if _REMOTE.match(requirement) or VARIABLE.search(requirement):
        return ""
    try:
        Requirement(re.split(r"\s+--", requirement)[0])
    except InvalidRequirement:
        remedy = "write it like torch==2.5.1"
        if re.match(r"[\w.-]+=[^=]", requirement):
            remedy = "pip needs ==; a conda environment must be in a .yml file"
        return f"{requirement[:80]!r} is not a requirement; {remedy}"
    return ""
