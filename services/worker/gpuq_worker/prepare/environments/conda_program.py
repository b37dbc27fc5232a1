"""The program that installs a conda environment, with py-rattler. It takes an order as JSON.

It is a process of its own so that the keeper can stop it, and log what it prints.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from rattler import ChannelPriority, Gateway, MatchSpec, Platform, VirtualPackage, install, solve
from rattler.exceptions import SolverError

from gpuq_worker.node.python.interpreter import added_variables
from gpuq_worker.prepare.environments.contents import Contents

_FRAMEWORKS = ("pytorch", "tensorflow", "jaxlib")
_KEPT_AT_THEIR_VERSIONS = ("python", "cudatoolkit", "pytorch-cuda", "cuda-version", *_FRAMEWORKS)


async def build(order: dict[str, Any]) -> None:
    prefix, downloads = Path(order["prefix"]), Path(order["downloads"])
    print(f"Solving {len(order['specs'])} conda packages from {', '.join(order['channels'])}")
    gateway = Gateway(cache_dir=downloads / "index")
    specs = [MatchSpec(text) for text in order["specs"]]
    notes = []
    try:
        records = await _solve(order, specs, gateway)
    except SolverError:
        if not order["is_export"]:
            raise
        records = await _solve_export(order, specs, gateway)
        notes = _differences(specs, records)
    await install(
        records, prefix, downloads / "packages", execute_link_scripts=True, show_progress=False
    )
    for record in sorted(records, key=lambda each: each.name.normalized):
        print(f" + {record.name.normalized}={record.version}")
    _replace_hard_links(prefix)
    Contents(variables=_activation(prefix), notes=notes).save(prefix)


async def _solve_export(
    order: dict[str, Any], specs: list[MatchSpec], gateway: Gateway
) -> list[Any]:
    """An export has the builds, and the system libraries, of its own machine and channels.

    Python's packages and CUDA keep their versions, and the solver chooses the libraries below them.
    """
    names = [_name(spec) for spec in specs]
    platforms = [Platform.current(), Platform("noarch")]
    found = await gateway.query(order["channels"], platforms, names, recursive=False)
    offered: dict[str, list[Any]] = {}
    for record in (record for listed in found for record in listed):
        offered.setdefault(record.name.normalized, []).append(record)
    versions: dict[str, tuple[str, list[Any]]] = {}
    for name, spec in zip(names, specs, strict=True):
        exact = (spec.version or "*").lstrip("=")
        near = ".".join(exact.split(".")[:2]) + ".*"
        for text in (f"{name} {spec.version or '*'}", f"{name} {near}", name):
            if matching := list(filter(MatchSpec(text).matches, offered.get(name, ()))):
                # A pip section adds a bare `python`, which must not replace the file's own.
                versions.setdefault(name, (text, matching))
                break
    needed = {
        each.split()[0] for _, records in versions.values() for r in records for each in r.depends
    }
    loose = {}
    for name, (text, records) in versions.items():
        is_pythons = any(each.split()[0] == "python" for each in records[0].depends)
        # An older PyTorch allows any MKL, but cannot be imported with a new one.
        if is_pythons or name in (*_KEPT_AT_THEIR_VERSIONS, "mkl"):
            loose[name] = text
        elif name not in needed and not name.startswith(("_", "lib")):
            loose[name] = name
    try:
        return await _solve(order, [MatchSpec(text) for text, _ in versions.values()], gateway)
    except SolverError:
        return await _solve_by_yielding(order, loose, gateway)


async def _solve_by_yielding(
    order: dict[str, Any], wanted: dict[str, str], gateway: Gateway
) -> list[Any]:
    """Frees the version of one package that the solver blames at a time, until there is a solution."""
    while True:
        try:
            return await _solve(order, [MatchSpec(text) for text in wanted.values()], gateway)
        except SolverError as error:
            blamed = [
                word
                for word in re.findall(r"[\w.-]+", str(error))
                if wanted.get(word, word) != word and word not in _KEPT_AT_THEIR_VERSIONS
            ]
            if not blamed:
                raise
            # The solver names a package before the ones that it needs.
            wanted = wanted | {blamed[-1]: blamed[-1]}


def _differences(specs: list[MatchSpec], records: list[Any]) -> list[str]:
    """Names Python's packages first, since those matter most."""
    installed = {record.name.normalized: record for record in records}
    changed = []
    for spec in specs:
        if (record := installed.get(name := _name(spec))) is None:
            changed.append((1, f"no {name}"))
        elif not MatchSpec(f"{name} {spec.version or '*'}").matches(record):
            is_pythons = name == "python" or any(e.startswith("python ") for e in record.depends)
            changed.append((0 if is_pythons else 2, f"{name} {record.version}"))
    texts = [text for _, text in sorted(changed)]
    print(*(f" ! {text}" for text in texts), sep="\n")
    more = f" and {len(texts) - 8} more changes" if len(texts) > 8 else ""
    listed = f": it has {', '.join(texts[:8])}{more}" if texts else ", at the same versions"
    return [f"the exported conda builds cannot be had here, so it has others{listed}"]


def _name(spec: MatchSpec) -> str:
    return re.split(r"[\s=<>!~\[]", str(spec).rpartition("::")[2])[0].lower()


async def _solve(order: dict[str, Any], specs: list[MatchSpec], gateway: Gateway) -> list[Any]:
    async def attempt(priority: ChannelPriority) -> list[Any]:
        return await solve(
            order["channels"],
            specs,
            gateway,
            virtual_packages=VirtualPackage.detect(),
            channel_priority=priority,
            constraints=[MatchSpec(text) for text in order["constraints"]],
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
