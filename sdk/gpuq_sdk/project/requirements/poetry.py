"""Turns a Poetry project, and its lock if it has one, into the list that `poetry install` stands for."""

import os
import posixpath
from collections.abc import Sequence
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from poetry.core.constraints.version import VersionRange, VersionUnion
from poetry.core.factory import Factory
from poetry.core.packages.dependency import Dependency
from poetry.core.packages.path_dependency import PathDependency
from poetry.core.packages.project_package import ProjectPackage
from poetry.core.poetry import Poetry
from poetry.core.version.helpers import format_python_constraint

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.model import Requirements


def read(
    found: Requirements, path: str, lock: dict[str, Any] | None, extras: Sequence[str]
) -> None:
    """`path` is that of the pyproject.toml. The project itself is installed apart, without its needs."""
    project = _load(found, path)
    package = project.package
    found.format = Format.POETRY
    found.is_package = project.is_package_mode
    found.python = _allowed_python(package)
    locked = [] if lock is None else lock.get("package", [])
    commits = {
        canonicalize_name(each["name"]): each["source"]["resolved_reference"]
        for each in locked
        if "resolved_reference" in each.get("source", ())
    }
    found.extras = sorted({canonicalize_name(each) for text in extras for each in text.split(",")})
    dependencies = _chosen(package, set(found.extras), path)
    lines = [_line(found, each, commits, path) for each in dependencies]
    found.ready_made = [
        line for each, line in zip(dependencies, lines, strict=True) if not each.is_direct_origin()
    ]
    if lock is not None:
        found.check_lock(found.ready_made, locked, "poetry lock")
        found.pins = _pins(locked)
    sources = project.local_config.get("source", ())
    found.index_options = [f"--extra-index-url {each['url']}" for each in sources if "url" in each]
    found.lines = [*found.index_options, *lines]
    found.listing = "\n".join(found.lines)


def _load(found: Requirements, path: str) -> Poetry:
    try:
        return Factory().create_poetry((found.root / found.folder).absolute())
    except (RuntimeError, ValueError, OSError) as error:
        problem = " ".join(str(error).split())[:300]
        raise InvalidArgumentError(f"{path}: {problem}; `poetry check` says more") from None


def _allowed_python(package: ProjectPackage) -> str:
    try:
        return str(SpecifierSet(format_python_constraint(package.python_constraint)))
    except InvalidSpecifier:
        return ""


def _chosen(package: ProjectPackage, names: set[str], path: str) -> list[Dependency]:
    """Every group that is not optional, and the extras and groups that are asked for."""
    groups = package.dependency_group_names(include_optional=True)
    if unknown := names - {*groups, *package.extras}:
        known = ", ".join(sorted({*groups, *package.extras}))
        raise InvalidArgumentError(
            f"{path} has no extra or group {min(unknown)[:40]}; it has: {known}"
        )
    return [
        each
        for group in sorted(package.dependency_group_names() | (names & groups))
        for each in package.dependency_group(group).dependencies_for_locking
        if not each.is_optional() or names.intersection(each.in_extras)
    ]


def _line(found: Requirements, each: Dependency, commits: dict[Any, str], path: str) -> str:
    marker = each.marker.without_extras()
    condition = "" if marker.is_any() else f" ; {marker}"
    extras = f"[{','.join(sorted(each.extras))}]" if each.extras else ""
    if isinstance(each, PathDependency):
        relative = os.path.relpath(each.full_path, (found.root / found.folder).resolve())
        found.refer_to_project(found.folder, relative, path)
        editable = "-e " if getattr(each, "develop", False) else ""
        return f"{editable}{posixpath.join('.', relative)}{extras}{condition}"
    if each.name in commits and each.source_url:
        url = each.source_url
        url = url if "://" in url else "ssh://" + url.replace(":", "/", 1)
        inside = f"#subdirectory={each.source_subdirectory}" if each.source_subdirectory else ""
        return f"{each.name}{extras} @ git+{url}@{commits[each.name]}{inside}{condition}"
    if isinstance(each.constraint, VersionUnion) and "||" in each.base_pep_508_name:
        # A list cannot say "^1.2 || ^3", so it gets the range that spans them.
        first, last = each.constraint.ranges[0], each.constraint.ranges[-1]
        each = each.with_constraint(
            VersionRange(first.min, last.max, first.include_min, last.include_max)
        )
    return each.base_pep_508_name + condition


def _pins(locked: list[dict[str, Any]]) -> list[str]:
    """A package can be locked at several versions, for different Pythons or systems."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for each in locked:
        if each.get("source", {}).get("type", "legacy") == "legacy":
            by_name.setdefault(each["name"], []).append(each)
    pins = []
    for name, found in by_name.items():
        versions = sorted((each["version"] for each in found), key=Version)
        if len(found) == 1:
            pins.append(f"{name}=={versions[0]}")
        elif all(isinstance(m := e.get("markers"), str) and "extra" not in m for e in found):
            pins += [f"{name}=={each['version']} ; {each['markers']}" for each in found]
        else:  # An older lock does not say which is for which.
            pins.append(f"{name}>={Version(versions[0]).public},<={Version(versions[-1]).public}")
    return pins
