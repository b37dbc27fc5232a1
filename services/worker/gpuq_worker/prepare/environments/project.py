"""Gives a job the environment that its --requirements describe.

The dependencies come from the node's cache, or are built into it. The job's own projects, and
whatever it installs later, go into its layer.
"""

import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from blake3 import blake3
from packaging.specifiers import SpecifierSet

from gpuq_sdk.project import requirements
from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements import pip_list
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.node.python import interpreter, layer
from gpuq_worker.node.python.layer import Environment
from gpuq_worker.prepare.environments.base import LIKE_PIP, BaseBuilder
from gpuq_worker.prepare.environments.contents import Contents
from gpuq_worker.prepare.environments.installer import FAILED, Installer, InstallError
from gpuq_worker.prepare.workspace import RunCommand, Setting, Workspace

_MINOR_VERSIONS = range(8, 20)


@dataclass(frozen=True)
class Base:
    """The shared part of a job's environment, and the requirements that it was built from."""

    prefix: Path
    requirements: Requirements


def build_base(workspace: Workspace, setting: Setting, run: RunCommand) -> Base | None:
    """Finds the job's dependencies in the node's cache, or builds them there."""
    found = read_requirements(workspace)
    if workspace.is_ahead and _settings(workspace, found).keys() & workspace.spec.secrets.keys():
        return None  # Only an attempt gets the secrets' values.
    with open_installer(workspace, setting, found, run) as installer:
        return Base(_base(workspace, found, installer), found)


def may_read_inputs(workspace: Workspace) -> bool:
    """Whether the installer may need the job's inputs, such as a folder of wheels."""
    texts = [read_requirements(workspace).text, *workspace.spec.env.values()]
    return any("input/" in text or "GPUQ_INPUT_DIR" in text for text in texts)


def install(workspace: Workspace, setting: Setting, base: Base, run: RunCommand) -> Setting:
    """Makes the job's layer on top of its base, and installs the job's own projects there."""
    prefix, found = base.prefix, base.requirements
    with open_installer(workspace, setting, found, run) as installer:
        contents = Contents.load(prefix)
        environment = _layer(workspace, prefix)
        if contents.projects:
            _install_projects(workspace, found, contents, installer)
    # `uv run` then uses this environment, and a login shell's conda does not replace it.
    variables = {"CONDA_AUTO_ACTIVATE_BASE": "false", **contents.variables, **found.variables}
    if found.format in (Format.PYPROJECT, Format.UV_LOCK):
        variables |= {"UV_PROJECT_ENVIRONMENT": str(workspace.folder / "env"), "UV_NO_SYNC": "1"}
    environment = replace(environment, variables=variables | environment.variables)
    return with_versions(
        workspace, replace(setting, environment=environment), found, contents.versions
    )


@contextmanager
def open_installer(
    workspace: Workspace, setting: Setting, found: Requirements, run: RunCommand
) -> Iterator[Installer]:
    with workspace.resources.cache.downloads(workspace.cell.key) as downloads:
        yield Installer(workspace, setting, found, run, downloads)


def read_requirements(workspace: Workspace) -> Requirements:
    return workspace.cell.call(partial(_read_requirements, workspace))


def _read_requirements(workspace: Workspace) -> Requirements:
    spec = workspace.spec
    if not spec.requirements_file:
        # A plain list is not checked again, so that it may hold whatever uv accepts.
        found = Requirements(Format.LIST, workspace.work, "requirements.txt", spec.requirements)
        found.lines = [line for _, line in pip_list.logical_lines(spec.requirements)]
        found.index_options = [line for line in found.lines if line.startswith("-")]
        return found
    found = requirements.read(
        workspace.work, spec.requirements_file, spec.extras, spec.requirements or None
    )
    if found.needed:
        found.depend_on(".", "pyproject.toml", "uv.toml")  # uv reads its settings from these.
    return found


