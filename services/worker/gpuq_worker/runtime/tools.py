"""Finds podman or docker on the node, and knows how their flags differ."""

import json
import logging
import os
import resource
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_sdk.v1.handover_pb2 import Handover
from gpuq_worker.keeper.container import MARK
from gpuq_worker.keeper.run import MAX_OPEN_FILES, OOM_SCORE

log = logging.getLogger(__name__)

TOOLS = ("podman", "docker")
PROBE_SECONDS = 10
COMMAND_SECONDS = 300
RUN_SECONDS = 60
INFINIBAND = "/dev/infiniband"
CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
# podman lowers its own limit on processes to the kernel's highest process id, and then cannot give more.
MAX_PROCESSES = 32768


class ToolError(GpuqError):
    """podman or docker has refused a command."""


@dataclass(frozen=True)
class Image:
    """An image that the node has."""

    id: str
    variables: dict[str, str]
    digests: tuple[str, ...] = ()
    """Its names in registries that never change, such as docker.io/library/python@sha256:1a2b."""

    def is_as(self, pinned: str) -> bool:
        """`pinned` is Launch.pinned_image."""
        marks = {each.rpartition(":")[2] for each in pinned.split()}
        return any(each.rpartition(":")[2] in marks for each in (self.id, *self.digests))


@dataclass(frozen=True)
class ContainerTool:
    """A podman or a docker that works for the worker's user."""

    name: str
    program: str
    is_rootless: bool = False
    """Root in its containers is the worker's user on the node."""

    def run(self, *arguments: str, seconds: float = COMMAND_SECONDS) -> str:
        command = [self.program, *arguments]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"`{self.name} {arguments[0]}` did not answer") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ToolError(f"`{self.name} {arguments[0]}` failed: {said}")
        return done.stdout.decode(errors="replace")

    def find_image(self, *names: str) -> Image | None:
        """The first of these images that the node has."""
        for name in names:
            with suppress(ToolError):
                found = json.loads(self.run("image", "inspect", "--", name))[0]
                pairs = (each.partition("=") for each in (found["Config"] or {}).get("Env") or ())
                variables = {name: value for name, _, value in pairs}
                image_id = found["Id"].removeprefix("sha256:")
                return Image(image_id, variables, tuple(found.get("RepoDigests") or ()))
        return None

    def run_once(self, image_id: str, script: str) -> str:
        """What a line of sh prints in a container that shares nothing with the node."""
        flags = ["--rm", "--network=none", "--no-healthcheck", "--entrypoint=sh", *_limits()]
        flags.append("--env=NVIDIA_VISIBLE_DEVICES=void")
        return self.run("run", *flags, "--", image_id, "-c", script, seconds=RUN_SECONDS)

    def flags(self, name: str, gpus: Sequence[Gpu], shared_memory: int) -> list[str]:
        """The flags under which a job has what it would have outside a container."""
        # The job's files must be the worker's own, or it could neither lease nor delete them.
        user = "0:0" if self.is_rootless else f"{os.getuid()}:{os.getgid()}"
        flags = [f"--name={name}", f"--env={MARK}={name}", f"--user={user}", "--network=host"]
        flags += [f"--shm-size={shared_memory}", "--pids-limit=-1", *_limits()]
        flags += ["--log-driver=none", "--stop-timeout=0", "--no-healthcheck"]
        flags.append(f"--oom-score-adj={OOM_SCORE}")
        # The first lets py-spy and gdb attach. The second lets it use its folder under SELinux.
        flags += ["--cap-add=SYS_PTRACE", "--security-opt=label=disable"]
        if self.name == "podman":  # It would pass on the node's proxies, with their passwords.
            flags.append("--http-proxy=false")
        if os.path.isdir(INFINIBAND):  # Without it, NCCL falls back to TCP without a word.
            flags += [f"--device={INFINIBAND}", "--cap-add=IPC_LOCK"]
        if gpus and self.name == "docker":
            return [*flags, f'--gpus="device={",".join(gpu.uuid for gpu in gpus)}"']
        # CUDA's images set this to "all", and NVIDIA's hook would then add every GPU of the node.
        devices = [f"--device=nvidia.com/gpu={gpu.uuid}" for gpu in gpus]
        return [*flags, *devices, "--env=NVIDIA_VISIBLE_DEVICES=void"]


def find(choice: str | None, gpu: Gpu | None) -> ContainerTool | None:
    """`choice` is a tool's name, "off", or None for the first that works."""
    for name in TOOLS:
        if choice in (None, name) and (program := shutil.which(name)):
            try:
                return _probe(name, program, gpu)
            except (ToolError, OSError) as error:
                log.info("%s is not used for jobs with --image: %s", name, error)
    return None


def take_over(earlier: Handover) -> ContainerTool | None:
    """A daemon that hangs would keep an upgraded worker silent for long enough to lose its job."""
    found = earlier.engine
    return ContainerTool(found.name, found.program, found.is_rootless) if found.name else None


def _probe(name: str, program: str, gpu: Gpu | None) -> ContainerTool:
    if gpu is not None and name == "podman" and not _has_cdi_device(gpu):
        raise ToolError("run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`")
    if gpu is not None and name == "docker" and not shutil.which("nvidia-container-runtime-hook"):
        raise ToolError("install the NVIDIA Container Toolkit")
    tool = ContainerTool(name, program, is_rootless=os.getuid() != 0)
    if name == "podman":
        tool.run("ps", "--quiet", seconds=PROBE_SECONDS)
        return tool
    options = tool.run("info", "--format={{.SecurityOptions}}", seconds=PROBE_SECONDS)
    if "name=" not in options:  # Some clients exit with 0 although no daemon has answered.
        raise ToolError("its daemon does not answer, or refuses this user")
    return ContainerTool(name, program, is_rootless="name=rootless" in options)


def _has_cdi_device(gpu: Gpu) -> bool:
    files = (file for folder in CDI_FOLDERS for file in Path(folder).glob("*") if file.is_file())
    return any(gpu.uuid.encode() in file.read_bytes() for file in files)


def _limits() -> list[str]:
    """The worker's hard limits, which are what the keeper gives other jobs."""
    flags = []
    for name, most in (("nofile", MAX_OPEN_FILES), ("nproc", MAX_PROCESSES), ("memlock", None)):
        _, limit = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        if most and not 0 <= limit <= most:
            limit = most
        flags.append(f"--ulimit={name}={limit}:{limit}")
    return flags
