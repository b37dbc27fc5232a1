"""Builds the base archive from conda-forge's Python and from wheels, for any kind of machine.

It runs as a process of its own, since the installers' threads outlive them.
"""

import asyncio
import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuq_sdk.contract.limits import DISTRIBUTION
from gpuq_sdk.files import remove_tree

PYTHON = "3.12"
GLIBC = "2.28"
RECIPE = 1
"""Raise this when the same versions would give another archive."""
PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
PACKAGES = "packages"
"""The folder of gpuq's dependencies. A job that gets this Python does not see them."""

# OpenSSL looks for the public CAs in the folder in which the archive was built.
_SITE_CUSTOMIZE = """\
import os, sys

for bundle in (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    os.path.join(sys.base_prefix, "ssl", "cacert.pem"),
):
    if os.path.exists(bundle):
        os.environ.setdefault("SSL_CERT_FILE", bundle)
"""


def installed_versions() -> list[str]:
    """All that gpuq depends on, as NAME==VERSION, in the versions that run here."""
    found: dict[str, str] = {}
    waiting = list(_dependencies(DISTRIBUTION))
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = metadata.version(name)
            waiting += _dependencies(name)
    return [f"{name}=={version}" for name, version in sorted(found.items())]


def _dependencies(name: str) -> Iterator[str]:
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield canonicalize_name(requirement.name)


def build(machine: str, archive: Path, versions: list[str]) -> None:
    name = archive.name.removesuffix(".tar.gz")
    with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".build-") as scratch:
        prefix = Path(scratch, name)
        draft = Path(scratch, "draft")
        asyncio.run(_install_python(machine, prefix, archive.parents[1] / "downloads"))
        _install_wheels(machine, prefix / PACKAGES, versions)
        (prefix / f"lib/python{PYTHON}/sitecustomize.py").write_text(_SITE_CUSTOMIZE)
        # A job that gets this Python has its bin/ on PATH, where conda's tools would hide the node's.
        tools = (each for each in (prefix / "bin").iterdir() if not each.name.startswith("python"))
        for unused in (*tools, prefix / "share", prefix / "man", prefix / "conda-meta"):
            remove_tree(unused)
        with tarfile.open(draft, "w:gz", compresslevel=4) as packed:
            packed.add(prefix, name)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(archive)


async def _install_python(machine: str, prefix: Path, downloads: Path) -> None:
    import rattler

    system = {"__unix": "0", "__linux": "4.18", "__glibc": GLIBC}
    platform = rattler.Platform(PLATFORMS[machine])
    records = await rattler.solve(
        ["conda-forge"],
        [f"python={PYTHON}"],
        rattler.Gateway(cache_dir=downloads / "index"),
        platforms=[platform, "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in system.items()
        ],
    )
    cache = downloads / "packages"
    await rattler.install(records, prefix, cache, platform=platform, show_progress=False)


def _install_wheels(machine: str, folder: Path, versions: list[str]) -> None:
    from uv import find_uv_bin

    flags = [
        f"--target={folder}",
        f"--python={sys.executable}",
        f"--python-version={PYTHON}",
        f"--python-platform={machine}-manylinux_{GLIBC.replace('.', '_')}",
        "--only-binary=:all:",
        "--link-mode=copy",
    ]
    command = [find_uv_bin(), "pip", "install", "--quiet", *flags, *versions]
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    if done.returncode:
        raise RuntimeError(done.stderr)


def build_once(machine: str, archive: Path, versions: list[str]) -> None:
    """Another coordinator on this machine may be building it, or one that has died may still be."""
    with (archive.parent / "lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for left_behind in archive.parent.glob(".build-*"):
            remove_tree(left_behind)
        if not archive.exists():
            build(machine, archive, versions)


if __name__ == "__main__":
    try:
        build_once(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    except Exception as error:
        print(" ".join(str(error).split())[:400], flush=True)
        os._exit(1)
    os._exit(0)
