"""What `python` means to a job: the worker's interpreter, or an environment built for the job."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from gpuq_sdk import grpc_defaults
from gpuq_sdk.errors import GpuqError, InvalidArgumentError
from gpuq_sdk.files import write_private


class InstallError(GpuqError):
    """The job's requirements could not be installed."""


def inherited() -> dict[str, str]:
    """The worker's environment, less gpuq's credentials and settings."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GPUQ_") and grpc_defaults.DEFAULTS.get(name) != value
    }


def find_python(given: str) -> str:
    if not given:
        return shutil.which("python") or shutil.which("python3") or sys.executable
    if found := shutil.which(os.path.expanduser(given)):
        return os.path.abspath(found)
    raise InvalidArgumentError(
        f"--python {given} is not a program; give the path of an interpreter"
    )


def search_path(python: str, shims: Path) -> str:
    """A PATH on which `python` is this interpreter."""
    path = os.environ.get("PATH", os.defpath)
    if shutil.which("python") == python:
        return path
    # Scripts, since through a symlink an interpreter would not find its virtual environment.
    for name in ("python", "python3"):
        write_private(shims / name, f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
        (shims / name).chmod(0o700)
    beside = [] if os.path.dirname(python) in path.split(os.pathsep) else [os.path.dirname(python)]
    return os.pathsep.join([str(shims), *beside, path])


def key(requirements: str, python: str) -> str:
    real = os.path.realpath(python)
    identity = [
        requirements,
        real,
        str(os.stat(real).st_mtime),
        platform.machine(),
        *platform.libc_ver(),
    ]
    return "env-" + blake3("\0".join(identity).encode()).hexdigest(16)


def build(
    requirements: str, python: str, log: Path, folder: Path, alive: Callable[[], None]
) -> None:
    """Makes a virtual environment in `folder`. The installer's output goes to the job's log."""
    from uv import find_uv_bin

    listing = folder.with_name("requirements.txt")
    listing.write_text(requirements)
    # No cache of uv's own: it would be unbounded, and its files would be shared by hard links.
    uv = [find_uv_bin(), "--no-cache", "--no-progress", "--no-python-downloads", "--color=never"]
    env = inherited() | {"TMPDIR": str(folder.parent)}
    for step in (
        ["venv", "--quiet", "--no-project", "--python", python, str(folder)],
        ["pip", "install", "--compile-bytecode", "--python", str(folder), "-r", str(listing)],
    ):
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*uv, *step],
                env=env,
                cwd=folder.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            while process.poll() is None:
                alive()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            raise InstallError("its requirements could not be installed; the log has uv's output")
