"""The program that installs a conda environment, with py-rattler. It takes an order as JSON.

It is a process of its own so that the keeper can stop it, and log what it prints.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from rattler import ChannelPriority, Gateway, VirtualPackage, install, solve
from rattler.exceptions import SolverError

from gpuq_worker.node.python.interpreter import added_variables
from gpuq_worker.prepare.environments.contents import Contents


async def build(order: dict[str, Any]) -> None:
    prefix, downloads = Path(order["prefix"]), Path(order["downloads"])
    print(f"Solving {len(order['specs'])} conda packages from {', '.join(order['channels'])}")
    records = await _solve(order, Gateway(cache_dir=downloads / "index"))
    await install(
        records, prefix, downloads / "packages", execute_link_scripts=True, show_progress=False
    )
    for record in sorted(records, key=lambda each: each.name.normalized):
        print(f" + {record.name.normalized}={record.version}")
    _replace_hard_links(prefix)
    Contents(variables=_activation(prefix)).save(prefix)


async def _solve(order: dict[str, Any], gateway: Gateway) -> list[Any]:
    async def attempt(priority: ChannelPriority) -> list[Any]:
        return await solve(
            order["channels"],
            order["specs"],
            gateway,
            virtual_packages=VirtualPackage.detect(),
            channel_priority=priority,
            constraints=order["constraints"],
            add_pip_as_python_dependency=True,
        )

    # As conda does by default: the first channel that has a package, unless that has no solution.
    try:
        return await attempt(ChannelPriority.Strict)
    except SolverError:
        return await attempt(ChannelPriority.Disabled)


def _replace_hard_links(prefix: Path) -> None:
    """Replaces hard links into the download cache with copies.

    A shared file's ctime changes whenever another environment links it, which would break the seal.
    """
    for folder, _, names in os.walk(prefix):
        for file in (Path(folder, name) for name in names):
            if not file.is_symlink() and file.stat().st_nlink > 1:
                shutil.copy2(file, copy := prefix / ".copy")
                copy.replace(file)


def _activation(prefix: Path) -> dict[str, str]:
    """The variables that `conda activate` would set."""
    script = 'for each in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$each"; done &>/dev/null; env -0'
    # Later jobs share the result, so the script must not see this job's variables.
    before = {"PATH": f"{prefix}/bin:{os.defpath}"}
    printed = subprocess.check_output(
        ["bash", "-c", script], env=before | {"CONDA_PREFIX": str(prefix)}
    )
    after = dict(os.fsdecode(entry).split("=", 1) for entry in printed.split(b"\0") if entry)
    return added_variables(before, after)


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(build(json.loads(sys.argv[1])))
    except Exception as error:
        print(f"error: {error}")
        status = 1
    sys.stdout.flush()
    os._exit(status)  # The installer's threads outlive it, and can crash an ordinary exit.