def _base(workspace: Workspace, found: Requirements, installer: Installer) -> Path:
    cache = workspace.resources.cache
    # A package runs code while it is built, so what a confined user has built serves only that user.
    cell = workspace.cell

    def cached(key: str, build: Callable[[BaseBuilder, Path], None]) -> Path:
        def build_alive(prefix: Path, alive: Callable[[], None]) -> None:
            build(BaseBuilder(workspace, found, installer.building_in(prefix, alive)), prefix)

        prefix = cache.get(key + cell.key, 0, build_alive, workspace.remote.check, workspace.uses)
        cell.readable.append(prefix)
        return prefix

    python = workspace.resources.python.program
    if version := _other_python(workspace, found):
        key = f"python-{version.replace('.', '-')}"
        prefix = cached(key, lambda builder, prefix: builder.build_python(version, prefix))
        python = str(prefix / "bin" / "python")
    key = _key(workspace, found, python)
    versions = workspace.launch.versions.splitlines()
    if versions:
        # An environment cached for the same files will do only if it has the first attempt's
        # versions.
        prefix_here = cache.find(key + cell.key, workspace.uses)
        if prefix_here is not None and Contents.load(prefix_here).versions == versions:
            cell.readable.append(prefix_here)
            return prefix_here
        key += "-" + blake3(workspace.launch.versions.encode()).hexdigest(8)
    return cached(key, lambda builder, prefix: builder.build(python, prefix))


def _other_python(workspace: Workspace, found: Requirements) -> str:
    """The version to install, such as "3.12", or "" if the node's own Python will do."""
    allowed = SpecifierSet(found.python)
    own = workspace.resources.python.interpreter
    if not found.python or (own is not None and allowed.contains(own.version)):
        return ""
    pin = workspace.work / found.folder / ".python-version"
    pinned = re.findall(r"3\.\d+", pin.read_text(errors="replace"))[:1] if pin.is_file() else []
    # Without a usable pin, take the oldest allowed version, which is the likeliest to have wheels
    # for pinned packages.
    for version in (*pinned, *(f"3.{minor}" for minor in _MINOR_VERSIONS)):
        if allowed.contains(f"{version}.99"):
            return version
    exact = (each.version for each in allowed if each.operator == "==")
    return next(exact, "3")


def _settings(workspace: Workspace, found: Requirements) -> dict[str, str]:
    """The job's variables and secrets that the installers read."""
    own = {**workspace.spec.env, **workspace.spec.secrets}
    used = {name for line in found.lines for name in pip_list.VARIABLE.findall(line)}
    return {n: value for n, value in own.items() if n in used or n.startswith(("PIP_", "UV_"))}


def _key(workspace: Workspace, found: Requirements, python: str) -> str:
    """Returns a cache key that covers everything which decides what is installed."""
    real = os.path.realpath(python)
    # Credentials count too: one user's private packages must not reach another through the cache.
    settings = sorted(_settings(workspace, found).items())
    machine = [real, os.stat(real).st_mtime, platform.machine(), platform.libc_ver()]
    described = [found.format.name, found.path, found.text, found.extras, found.groups]
    hasher = blake3(repr([described, settings, machine]).encode())
    for path in sorted(found.inputs):
        hasher.update(os.fsencode(path) + b"\0")
        hasher.update(blake3().update_mmap(workspace.work / path).digest())
    return "env-" + hasher.hexdigest(16)


def _layer(workspace: Workspace, prefix: Path) -> Environment:
    cell = workspace.cell
    base = interpreter.probe(str(prefix / "bin" / "python"), cell.variables(), cell.run)
    if base is None:  # A conda environment need not have Python.
        return Environment([str(prefix / "bin")])
    # The user's own packages on the node are no part of the job's environment.
    packages = [each for each in base.packages if Path(each).is_relative_to(prefix)]
    own = replace(base, packages=packages, scripts=base.scripts[:1])
    return cell.call(partial(layer.make, workspace.folder / "env", own, [str(prefix / "bin")]))


def _install_projects(
    workspace: Workspace, found: Requirements, contents: Contents, installer: Installer
) -> None:
    """Installs the job's own projects, with the list's index options for their build packages."""
    listing = workspace.folder / "projects.txt"
    python = workspace.folder / "env/bin/python"
    listing.write_text("\n".join([*found.index_options, *contents.projects.values()]))
    arguments = ("--no-deps", "-r", listing)
    if not (
        installer.uv("pip", "install", LIKE_PIP, "--python", python, *arguments)
        or installer.pip(python, "install", *arguments, folder=".")
    ):
        raise InstallError(FAILED)


def with_versions(
    workspace: Workspace, setting: Setting, found: Requirements, versions: list[str]
) -> Setting:
    """A first attempt's versions are recorded, and a later attempt's are compared with those."""
    if found.format is Format.UV_LOCK:  # A lock file decides the versions itself.
        return setting
    if not (first := workspace.launch.versions.splitlines()):
        return replace(setting, versions=versions)
    if missing := sorted(set(first) - set(versions)):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        workspace.log.tell(
            f"on {workspace.resources.name} the environment differs from the first attempt's, which had "
            f"{missing[0]}{more}"
        )
    return setting
