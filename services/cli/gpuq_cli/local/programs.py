"""Finds etcd, MinIO and nginx, or installs conda-forge's builds of them into the user's cache."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from gpuq_sdk.contract.machines import etcd_releases
from gpuq_sdk.errors import StateError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.join import cache_folder

INSTALL_SECONDS = 600
ETCD_VARIABLES = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() == "aarch64" else {}
"""etcd 3.4 runs on ARM only if it is told to."""
_PACKAGES = {"etcd": "etcd>=3.4", "minio": "minio-server", "nginx": "nginx>=1.22"}
_OLDEST = {"etcd": (3, 4), "nginx": (1, 22)}
"""Older releases lack flags that the embedded cluster needs."""
_REMEDIES = {
    "etcd": "install it (`apt install etcd-server`, or a release from etcd.io)",
    "nginx": "install 1.22 or later (`apt install nginx-light`), or give `--store URL --bucket B`",
    "minio": "install it (`conda install -c conda-forge minio-server`), or give `--store URL --bucket B`",
}


_ELSEWHERE = {
    "etcd": _REMEDIES["etcd"],
    "minio": "build it (`go install github.com/minio/minio@latest`), or give `--store URL --bucket B`",
}
"""The remedies on another processor than x86-64."""


def find(program: str, note: Callable[[str], None], package: str = "") -> str:
    """Returns the program's path. If PATH has none that will do, one is installed in the user's cache."""
    if found := _on_path(program):
        return found
    cache = cache_folder()
    prefix = cache / program
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((prefix / "installed").exists() and (prefix / "bin" / program).exists()):
            _install(program, package or _PACKAGES[program], prefix, note)
    return str(prefix / "bin" / program)


def better_etcd(present: str) -> str:
    """Returns the etcd on PATH if it is free of the present one's faults, and can read its data."""
    if (other := _on_path("etcd")) in ("", present):
        return present
    old, new = _release(present, "etcd"), _release(other, "etcd")
    is_next = new[0] == old[0] and new[1] - old[1] in (0, 1)
    has_faults = etcd_releases.has_unsafe_defragmentation
    return other if is_next and has_faults(old) and not has_faults(new) else present


def _on_path(program: str) -> str:
    found = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    is_too_old = found and program in _OLDEST and _release(found, program) < _OLDEST[program]
    return os.path.abspath(found) if found and not is_too_old else ""


def _release(path: str, program: str) -> etcd_releases.Release:
    command = [path, "-v" if program == "nginx" else "--version"]
    env = {**os.environ, **ETCD_VARIABLES}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return etcd_releases.parse(done.stdout or done.stderr)


def _install(program: str, package: str, prefix: Path, note: Callable[[str], None]) -> None:
    remedy = _REMEDIES.get(program, "install it")
    if program in _ELSEWHERE and platform.machine() != "x86_64":
        raise StateError(
            f"no {program} that will do is on PATH, and conda-forge has none for {platform.machine()}; "
            f"{_ELSEWHERE[program]}"
        )
    note(f"installing {program} from conda-forge into {prefix}")
    remove_tree(prefix)
    # The installer gets its own process, since its threads outlive it and can crash a later exit.
    command = [sys.executable, "-P", "-m", __name__, package, str(prefix)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=INSTALL_SECONDS)
        cause = done.returncode and (done.stdout.strip() or "the installer failed")
    except subprocess.TimeoutExpired:
        cause = "it took too long"
    if cause:
        raise StateError(
            f"{program} is not on PATH, and could not be downloaded ({cause}); {remedy}"
        )
    (prefix / "installed").touch()


async def _solve_and_install(package: str, prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = prefix.parent / "downloads"
    gateway = Gateway(cache_dir=downloads / "index")
    records = await solve(
        ["conda-forge"], [package], gateway, virtual_packages=VirtualPackage.detect()
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_solve_and_install(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:
        print(str(error).strip().partition("\n")[0][:100], flush=True)
        os._exit(1)
    os._exit(0)
