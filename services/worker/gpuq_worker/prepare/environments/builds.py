"""What decides a package that is built from source, and what such a build lacked."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from packaging.utils import canonicalize_name

from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.prepare.workspace import Workspace

_FOR_COMPILERS = re.compile(r"CMAKE|CUDA|NVCC|FLAGS|ARCH|BUILD|^(CC|CXX)$")
_ONLY_AT_RUN_TIME = re.compile(r"(WANDB|MLFLOW|COMET|HF|NCCL|GLOO|OMP|GPUQ)_|CUDA_(VISIBLE|DEVICE)")
_GIT_URL = re.compile(r"git\+(\w+://[^/\s]*/[^@\s#;]+)(?:@([^\s#;]+))?")
_MISSING = re.compile(rb"No module named '(\w+)")
_FAILED = re.compile(rb"Failed to (?:download and )?build\s+`([\w.-]+)(?:==| @)")
_SHARED_BUCKETS = ("wheels-", "archive-", "simple-")
HELPERS = {
    "pkg_resources": "setuptools<80",
    **{name: name for name in ("setuptools", "wheel", "packaging", "psutil", "ninja", "Cython")},
}
"""What many a setup.py imports without asking for it, since its author's machine has it."""


def settings_hash(workspace: Workspace, inherited: Mapping[str, str]) -> str:
    """A build can read any variable. Only those that a sweep fills in, or a tracker reads, do not count."""
    launch = workspace.launch
    own = {n: value for n, value in launch.spec.env.items() if n not in launch.swept_variables}
    given = {**inherited, **launch.spec.env}
    counted = own | {name: value for name, value in given.items() if _FOR_COMPILERS.search(name)}
    variables = sorted(each for each in counted.items() if not _ONLY_AT_RUN_TIME.match(each[0]))
    architectures = sorted({gpu.compute_capability for gpu in launch.gpus})
    return blake3(repr([variables, architectures]).encode()).hexdigest(8)


def uv_cache(downloads: Path, settings: str) -> Path:
    """uv reuses a wheel that it has built whatever the settings, so each has a cache of its own.

    What is downloaded is linked from the first such cache.
    """
    folder = downloads / f"uv-{settings}"
    if not folder.exists():
        buckets = sorted(downloads.glob("uv*/*"))
        folder.mkdir(exist_ok=True)
        for bucket in buckets:
            if bucket.name.startswith(_SHARED_BUCKETS) and not bucket.is_symlink():
                with suppress(FileExistsError):
                    (folder / bucket.name).symlink_to(bucket)
    return folder


def built_by_uv(cache: Path) -> Iterator[str]:
    """The names of the packages that uv has built with this cache."""
    for bucket in cache.glob("sdists-*"):
        for _, folders, files in os.walk(bucket):
            folders[:] = [name for name in folders if name != "src" and not name.endswith("-any")]
            yield from (canonicalize_name(e.partition("-")[0]) for e in files if e.endswith(".whl"))


def resolved_commits(
    workspace: Workspace, found: Requirements, env: Mapping[str, str]
) -> list[str]:
    """Where the branches and tags that the requirements name are now."""
    commits = []
    for url, reference in sorted(set(_GIT_URL.findall("\n".join(found.lines)))):
        if not re.fullmatch(r"[0-9a-f]{40}", reference):
            url = re.sub(r"\$\{(\w+)\}", lambda match: env.get(match[1], ""), url)
            command = ["git", "ls-remote", "--", url, reference or "HEAD"]
            # If the server is away, the installer says so, and waits.
            with suppress(OSError, subprocess.SubprocessError):
                listed = workspace.cell.run(command, {**env, "GIT_TERMINAL_PROMPT": "0"})
                commits.append(listed.decode(errors="replace"))
    return commits


def missing_module(printed: bytes) -> str:
    return found[-1].decode() if (found := _MISSING.findall(printed)) else ""


def failed_packages(printed: bytes) -> set[str]:
    return {name.decode() for name in _FAILED.findall(printed)}
