"""Reads a pyproject.toml, and the lock file beside it."""

import posixpath
import tomllib
from collections.abc import Sequence
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project import documents
from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.model import Requirements


def read(found: Requirements, extras: Sequence[str]) -> None:
    try:
        _read(found, extras)
    except (AttributeError, TypeError, KeyError, RecursionError):
        raise InvalidArgumentError(
            f"{found.path} has a table or a list in the wrong place; `uv lock` there says where"
        ) from None


def _read(found: Requirements, extras: Sequence[str]) -> None:
    found.refer_to(".", found.path, "--requirements")
    path = found.refer_to(found.folder, "pyproject.toml", found.path)
    found.refer_to_project(".", found.folder, found.path)
    text = documents.read_text(found.root / path, "file")
    document = _parse(text, path)
    project, tools = document.get("project", {}), document.get("tool", {})
    has_setup = (found.root / found.folder / "setup.py").exists() or (
        "build-system" in document and (found.root / found.folder / "setup.cfg").exists()
    )
    if not (project or has_setup or "poetry" in tools or "dependency-groups" in document):
        raise InvalidArgumentError(
            f"{path} has no [project] table, so it names nothing to install; give the project's "
            "requirements.txt instead"
        )
    _check_dependencies(project, text, path)
    found.python = project.get("requires-python", "")
    has_sources = (found.root / found.folder / "src").is_dir()
    looks_like_package = "build-system" in document or "scripts" in project or has_sources
    found.is_package = tools.get("uv", {}).get("package", looks_like_package or has_setup)
    if found.format is Format.POETRY or (found.format is Format.PYPROJECT and _is_poetrys(tools)):
        from gpuq_sdk.project.requirements import poetry

        lock = _parse(found.text, found.path) if found.format is Format.POETRY else None
        poetry.read(found, path, lock, extras)
        return
    _sort_extras(found, extras, document, path)
    _make_listing(found, document)
    for source in tools.get("uv", {}).get("sources", {}).values():
        for each in source if isinstance(source, list) else [source]:
            if not each.get("path", "/").startswith("/"):
                found.refer_to_project(found.folder, each["path"], path)
    _depend_on_dynamic_lists(found, tools.get("setuptools", {}).get("dynamic", {}))
    for members in tools.get("uv", {}).get("workspace", {}).get("members", ()):
        found.depend_on(found.folder, f"{members}/pyproject.toml")
    if found.format is Format.UV_LOCK:
        # An override is meant to lock a version that the project itself does not allow.
        _read_lock(found, {} if "override-dependencies" in tools.get("uv", {}) else project)


def _depend_on_dynamic_lists(found: Requirements, dynamic: dict[str, Any]) -> None:
    """setuptools can read the dependencies from files of any name."""
    tables = (dynamic.get("dependencies", {}), *dynamic.get("optional-dependencies", {}).values())
    for files in (table.get("file", ()) for table in tables):
        for name in [files] if isinstance(files, str) else files:
            if (found.root / found.folder / name).is_file():
                found.refer_to(found.folder, name, found.path)


def _is_poetrys(tools: dict[str, Any]) -> bool:
    return "poetry" in tools and "uv" not in tools


def _make_listing(found: Requirements, document: dict[str, Any]) -> None:
    table = document.get("project", {})
    extras = {canonicalize_name(n): v for n, v in table.get("optional-dependencies", {}).items()}
    groups = {canonicalize_name(n): v for n, v in document.get("dependency-groups", {}).items()}
    own = [*table.get("dependencies", ())]
    own += (line for name in found.extras for line in extras.get(canonicalize_name(name), ()))
    grouped = []
    wanted = list(found.groups)
    for name in wanted:
        for item in groups.pop(canonicalize_name(name), ()):
            if isinstance(item, str):
                grouped.append(item)
            else:
                wanted.append(item["include-group"])
    found.lines = [*own, *grouped]
    found.ready_made = [line for line in found.lines if "://" not in line]
    if found.is_package:
        own = [f"-e .[{','.join(found.extras)}]" if found.extras else "-e ."]
    found.listing = "\n".join([*own, *grouped])


def _read_lock(found: Requirements, project: dict[str, Any]) -> None:
    lock = _parse(found.text, found.path)
    if "version" not in lock:
        raise InvalidArgumentError(f"{found.path} is not a lock file of uv; run `uv lock` again")
    found.python = lock.get("requires-python", found.python)
    packages = lock.get("package", ())
    for source in (package["source"] for package in packages):
        local = source.get("editable") or source.get("directory") or source.get("path")
        if local and not posixpath.isabs(local):
            found.refer_to_project(found.folder, local, found.path)
    found.check_lock(project.get("dependencies", ()), packages, "uv lock")


def _parse(text: str, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InvalidArgumentError(f"{path} is nested too deeply to be read; check it") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(f"{path} is not valid TOML: {error}; correct it there") from None


def _check_dependencies(project: dict[str, Any], text: str, path: str) -> None:
    def refuse(value: str, problem: str) -> InvalidArgumentError:
        line = text[: max(text.find(value), 0)].count("\n") + 1
        return documents.error_at(path, line, f"{value[:80]!r} is not {problem}")

    optional = project.get("optional-dependencies", {}).values()
    for group in (project.get("dependencies", ()), *optional):
        for requirement in group:
            try:
                Requirement(requirement)
            except InvalidRequirement:
                raise refuse(requirement, "a requirement; write it like torch==2.5.1") from None
    try:
        SpecifierSet(allowed := project.get("requires-python", ""))
    except InvalidSpecifier:
        raise refuse(allowed, "a range of versions; write it like >=3.11") from None


def _sort_extras(
    found: Requirements, names: Sequence[str], document: dict[str, Any], path: str
) -> None:
    """--extra takes the names of extras and of dependency groups alike."""
    project = document.get("project", {})
    extras = {canonicalize_name(name) for name in project.get("optional-dependencies", {})}
    groups = {canonicalize_name(name) for name in document.get("dependency-groups", {})}
    if "dev-dependencies" in document.get("tool", {}).get("uv", {}):
        groups.add(canonicalize_name("dev"))
    # Only the build can tell the extras of a project that keeps them elsewhere.
    unlisted = not project or "optional-dependencies" in project.get("dynamic", ())
    for name in (canonicalize_name(each) for given in names for each in given.split(",")):
        if name in groups:
            found.groups.append(name)
        if name in extras or (unlisted and name not in groups):
            found.extras.append(name)
        elif name not in groups:
            known = ", ".join(sorted(extras | groups)) or "none"
            raise InvalidArgumentError(f"{path} has no extra or group {name[:40]}; it has: {known}")
