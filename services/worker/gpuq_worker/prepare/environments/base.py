"""Builds the shared part of a job's environment: all its dependencies, but none of its own code."""

import json
import re
from pathlib import Path

from gpuq_sdk.files import remove_tree
from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.conda import DEFAULT_CHANNEL
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.prepare.environments.contents import CONDA, Contents
from gpuq_worker.prepare.environments.installer import FAILED, OWN_PYTHON, Installer, InstallError
from gpuq_worker.prepare.workspace import Workspace

# This makes uv search all indexes, as pip does. By default uv takes the first index that has the
# package, even if no version there fits.
LIKE_PIP = "--index-strategy=unsafe-best-match"
_INCLUDE = re.compile(r"^(-r|-c|--requirement|--constraint)[\s=]*(?:file:)?(?![\s=/$]|\w+://)")


class BaseBuilder:
    """Runs the installer that suits the format of the job's requirements."""

    def __init__(self, workspace: Workspace, found: Requirements, installer: Installer) -> None:
        self._workspace = workspace
        self._found = found
        self._installer = installer

    def build_python(self, version: str, prefix: Path) -> None:
        """Installs only a Python interpreter, for a project that the node's Python does not suit."""
        if not self._conda(prefix, [DEFAULT_CHANNEL], [f"python={version}"], []):
            raise InstallError(
                f"it needs Python {version}, which could not be installed from {DEFAULT_CHANNEL}; "
                "the log has the installer's output"
            )

    def build(self, python: str, prefix: Path) -> None:
        self._installer.at_first_versions(lambda versions: self._try(python, versions, prefix))
        versions = self._workspace.launch.versions.splitlines()
        contents = Contents.load(prefix)
        contents.survey(prefix, self._workspace.job_dir)
        # Reinstall git packages at their recorded commits, which a constraints file cannot pin.
        moved = [line for line in versions if " @ " in line and line not in contents.versions]
        if moved and self._installer.uv(
            "pip", "install", "--python", _python(prefix), "--no-deps", *moved
        ):
            contents.survey(prefix, self._workspace.job_dir)
        # The job's own projects were installed only so that their dependencies would be.
        uninstall = ("pip", "uninstall", "--quiet", "--python", _python(prefix), *contents.projects)
        if contents.projects and not self._installer.uv(*uninstall):
            raise InstallError(FAILED)
        contents.save(prefix)

    def _try(self, python: str, versions: list[str], prefix: Path) -> bool:
        found, installer = self._found, self._installer
        remove_tree(prefix)  # A try with other versions may have failed half way.
        prefix.mkdir()
        if found.format is Format.CONDA:
            pinned = [line.removeprefix(CONDA) for line in versions if line.startswith(CONDA)]
            specs = [*found.conda_specs, "python"] if found.lines else found.conda_specs
            if not self._conda(prefix, found.channels, specs, pinned):
                return False
            return not found.lines or self._install_list(prefix, versions)
        if not installer.uv("venv", "--quiet", "--no-project", "--python", python, prefix):
            return False
        if found.format is Format.UV_LOCK:
            return self._sync(prefix)
        if found.format is Format.PYPROJECT:
            return self._install_project(prefix, versions)
        return self._install_list(prefix, versions)

    def _install_list(self, prefix: Path, versions: list[str]) -> bool:
        found, workspace = self._found, self._workspace
        listing = workspace.job_dir / found.path
        start = "."
        if found.format is Format.CONDA or workspace.spec.requirements:
            listing = self._write_list()
            # A list that needs no other file is installed from outside the project, so that uv does
            # not read the project's settings.
            start = found.folder if found.needed else str(workspace.folder)
        arguments = ["-r", listing, *self._installer.constraints(versions)]
        install = ["pip", "install", "--compile-bytecode", LIKE_PIP, "--python", _python(prefix)]
        if self._installer.uv("--directory", start, *install, *arguments):
            return True
        # uv refuses some lists that pip takes, such as one with a wheel whose metadata is sloppy.
        workspace.log.say("uv could not install the list; trying pip")
        return self._installer.pip(_python(prefix), "install", *arguments, folder=start)

    def _write_list(self) -> Path:
        """Writes the list outside the job's folder. A conda file's includes get absolute paths."""
        found, workspace = self._found, self._workspace
        text = found.text
        if found.format is Format.CONDA:
            lines = (
                _INCLUDE.sub(lambda m: f"{m[1]} {workspace.job_dir / found.folder}/", e)
                for e in found.lines
            )
            text = "\n".join(lines)
        (listing := workspace.folder / "requirements.txt").write_text(text)
        return listing

    def _install_project(self, prefix: Path, versions: list[str]) -> bool:
        found = self._found
        arguments: list[str | Path] = [f"--group={name}" for name in found.groups]
        if found.is_package:
            arguments += ["-e", f".[{','.join(found.extras)}]" if found.extras else "."]
        else:
            arguments += ["-r", "pyproject.toml", *(f"--extra={name}" for name in found.extras)]
        if "[tool.uv" not in found.text:
            arguments.append(LIKE_PIP)
        install = ["pip", "install", "--compile-bytecode", "--python", _python(prefix)]
        return self._installer.uv(
            "--directory",
            found.folder,
            *install,
            *arguments,
            *self._installer.constraints(versions),
        )

    def _sync(self, prefix: Path) -> bool:
        sync = ["sync", "--frozen", "--compile-bytecode", "--python", _python(prefix)]
        arguments = ["--directory", self._found.folder, *sync, *self._installer.chosen]
        return self._installer.uv(*arguments, project_environment=prefix)

    def _conda(
        self, prefix: Path, channels: list[str], specs: list[str], pinned: list[str]
    ) -> bool:
        order = {
            "prefix": str(prefix),
            "downloads": str(self._installer.downloads / "conda"),
            "channels": channels,
            "specs": specs,
            "constraints": pinned,
        }
        program = [*OWN_PYTHON, f"{__package__}.conda_program", json.dumps(order)]
        return self._installer.run(program, self._installer.variables)


def _python(prefix: Path) -> str:
    return str(prefix / "bin" / "python")
