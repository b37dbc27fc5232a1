"""Reads a pyproject.toml, and the uv.lock beside it."""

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
    except (AttributeError, TypeError, KeyError):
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
    has_setup = (found.root / found.folder / "setup.py").exists()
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
    _sort_extras(found, extras, document, path)
    for source in tools.get("uv", {}).get("sources", {}).values():
        for each in source if isinstance(source, list) else [source]:
            if not each.get("path", "/").startswith("/"):
                found.refer_to_project(found.folder, each["path"], path)
    for members in tools.get("uv", {}).get("workspace", {}).get("members", ()):
        found.depend_on(found.folder, f"{members}/pyproject.toml")
    if found.format is Format.UV_LOCK:
        _read_lock(found, project)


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
    # The lock is installed as it stands, so one that is out of date would leave a package out.
    locked = {package["name"] for package in packages}
    wanted = (Requirement(each) for each in project.get("dependencies", ()))
    names = {canonicalize_name(each.name) for each in wanted if each.marker is None}
    if missing := names - locked:
        raise InvalidArgumentError(
            f"{found.path} lacks {min(missing)}, which pyproject.toml asks for; run `uv lock`"
        )


def _parse(text: str, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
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
