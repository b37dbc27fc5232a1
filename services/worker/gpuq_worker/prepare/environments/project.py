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
from gpuq_sdk.project.formats import OF_PROJECTS, Format
from gpuq_sdk.project.requirements import pip_list
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.node.cache import ENVIRONMENT, Suits
from gpuq_worker.node.python import interpreter, layer
from gpuq_worker.node.python.layer import Environment
from gpuq_worker.prepare.environments import builds, sharing
from gpuq_worker.prepare.environments.base import LIKE_PIP, BaseBuilder
from gpuq_worker.prepare.environments.contents import PYTHON, Contents, at_other_versions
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
            installer.activate(prefix, contents.variables)
            installer.build_path = contents.build_path
            _install_projects(workspace, found, prefix, contents, installer)
    for note in contents.notes:
        workspace.log.tell(note)
    # `uv run` then uses this environment, and a login shell's conda does not replace it.
    variables = {"CONDA_AUTO_ACTIVATE_BASE": "false", **contents.variables, **found.variables}
    if "PYTHONDONTWRITEBYTECODE" in setting.inherited:  # Every job would compile its packages anew.
        variables["PYTHONDONTWRITEBYTECODE"] = ""
    if found.format in OF_PROJECTS:
        variables |= {"UV_PROJECT_ENVIRONMENT": str(workspace.folder / "env"), "UV_NO_SYNC": "1"}
    environment = replace(environment, variables=variables | environment.variables)
    return with_versions(workspace, replace(setting, environment=environment), contents.versions)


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
    path = spec.requirements_file or "requirements.txt"
    found = requirements.read(workspace.work, path, spec.extras, spec.requirements or None)
    if found.needed:
        found.depend_on(".", "pyproject.toml", "uv.toml")  # uv reads its settings from these.
    return found


def _base(workspace: Workspace, found: Requirements, installer: Installer) -> Path:
    cache = workspace.resources.cache
    # A package runs code while it is built, so what a confined user has built serves only that user.
    cell = workspace.cell

    bytecode = workspace.uses.enter_context(cache.bytecode(cell.key))
    cell.writable.append(bytecode)

    built = []

    def cached(key: str, build: Callable[[BaseBuilder], None], suits: Suits) -> Path:
        def build_alive(prefix: Path, alive: Callable[[], None]) -> None:
            built.append(prefix)
            build(BaseBuilder(workspace, found, installer.building_in(prefix, alive), prefix))

        check = workspace.remote.check
        prefix = cache.get(key + cell.key, 0, build_alive, check, workspace.uses, suits)
        cell.readable.append(prefix)
        return prefix

    def find_python() -> str:
        if not (version := _other_python(workspace, found)):
            return workspace.resources.python.program
        key = f"python-{version.replace('.', '-')}"
        prefix = cached(key, lambda builder: builder.build_python(version), lambda prefix: True)
        return str(prefix / "bin" / "python")

    def environment() -> Path:
        """The submit's first attempt takes one with today's commits, and the others one like that."""
        python = find_python()
        key = _key(workspace, found, python)
        first = workspace.launch.versions
        asked = first or repr(builds.resolved_commits(workspace, found, installer.variables))
        asked = blake3(asked.encode()).hexdigest(8)

        def suits(prefix: Path) -> bool:
            contents = Contents.load(prefix)
            is_as_asked = contents.asked == asked or "\n".join(contents.versions) == first != ""
            return is_as_asked and contents.built_with in ("", installer.settings)

        return cached(key, lambda builder: builder.build(python, bytecode, asked), suits)

    is_first = not workspace.launch.versions
    prefix = environment()
    if not built:
        workspace.log.say("its requirements are installed on this node already")
    versions = Contents.load(prefix).versions
    if is_first and versions and found.format is not Format.UV_LOCK:
        workspace.agree(versions=versions)
        if workspace.launch.versions.splitlines() not in ([], versions):
            workspace.log.say("another node has chosen other versions first; installing those")
            prefix = environment()
    sharing.provide_bytecode(prefix, bytecode, Contents.load(prefix).bytecode)
    return prefix


def _other_python(workspace: Workspace, found: Requirements) -> str:
    """The version to install, such as "3.12", or "" if the node's own Python will do."""
    allowed = SpecifierSet(found.python)
    own = workspace.resources.python.interpreter
    for line in workspace.launch.versions.splitlines():
        # A save that holds pickled code loads only in the version that wrote it.
        if line.startswith(PYTHON):
            first = line.removeprefix(PYTHON)
            return "" if own is not None and own.version.startswith(f"{first}.") else first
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
    return ENVIRONMENT + hasher.hexdigest(16)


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
    workspace: Workspace,
    found: Requirements,
    prefix: Path,
    contents: Contents,
    installer: Installer,
) -> None:
    """Installs the job's own projects, with the list's index options for their build packages."""
    listing = workspace.folder / "projects.txt"
    python = workspace.folder / "env/bin/python"
    listing.write_text("\n".join([*found.index_options, *contents.projects.values()]))
    arguments = ("--no-deps", "-r", listing)
    install = partial(installer.uv, "pip", "install", LIKE_PIP, "--python", python, *arguments)
    if install():
        return
    if builds.missing_module(installer.printed) and not installer.build_path:
        installer.build_path = sharing.site_folders(prefix)
        if install():
            return
    if not installer.pip(python, "install", *arguments, folder="."):
        raise InstallError(FAILED)


def with_versions(workspace: Workspace, setting: Setting, versions: list[str]) -> Setting:
    """Raises an error if the environment is not the one that the submit's attempts have agreed on."""
    if differing := at_other_versions(workspace.launch.versions.splitlines(), versions):
        what = f"{differing[0]}, which the submit's first attempt had"
        raise workspace.not_as_agreed(what, "--requirements")
    return replace(setting, versions=versions)
