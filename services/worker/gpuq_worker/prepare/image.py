"""Brings a job's image to the node, and creates its container."""

import os
import re
import select
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpuq_sdk.contract.images import full_name
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper.spool import Spool
from gpuq_worker.node.python.layer import own_pip
from gpuq_worker.prepare.environments.installer import until_reachable
from gpuq_worker.prepare.site import Site
from gpuq_worker.prepare.workspace import Setting
from gpuq_worker.runtime.container import FOLDER, SCRIPTS, ContainerRuntime
from gpuq_worker.runtime.tools import ContainerTool

CHECK_MILLISECONDS = 200
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The node's other variables describe its own files, which the container does not have.
_PASSED_ON = re.compile(
    r"(https?|no|all)_proxy|PIP_(EXTRA_)?INDEX_URL|PIP_TRUSTED_HOST|(NCCL|GLOO)_\w+|TZ", re.I
)
_CERTIFICATES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


class ImageError(GpuqError):
    """The job's image cannot be had on this node."""


@dataclass(frozen=True)
class Image:
    """An image that the node has."""

    id: str
    variables: dict[str, str]


def pull(site: Site, name: str, remote: Remote) -> Image:
    """Pulls the image unless the node has it. A registry that cannot be reached is waited for."""
    tool = _tool(site)
    # podman finds an image that was built here by its short name, and pulls only by a full one.
    if not (found := tool.find_image(name)):
        site.log.say(f"pulling {full_name(name)} with {tool.name}")
        download = partial(_pull_once, site, name, remote)
        if until_reachable(site.log, "the image's registry", download, remote.check):
            found = tool.find_image(full_name(name))
    if not found:
        tool.run("ps", "--quiet")  # If the tool itself is down, this blames the node.
        raise ImageError(
            f"the image {name} could not be pulled on {site.resources.name}; check its name "
            f"and tag, or run `{tool.name} login` there if it is private. The log says more"
        )
    return Image(*found)


def create_container(
    site: Site, setting: Setting, image: Image, gpus: Sequence[Gpu], *, installs: bool
) -> Setting:
    """Returns the setting in which commands run in the container. `installs` gives it pip's files."""
    folder = site.folder
    tool = _tool(site)
    job = site.work, site.job_dir
    mounts = _mounts(site, installs=installs)
    runtime = ContainerRuntime.create(tool, image.id, folder, job, setting.paths, mounts, gpus)

    # Many images have only python3, and a job is promised `python`.
    (python := folder / FOLDER / "bin" / "python").parent.mkdir(exist_ok=True)
    python.write_text('#!/bin/sh\nexec python3 "$@"\n')
    python.chmod(0o755)
    path = [image.variables.get("PATH", DEFAULT_PATH), str(python.parent)]
    own = {n: v for n, v in site.cell.variables().items() if _PASSED_ON.fullmatch(n)}
    own |= site.resources.guests.passed
    for name in _CERTIFICATES:
        with suppress(KeyError, OSError):  # The node's proxy or index may have a CA of its own.
            own[name] = str(shutil.copy(site.resources.job_env[name], python.parent / name))
    if not (tool.is_rootless or os.getuid() == 0):
        # The image does not know the worker's user, and lets it write nowhere.
        (home := folder / SCRIPTS / "home").mkdir(exist_ok=True)
        own |= {"HOME": str(home), "USER": "gpuq"}
        path.insert(0, f"{home}/.local/bin")
    own["PATH"] = ":".join(path)
    if "PYTHONPATH" in image.variables:  # The hook's folder is put before it.
        own.setdefault("PYTHONPATH", image.variables["PYTHONPATH"])
    return replace(setting, runtime=runtime, inherited=own, may_be_entered=True)


def _mounts(site: Site, *, installs: bool) -> dict[Path, bool]:
    """The node's folders that the container sees, each with whether it is read-only."""
    resources, cell = site.resources, site.cell
    mounts = dict.fromkeys(map(Path, resources.guests.mounts), True)
    if installs:  # A conda environment links to gpuq's own pip.
        mounts[Path(own_pip())] = True
    if resources.hook_code.provide():
        mounts[resources.hook_code.folder] = True
    if not cell.user:
        return mounts | {site.folder: False, resources.node.cache: not installs}
    writable = [site.folder / SCRIPTS, *filter(Path.exists, cell.writable)]
    if installs:
        writable.append(site.uses.enter_context(resources.cache.downloads(cell.key)))
    return (
        mounts
        | dict.fromkeys(filter(Path.exists, cell.readable), True)
        | dict.fromkeys(writable, False)
    )


def _tool(site: Site) -> ContainerTool:
    if site.resources.container_tool is None:
        raise ImageError(f"{site.resources.name} can use neither podman nor docker any more")
    return site.resources.container_tool


def _pull_once(site: Site, name: str, remote: Remote) -> bool:
    """The keeper does not run this, since it may be busy with another job while this one is warmed."""
    command = [_tool(site).program, "pull", "--", full_name(name)]
    spool = Spool(str(site.log.path), site.log.secrets)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        (output := select.poll()).register(process.stdout, select.POLLIN)
        try:
            while True:
                remote.check()
                if output.poll(CHECK_MILLISECONDS):
                    if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                        return process.wait() == 0
                    spool.write(data)
        finally:
            process.kill()
            spool.close()
