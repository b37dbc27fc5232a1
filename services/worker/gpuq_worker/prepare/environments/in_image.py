"""Installs the requirements of a job with --image into the image's own Python, as a Dockerfile would.

pip does it and not uv, since pip keeps the image's packages where they meet the requirements.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.node.python.layer import own_pip
from gpuq_worker.prepare.environments import builds, project
from gpuq_worker.prepare.environments.contents import at_other_versions, commit_line
from gpuq_worker.prepare.environments.installer import FAILED, Installer, InstallError
from gpuq_worker.prepare.workspace import RunCommand, Setting, Workspace

# Its arguments are the folder to run in, gpuq's own pip for an image without one, and pip's arguments.
_PIP = """cd "$1" && pip=$2 && shift 2 &&
if python -c 'import pip' 2> /dev/null; then exec python -m pip "$@"; else exec python "$pip" "$@"; fi"""


def export_lock(workspace: Workspace, setting: Setting, run: RunCommand) -> None:
    """Turns a uv.lock into a list that pip can read. uv runs on the node, so this precedes the container."""
    found = project.read_requirements(workspace)
    if found.format is not Format.UV_LOCK:
        return
    export = ["export", "--quiet", "--frozen", "--no-hashes", f"-o{_listing(workspace)}"]
    with project.open_installer(workspace, setting, found, run) as installer:
        if not installer.uv("--directory", found.folder, *export, *installer.chosen):
            raise InstallError(FAILED)


def install(workspace: Workspace, setting: Setting, run: RunCommand) -> Setting:
    found = project.read_requirements(workspace)
    report = workspace.cell.tmp / "installed.json"
    folder = found.folder if found.format is not Format.LIST or found.needed else "."
    pip = ["sh", "-c", _PIP, "sh", folder, f"{own_pip()}/__pip-runner__.py", "install"]
    installed: dict[str, str] = {}
    with project.open_installer(workspace, setting, found, run) as installer:
        # These are variables and not flags, since an older pip passes over those that it does not know.
        variables = installer.variables | {
            "PIP_CACHE_DIR": f"{installer.downloads}/pip-{installer.settings}",
            "PIP_REPORT": str(report),
            "PIP_BREAK_SYSTEM_PACKAGES": "1",
            "PIP_ROOT_USER_ACTION": "ignore",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_INPUT": "1",
        }

        def attempt(versions: list[str]) -> bool:
            wanted = [*pip, *_wanted(workspace, found, installer), *installer.constraints(versions)]
            if installer.run(wanted, variables):
                return True
            # An extension that imports torch to build is to see the image's.
            return bool(builds.missing_module(installer.printed)) and installer.run(
                [*wanted, "--no-build-isolation"], variables
            )

        def survey() -> list[str]:
            if report.exists() and workspace.cell.holds(report):
                installed.update(_lines_of(json.loads(report.read_bytes())["install"]))
            return sorted(installed.values())

        def install_and_survey() -> list[str]:
            installer.at_first_versions(attempt)
            # A constraints file cannot pin a commit.
            if moved := at_other_versions(workspace.launch.versions.splitlines(), survey()):
                installer.run([*pip, "--no-deps", "--force-reinstall", *moved], variables)
            return survey()

        versions = install_and_survey()
        if versions and not workspace.launch.versions and found.format is not Format.UV_LOCK:
            workspace.agree(versions=versions)
            if workspace.launch.versions.splitlines() not in ([], versions):
                versions = install_and_survey()
    return project.with_versions(workspace, setting, versions)


def _lines_of(added: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """The name and the line of versions for each package in pip's report, except the job's own."""
    for each in added:
        name = canonicalize_name(each["metadata"]["name"])
        if "vcs_info" in each["download_info"]:
            yield name, commit_line(name, each["download_info"])
        elif not each["is_direct"]:
            yield name, f"{name}=={each['metadata']['version']}"


def _listing(workspace: Workspace) -> Path:
    workspace.cell.tmp.mkdir(exist_ok=True)
    return workspace.cell.tmp / "requirements.txt"


def _wanted(workspace: Workspace, found: Requirements, installer: Installer) -> list[str | Path]:
    """The arguments that tell pip what to install."""
    if found.format is Format.UV_LOCK:
        return ["-r", _listing(workspace)]
    if found.format is Format.LIST and not workspace.spec.requirements:
        return ["-r", workspace.job_dir / found.path]
    text = found.text if found.format is Format.LIST else found.listing
    wanted: list[str | Path] = ["-r", installer.write_list("requirements", [text])]
    if found.format is Format.POETRY:
        wanted += ["-c", installer.write_list("pins", found.pins)]
        wanted += ["-e", "."] if found.is_package else []
    return wanted
