"""Finds etcd and MinIO, or installs conda-forge's builds of them into the user's cache."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from gpuq_sdk.errors import StateError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.join import cache_folder

INSTALL_SECONDS = 600
_PACKAGES = {"etcd": "etcd>=3.4", "minio": "minio-server"}
_REMEDIES = {
    "etcd": "install it (`apt install etcd-server`, or `conda install -c conda-forge etcd`)",
    "minio": "install it (`conda install -c conda-forge minio-server`), or give `--store URL --bucket B`",
}


def find(program: str, note: Callable[[str], None], package: str = "") -> str:
    """Returns the program's path. If PATH has none that will do, one is installed in the user's cache."""
    found = shutil.which(program)
    if found and not (program == "etcd" and _is_old_etcd(found)):
        return os.path.abspath(found)
    cache = cache_folder()
    prefix = cache / program
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((prefix / "installed").exists() and (prefix / "bin" / program).exists()):
            _install(program, package or _PACKAGES[program], prefix, note)
    return str(prefix / "bin" / program)


def _is_old_etcd(path: str) -> bool:
    """Whether this etcd is older than 3.4, and so lacks flags that the embedded cluster needs."""
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    return re.search(r"etcd Version: (2|3\.[0-3])\.", said) is not None


def _install(program: str, package: str, prefix: Path, note: Callable[[str], None]) -> None:
    remedy = _REMEDIES.get(program, "install it")
    if program == "etcd" and platform.machine() != "x86_64":
        raise StateError(
            f"etcd 3.4 or later is not on PATH, and conda-forge has none for {platform.machine()}; {remedy}"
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
