"""Brings a job's image to the node, and creates its container."""

import os
import re
import select
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from gpuq_sdk.contract.machines.images import full_name
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.spool import Spool
from gpuq_worker.node.python.layer import own_pip
from gpuq_worker.prepare import caches
from gpuq_worker.prepare.environments.installer import until_reachable
from gpuq_worker.prepare.site import Site
from gpuq_worker.prepare.workspace import Setting, Workspace
from gpuq_worker.runtime.container import FOLDER, SCRIPTS, ContainerRuntime
from gpuq_worker.runtime.leftovers import Leftovers
from gpuq_worker.runtime.tools import ContainerTool, Image, ToolError

CHECK_MILLISECONDS = 200
PULL_SILENCE_SECONDS = 3600
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The node's other variables describe its own files, which the container does not have.
_PASSED_ON = re.compile(
    r"(https?|no|all)_proxy|PIP_(EXTRA_)?INDEX_URL|PIP_TRUSTED_HOST|(NCCL|GLOO)_\w+|TZ", re.I
)
_CERTIFICATES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


class ImageError(GpuqError):
    """The job's image cannot be had on this node."""


@dataclass(frozen=True)
class _Home:
    """What an image has set up for its own user."""

    path: str = "/root"
    filled: frozenset[str] = frozenset()
    """The folders of it that gpuq has asked about, and that are not empty."""


def pull(workspace: Workspace) -> Image:
    """The submit's first attempt decides what the name stands for, and the others take that image."""
    launch = workspace.launch
    finder = Finder(workspace, launch.spec.image, workspace.remote)
    if not launch.pinned_image:
        found = finder.by_name()
        workspace.agree(pinned_image=" ".join([found.id, *found.digests]))
        if not launch.pinned_image or found.is_as(launch.pinned_image):
            return found
    found = finder.as_pinned(launch.pinned_image)
    if not found.is_as(launch.pinned_image):
        what = (
            f"the {launch.spec.image} of the submit's first attempt, unless that is in its registry"
        )
        raise workspace.not_as_agreed(what, "--image")
    return found


class Finder:
    """Finds one image on the node, or pulls it."""

    def __init__(self, site: Site, name: str, remote: Remote) -> None:
        self._site, self._name, self._remote = site, name, remote
        self._tool = _tool(site)
        self._leftovers = Leftovers(site.resources.node, self._tool)
        self._leftovers.clear(site.resources.cache.margin)

    def by_name(self) -> Image:
        """An image that gpuq has pulled is pulled again, since its tag may have moved."""
        name = self._name
        # podman finds an image that was built here by its short name, and pulls only by a full one.
        found = self._tool.find_image(name)
        is_old = found and self._leftovers.was_pulled_for_another(found, self._site.fence.job_id)
        if found is None or (is_old and "@" not in name):
            found = self._download(full_name(name), waits=found is None) or found
        if found is None:
            self._tool.run("ps", "--quiet")  # If the tool itself is down, this blames the node.
            raise ImageError(
                f"the image {name} could not be pulled on {self._site.resources.name}; check its name "
                f"and tag, or run `{self._tool.name} login` there if it is private. The log says more"
            )
        self._leftovers.note_use(found)
        return found

    def as_pinned(self, pinned: str) -> Image:
        """Otherwise it gives what the name stands for here, which the caller must compare."""
        # Only the job's own repository is asked, whatever another node has said.
        repository = re.sub(r"(:[\w.-]+)?(@.*)?$", "", full_name(self._name), count=1)
        marks = re.findall(r"[0-9a-f]{64}", pinned)
        names = [f"{repository}@sha256:{mark}" for mark in dict.fromkeys(marks[1:])]
        if found := self._tool.find_image(*marks[:1], *names):
            self._leftovers.note_use(found)
            return found
        # localhost/ is podman's name for an image that is in no registry.
        pulled = () if repository.startswith("localhost/") else map(self._download, names)
        return next(filter(None, pulled), None) or self.by_name()

    def _download(self, name: str, *, waits: bool = True) -> Image | None:
        """With `waits`, a registry that cannot be reached is waited for."""
        log = self._site.log
        log.say(f"pulling {name} with {self._tool.name}")
        once = partial(_pull_once, self._site, name, self._remote)
        has_pulled = (
            until_reachable(log, "the image's registry", once, self._remote.check)
            if waits
            else once()
        )
        if found := self._tool.find_image(name) if has_pulled else None:
            self._leftovers.note_pull(found, self._site.fence.job_id)
        return found


