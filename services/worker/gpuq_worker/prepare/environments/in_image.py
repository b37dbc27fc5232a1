"""Installs the requirements of a job with --image into the image's own Python, as a Dockerfile would.

pip does it and not uv, since pip keeps the image's packages where they meet the requirements.
"""

import json
import tomllib
from pathlib import Path

from packaging.utils import canonicalize_name

from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.node.python.layer import own_pip
from gpuq_worker.prepare.environments import project
from gpuq_worker.prepare.environments.installer import FAILED, InstallError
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
    pip += _wanted(workspace, found)
    with project.open_installer(workspace, setting, found, run) as installer:
        # These are variables and not flags, since an older pip passes over those that it does not know.
        variables = installer.variables | {
            "PIP_CACHE_DIR": f"{installer.downloads}/pip",
            "PIP_REPORT": str(report),
            "PIP_BREAK_SYSTEM_PACKAGES": "1",
            "PIP_ROOT_USER_ACTION": "ignore",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_INPUT": "1",
        }
        installer.at_first_versions(
            lambda versions: installer.run([*pip, *installer.constraints(versions)], variables)
        )
    if not (report.exists() and workspace.cell.holds(report)):
        return setting
    installed = json.loads(report.read_bytes())["install"]
    packages = (each["metadata"] for each in installed if not each["is_direct"])
    versions = (f"{canonicalize_name(each['name'])}=={each['version']}" for each in packages)
    return project.with_versions(workspace, setting, found, sorted(versions))


def _listing(workspace: Workspace) -> Path:
    workspace.cell.tmp.mkdir(exist_ok=True)
    return workspace.cell.tmp / "requirements.txt"


def _wanted(workspace: Workspace, found: Requirements) -> list[str]:
    """The arguments that tell pip what to install."""
    listing = _listing(workspace)
    if found.format is Format.PYPROJECT:
        listing.write_text("\n".join(_project_lines(found)))
    elif found.format is Format.LIST:
        if not workspace.spec.requirements:
            return ["-r", str(workspace.job_dir / found.path)]
        listing.write_text(found.text)
    return ["-r", str(listing)]


def _project_lines(found: Requirements) -> list[str]:
    document = tomllib.loads(found.text)
    table = document.get("project", {})
    extras = {canonicalize_name(n): v for n, v in table.get("optional-dependencies", {}).items()}
    groups = {canonicalize_name(n): v for n, v in document.get("dependency-groups", {}).items()}
    if found.is_package:
        lines = [f"-e .[{','.join(found.extras)}]" if found.extras else "-e ."]
    else:
        lines = [*table.get("dependencies", ())]
        lines += (line for name in found.extras for line in extras.get(canonicalize_name(name), ()))
    wanted = list(found.groups)
    for name in wanted:
        for item in groups.pop(canonicalize_name(name), ()):
            if isinstance(item, str):
                lines.append(item)
            else:
                wanted.append(item["include-group"])
    return lines
