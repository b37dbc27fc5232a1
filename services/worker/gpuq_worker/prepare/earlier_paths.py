"""Makes the paths that a restored job's folder has had lead to that folder.

A container or a mount namespace does so for this job alone. Without either, links on the node do.
"""

import fcntl
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from gpuq_host import in_place
from gpuq_sdk.files import try_lock
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_worker.keeper.paths import make_folders
from gpuq_worker.prepare.workspace import Setting, Workspace

MAX_PATHS = 32
PROBE_SECONDS = 30
_JOB_FOLDER = re.compile(r"(/[^/\0]+)*/jobs/[0-9]+")
# Jobs that share a link each reach their own folder through this, unless they change directory.
_OWN_FOLDER = "/proc/self/cwd"


def has_namespaces() -> bool:
    probe = [*in_place.PYTHON, "-m", "gpuq_worker.keeper.paths"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return not subprocess.run(probe, capture_output=True, timeout=PROBE_SECONDS).returncode
    return False


def lead_here(workspace: Workspace, setting: Setting, manifest: Manifest) -> Setting:
    own = str(workspace.job_dir)
    recorded = map(os.fsdecode, (manifest.job_folder, *manifest.earlier_folders))
    paths = [p for p in recorded if _JOB_FOLDER.fullmatch(p) and os.path.normpath(p) == p]
    paths = list(dict.fromkeys(paths))[:MAX_PATHS]
    if paths in ([], [own]):
        return setting
    resources = workspace.resources
    if resources.needs_container(workspace.spec.image) or resources.has_namespaces:
        # The job runs at the path that it last had, since some trainers compare the two as text.
        return replace(setting, paths=paths, is_moved=True)
    others = [path for path in paths if path != own]
    for path in others:
        try:
            _link(workspace, path)
        except OSError as error:
            workspace.log.tell(
                f"the job's folder was at {path}, which cannot be made to lead to it on "
                f"{workspace.resources.name} ({error.strerror}); if its saves hold that path, allow "
                "user namespaces on the node, or give all nodes the same --state-dir"
            )
    return replace(setting, paths=[own, *others])


def _link(workspace: Workspace, path: str) -> None:
    """Each job that needs the link holds a shared lock, and the last of them removes it."""
    locks = workspace.resources.node.run_dir / "links"
    locks.mkdir(exist_ok=True)
    file = locks / sha256(os.fsencode(path)).hexdigest()[:32]
    with (locks / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        make_folders(os.path.dirname(path))
        is_shared = not _remove_if_unused(path, file)
        if is_shared and os.path.islink(path):
            os.symlink(_OWN_FOLDER, path + ".new")
            os.replace(path + ".new", path)
        else:
            os.symlink(workspace.job_dir, path)
        lock = try_lock(file, shared=True)
        assert lock is not None

    def release() -> None:
        with suppress(OSError), (locks / "turn").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            os.close(lock)
            _remove_if_unused(path, file)

    workspace.uses.callback(release)


def _remove_if_unused(path: str, file: Path) -> bool:
    if (lock := try_lock(file)) is None:
        return False
    os.close(lock)
    file.unlink()
    if os.path.islink(path):
        os.unlink(path)
    return True