def create_container(
    site: Site, setting: Setting, image: Image, gpus: Sequence[Gpu], *, installs: bool
) -> Setting:
    """Returns the setting in which commands run in the container. `installs` gives it pip's files."""
    folder = site.folder
    tool = _tool(site)
    job = site.work, site.job_dir
    home = _home_in(tool, image.id)
    found_caches, shared = _caches(site, setting, image, home)
    mounts = _mounts(site, installs=installs) | dict.fromkeys(shared, False)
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
    if tool.is_rootless or os.getuid() == 0:
        own["HOME"] = home.path
    else:
        # The image does not know the worker's user, and lets it write nowhere.
        (writable := folder / SCRIPTS / "home").mkdir(exist_ok=True)
        own |= {"HOME": str(writable), "USER": "gpuq"}
        path.insert(0, f"{writable}/.local/bin")
        if f"{home.path}/.local/lib" in home.filled:
            own["PYTHONUSERBASE"] = f"{home.path}/.local"
    own["PATH"] = ":".join(path)
    if "PYTHONPATH" in image.variables:  # The hook's folder is put before it.
        own.setdefault("PYTHONPATH", image.variables["PYTHONPATH"])
    return replace(
        setting, runtime=runtime, inherited=own, caches=found_caches, may_be_entered=True
    )


@cache
def _home_in(tool: ContainerTool, image_id: str) -> _Home:
    """Asks the image itself, as its own user. One that cannot answer fails later, and more clearly."""
    places = shlex.join([*caches.USUAL_PLACES, ".cache", ".local/lib"])
    script = (
        f'echo "$HOME"; for place in {places}; do for each in "$HOME/$place"/*; do '
        'if [ -d "$each" ] && [ "${each##*/}" != pip ]; then echo "$HOME/$place"; break; fi; done; done'
    )
    with suppress(ToolError, ValueError):
        path, *filled = tool.run_once(image_id, script).splitlines()
        return _Home(path, frozenset(filled))
    return _Home()


def _caches(
    site: Site, setting: Setting, image: Image, home: _Home
) -> tuple[dict[str, str], list[Path]]:
    """The caches' variables, and the node's folders that they need. The image's own caches come first."""
    of_image = caches.own_places({**image.variables, "HOME": home.path}, home.filled.__contains__)
    of_node = {} if site.cell.user else caches.own_places(setting.inherited, caches.is_filled)
    shared = {name: place for name, place in of_node.items() if name not in of_image}
    for place in shared.values():
        with suppress(OSError):
            os.makedirs(place, exist_ok=True)
    shared = {name: place for name, place in shared.items() if os.path.isdir(place)}
    found = caches.managed(site.cell.cache, {}) | shared | of_image
    if f"{home.path}/.cache" not in home.filled and "XDG_CACHE_HOME" not in image.variables:
        # Every other library's downloads are then kept too, but no token that a job signs in with.
        found["XDG_CACHE_HOME"] = str(site.cell.cache)
        if "HF_HOME" not in image.variables:
            found["HF_TOKEN_PATH"] = str(site.folder / SCRIPTS / "hf-token")
    return found, [site.cell.cache, *map(Path, shared.values())]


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
    command = [_tool(site).program, "pull", "--", name]
    spool = Spool(str(site.log.path), site.log.secrets)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        (output := select.poll()).register(process.stdout, select.POLLIN)
        printed_at = now()
        try:
            while now() - printed_at < PULL_SILENCE_SECONDS:
                remote.check()
                if output.poll(CHECK_MILLISECONDS):
                    if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                        return process.wait() == 0
                    spool.write(data)
                    printed_at = now()
            raise ToolError(f"the pull of {name} has hung")
        finally:
            process.kill()
            spool.close()
