"""Installs the requirements of a job with --image into the image's own Python, as a Dockerfile would.

pip does it and not uv, since pip keeps the image's packages where they meet the requirements.
"""

import json
from pathlib import Path

from packaging.utils import canonicalize_name

from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.node.python.layer import own_pip
from gpuq_worker.prepare.environments import builds, project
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

        def install_and_survey() -> list[str]:
            installer.at_first_versions(attempt)
            if report.exists() and workspace.cell.holds(report):
                added = json.loads(report.read_bytes())["install"]
                packages = (each["metadata"] for each in added if not each["is_direct"])
                installed.update({canonicalize_name(e["name"]): e["version"] for e in packages})
            return sorted(map("==".join, installed.items()))

        versions = install_and_survey()
        if versions and not workspace.launch.versions and found.format is not Format.UV_LOCK:
            workspace.agree(versions=versions)
            if workspace.launch.versions.splitlines() not in ([], versions):
                versions = install_and_survey()
    return project.with_versions(workspace, setting, versions)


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
