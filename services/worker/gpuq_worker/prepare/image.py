"""Brings a job's image to the node, and creates its container."""

import os
import re
import select
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.contract.images import full_name
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper.spool import Spool
from gpuq_worker.node.python.layer import own_pip
from gpuq_worker.prepare.environments.installer import until_reachable
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.runtime.container import FOLDER, SCRIPTS, ContainerRuntime
from gpuq_worker.runtime.engine import Engine

CHECK_MILLISECONDS = 200
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The node's other variables describe its own files, which the container does not have.
_PASSED_ON = re.compile(
    r"(https?|no|all)_proxy|PIP_(EXTRA_)?INDEX_URL|PIP_TRUSTED_HOST|(NCCL|GLOO)_\w+|TZ", re.I
)
_CERTIFICATES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


class ImageError(GpuqError):
    """The job's image cannot be had on this node."""


def pull(workspace: Workspace) -> None:
    """Pulls the image unless the node has it. A registry that cannot be reached is waited for."""
    engine, name = _engine(workspace), workspace.spec.image
    # podman finds an image that was built here by its short name, and pulls only by a full one.
    workspace.image = engine.find_image(name)
    if workspace.image is not None:
        return
    workspace.say(f"pulling {full_name(name)} with {engine.name}")
    is_pulled = until_reachable(
        workspace, "the image's registry", lambda: _pull_once(workspace, engine), workspace.check
    )
    workspace.image = engine.find_image(full_name(name)) if is_pulled else None
    if workspace.image is None:
        engine.run("ps", "--quiet")  # If the engine itself is down, this blames the node.
        raise ImageError(
            f"the image {name} could not be pulled on {workspace.resources.name}; check its name "
            f"and tag, or run `{engine.name} login` there if it is private. The log says more"
        )


def create_container(workspace: Workspace, gpus: Sequence[Gpu]) -> None:
    """Every later command of the attempt runs in the container."""
    assert workspace.image is not None
    image_id, variables = workspace.image
    folder, mounts = workspace.folder, _mounts(workspace)
    engine = _engine(workspace)
    job = workspace.work, workspace.job_dir
    workspace.runtime = ContainerRuntime.create(
        engine, image_id, folder, job, workspace.paths, mounts, gpus
    )

    # Many images have only python3, and a job is promised `python`.
    (python := folder / FOLDER / "bin" / "python").parent.mkdir(exist_ok=True)
    python.write_text('#!/bin/sh\nexec python3 "$@"\n')
    python.chmod(0o755)
    path = [variables.get("PATH", DEFAULT_PATH), str(python.parent)]
    own = {n: v for n, v in workspace.cell.variables().items() if _PASSED_ON.fullmatch(n)}
    own |= workspace.resources.guests.passed
    for name in _CERTIFICATES:
        with suppress(KeyError, OSError):  # The node's proxy or index may have a CA of its own.
            own[name] = str(shutil.copy(workspace.resources.job_env[name], python.parent / name))
    if not (engine.is_rootless or os.getuid() == 0):
        # The image does not know the worker's user, and lets it write nowhere.
        (home := folder / SCRIPTS / "home").mkdir(exist_ok=True)
        own |= {"HOME": str(home), "USER": "gpuq"}
        path.insert(0, f"{home}/.local/bin")
    workspace.inherited = own | {"PATH": ":".join(path)}


def _mounts(workspace: Workspace) -> dict[Path, bool]:
    """The node's folders that the container sees, each with whether it is read-only."""
    resources, cell = workspace.resources, workspace.cell
    installs = bool(workspace.spec.requirements or workspace.spec.requirements_file)
    mounts = dict.fromkeys(map(Path, resources.guests.mounts), True)
    if installs:  # A conda environment links to gpuq's own pip.
        mounts[Path(own_pip())] = True
    if not cell.user:
        return mounts | {workspace.folder: False, resources.node.cache: not installs}
    writable = [workspace.folder / SCRIPTS, *filter(Path.exists, cell.writable)]
    if installs:
        writable.append(workspace.uses.enter_context(resources.cache.downloads(cell.key)))
    return (
        mounts
        | dict.fromkeys(filter(Path.exists, cell.readable), True)
        | dict.fromkeys(writable, False)
    )


def _engine(workspace: Workspace) -> Engine:
    if workspace.resources.engine is None:
        raise ImageError(f"{workspace.resources.name} can use neither podman nor docker any more")
    return workspace.resources.engine


def _pull_once(workspace: Workspace, engine: Engine) -> bool:
    """The keeper does not run this, since it may be busy with another job while this one is warmed."""
    command = [engine.program, "pull", "--", full_name(workspace.spec.image)]
    spool = Spool(str(workspace.log), workspace.secrets)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        (output := select.poll()).register(process.stdout, select.POLLIN)
        try:
            while True:
                workspace.remote.check()
                if output.poll(CHECK_MILLISECONDS):
                    if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                        return process.wait() == 0
                    spool.write(data)
        finally:
            process.kill()
            spool.close()
