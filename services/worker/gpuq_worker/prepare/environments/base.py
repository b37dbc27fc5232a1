"""Builds the shared part of a job's environment: all its dependencies, but none of its own code."""

import json
import os
import re
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from gpuq_sdk.files import remove_tree
from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.conda import DEFAULT_CHANNEL
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_sdk.snapshot.tree import CLOCK_TICK_NS
from gpuq_worker.prepare.environments import builds, sharing
from gpuq_worker.prepare.environments.contents import CHECKOUT, CHECKOUTS, CONDA, Contents
from gpuq_worker.prepare.environments.installer import FAILED, OWN_PYTHON, Installer, InstallError
from gpuq_worker.prepare.workspace import Workspace

# This makes uv search all indexes, as pip does. By default uv takes the first index that has the
# package, even if no version there fits.
LIKE_PIP = "--index-strategy=unsafe-best-match"
_LIKE_POETRY = "--index-strategy=unsafe-first-match"
_INCLUDE = re.compile(
    r"^(-r|-c|--requirement|--constraint)[\s=]*(?:file:)?(?![\s=/$]|\w+://)", re.M
)
MAX_LATE_BUILDS = 8


class BaseBuilder:
    """Runs the installer that suits the format of the job's requirements."""

    def __init__(
        self, workspace: Workspace, found: Requirements, installer: Installer, prefix: Path
    ) -> None:
        self._workspace = workspace
        self._found = found
        self._installer = installer
        self._prefix = prefix
        self._python = str(prefix / "bin" / "python")
        self._has_used_pip = False

    def build_python(self, version: str) -> None:
        """Installs only a Python interpreter, for a project that the node's Python does not suit."""
        if not self._conda([DEFAULT_CHANNEL], [f"python={version}"], []):
            raise self._installer.failure(
                f"it needs Python {version}, which could not be installed from {DEFAULT_CHANNEL}; "
                "the log has the installer's output"
            )

    def build(self, python: str, bytecode: Path, asked: str) -> None:
        installer, prefix = self._installer, self._prefix
        on_behalf = partial(self._workspace.cell.call, also_writable=[prefix])
        began = time.time_ns() - CLOCK_TICK_NS
        installer.at_first_versions(partial(self._try, python))
        if on_behalf(partial(sharing.has_altered_files, prefix, began)):
            self._workspace.log.say(
                "a job has altered the installer's cache; installing without it"
            )
            installer.distrust_cache()
            installer.at_first_versions(partial(self._try, python))
        contents = on_behalf(self._survey)
        if self._move_to_first_commits(contents):
            contents = on_behalf(self._survey)
        # The job's own projects were installed only so that their dependencies would be.
        uninstall = ("pip", "uninstall", "--quiet", "--python", self._python, *contents.projects)
        if contents.projects and not installer.uv(*uninstall):
            raise InstallError(FAILED)
        if self._found.format is Format.POETRY and self._found.is_package:
            contents.projects["."] = f"-e ./{self._found.folder}"
        if self._has_built_from_source():
            contents.built_with = installer.settings
        contents.asked = asked
        contents.build_path = installer.build_path
        contents.bytecode = on_behalf(partial(sharing.share, prefix, bytecode))
        contents.save(prefix)

    def _survey(self) -> Contents:
        contents = Contents.load(self._prefix)
        contents.survey(self._prefix, self._workspace.job_dir)
        return contents

    def _move_to_first_commits(self, contents: Contents) -> bool:
        """A constraints file cannot pin a commit. Returns whether anything was to be moved."""
        installer = self._installer
        first = self._workspace.launch.versions.splitlines()
        lacking = [line for line in first if line not in contents.versions]
        if moved := [line for line in lacking if " @ " in line]:
            installer.uv("pip", "install", "--python", self._python, "--no-deps", *moved)
        checkouts = [line.split()[1:] for line in lacking if line.startswith(CHECKOUT)]
        for name, commit in checkouts:
            folder = self._prefix / CHECKOUTS / name
            installer.run(["git", "-C", folder, "checkout", "--quiet", commit], installer.variables)
        return bool(moved or checkouts)

    def _has_built_from_source(self) -> bool:
        installed = {
            path.name.partition("-")[0] for path in self._prefix.glob("lib/*/*/*.dist-info")
        }
        names = {canonicalize_name(name) for name in installed}
        return self._has_used_pip or not names.isdisjoint(
            builds.built_by_uv(self._installer.uv_cache)
        )

    def _try(self, python: str, versions: list[str]) -> bool:
        found, installer, prefix = self._found, self._installer, self._prefix
        remove_tree(prefix)  # A try with other versions may have failed half way.
        prefix.mkdir()
        if found.format is Format.CONDA:
            pinned = [line.removeprefix(CONDA) for line in versions if line.startswith(CONDA)]
            specs = [*found.conda_specs, "python"] if found.listing else found.conda_specs
            if not self._conda(found.channels, specs, pinned):
                return False
            if not found.listing:
                return True
        elif not installer.uv("venv", "--quiet", "--no-project", "--python", python, prefix):
            return False
        installer.activate(prefix, Contents.load(prefix).variables)
        installer.build_path = []
        if self._install(versions) or self._install_with_late_builds(versions):
            return True
        return found.format in (Format.LIST, Format.CONDA) and self._install_with_pip(versions)

    def _install_with_late_builds(self, versions: list[str]) -> bool:
        """An extension such as flash-attn imports torch to build, so it is built after the rest."""
        installer = self._installer
        if not builds.missing_module(installer.printed):
            return False
        self._workspace.log.say("a build imports another package; installing the others first")
        late = builds.failed_packages(installer.printed)
        while not self._install(versions, but_for=late):
            more = builds.failed_packages(installer.printed) - late
            if (
                not (more and builds.missing_module(installer.printed))
                or len(late) > MAX_LATE_BUILDS
            ):
                return False
            late |= more
        helpers = self._prefix / "build-helpers"
        installer.build_path = [str(helpers), *sharing.site_folders(self._prefix)]
        added = set()
        while not self._install(versions):
            helper = builds.HELPERS.get(builds.missing_module(installer.printed))
            target = ("--python", self._python, "--target", helpers)
            if (
                helper is None
                or helper in added
                or not installer.uv("pip", "install", *target, helper)
            ):
                return False
            added.add(helper)
        return True

    def _install(self, versions: list[str], but_for: Collection[str] | None = None) -> bool:
        """With `but_for`, it leaves out those packages, and all that come from a folder or a repository."""
        found, installer = self._found, self._installer
        if found.format is Format.UV_LOCK:
            sync: list[str | Path] = [
                "sync",
                "--frozen",
                "--python",
                self._python,
                *installer.chosen,
            ]
            if but_for is not None:
                sync += ["--no-install-local", *(f"--no-install-package={e}" for e in but_for)]
            return installer.uv(
                "--directory", found.folder, *sync, project_environment=self._prefix
            )
        start, wanted = self._wanted(is_early=but_for is not None)
        if but_for:
            wanted += ["--excludes", installer.write_list("late", but_for)]
        if found.format is Format.POETRY:
            wanted += [_LIKE_POETRY, "--no-sources"]
        elif found.format is not Format.PYPROJECT or "[tool.uv" not in found.text:
            wanted.append(LIKE_PIP)
        install = ["pip", "install", "--python", self._python]
        return installer.uv(
            "--directory", start, *install, *wanted, *installer.constraints(versions)
        )

    def _install_with_pip(self, versions: list[str]) -> bool:
        """uv refuses some lists that pip takes, such as one with -e git+URL, or a sloppy wheel."""
        self._workspace.log.say("uv could not install the list; trying pip")
        self._has_used_pip = True
        installer = self._installer
        start, wanted = self._wanted(is_early=False)
        wanted += ["--src", self._prefix / CHECKOUTS, *installer.constraints(versions)]
        install = partial(installer.pip, self._python, "install", folder=start)
        if install(*wanted):
            return True
        if not builds.missing_module(installer.printed):
            return False
        if not installer.build_path:  # uv has not come as far as the builds.
            self._install(versions, but_for=())
        return install("setuptools<80", "wheel") and install(*wanted, "--no-build-isolation")

    def _wanted(self, *, is_early: bool) -> tuple[str, list[str | Path]]:
        """The folder to install from, and the arguments that say what."""
        found, workspace, installer = self._found, self._workspace, self._installer
        if found.format is Format.PYPROJECT:
            wanted: list[str | Path] = [f"--group={name}" for name in found.groups]
            if found.is_package and not is_early:
                wanted += ["-e", f".[{','.join(found.extras)}]" if found.extras else "."]
            else:
                wanted += ["-r", "pyproject.toml", *(f"--extra={name}" for name in found.extras)]
            return found.folder, wanted
        # A list that needs no other file is installed from outside the project, so that uv does not
        # read the project's settings.
        start = found.folder if found.needed else str(workspace.folder)
        pins: list[str | Path] = (
            ["-c", installer.write_list("pins", found.pins)] if found.pins else []
        )
        if is_early:
            early = installer.write_list("early", [*found.index_options, *found.ready_made])
            return "." if found.needed else start, ["-r", early, *pins]
        if found.format is Format.LIST and not workspace.spec.requirements:
            return ".", ["-r", workspace.job_dir / found.path]
        folder = os.path.join(workspace.job_dir / found.folder, "")
        text = _INCLUDE.sub(lambda match: f"{match[1]} {folder}", found.listing or found.text)
        if found.format is Format.POETRY:
            return start, ["-r", installer.write_list("requirements", [found.listing]), *pins]
        return start, ["-r", installer.write_list("requirements", [text])]

    def _conda(self, channels: list[str], specs: list[str], pinned: list[str]) -> bool:
        order = {
            "prefix": str(self._prefix),
            "downloads": str(self._installer.downloads / "conda"),
            "channels": channels,
            "specs": specs,
            "constraints": pinned,
            "is_export": self._found.is_export,
        }
        program = [*OWN_PYTHON, f"{__package__}.conda_program", json.dumps(order)]
        return self._installer.run(program, self._installer.variables)
