"""Packs the coordinator's own gpuq packages as a virtual environment that works in any folder."""

import io
import tarfile
from importlib import metadata, util
from pathlib import Path

from gpuq_coordinator.releases import base
from gpuq_sdk.contract.limits import DISTRIBUTION

_PACKAGES = ("gpuq_sdk", "gpuq_host", "gpuq_hook", "gpuq_worker", "gpuq_cli")
_PROGRAMS = {"gpuq-worker": "gpuq_worker", "gpuqctl": "gpuq_cli"}
_SITE = f"lib/python{base.PYTHON}/site-packages"
_WRAPPER = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/python" -I -m {module} "$@"\n'

Files = dict[str, bytes]


def own_files() -> Files:
    """The installed packages' files, by their paths in the archive."""
    own = metadata.distribution(DISTRIBUTION)
    description = f"Metadata-Version: 2.1\nName: {DISTRIBUTION}\nVersion: {own.version}\n"
    files = {f"{_SITE}/{DISTRIBUTION}-{own.version}.dist-info/METADATA": description.encode()}
    for name in _PACKAGES:
        spec = util.find_spec(name)
        assert spec is not None and spec.origin is not None
        folder = Path(spec.origin).parent
        for file in sorted(folder.rglob("*.py")):
            files[f"{_SITE}/{name}/{file.relative_to(folder)}"] = file.read_bytes()
    for program, module in _PROGRAMS.items():
        files[f"bin/{program}"] = _WRAPPER.format(module=module).encode()
    return files | {"pyvenv.cfg": b"include-system-site-packages = false\n"}


def pack(files: Files, name: str, base_name: str) -> bytes:
    dependencies = {f"{_SITE}/base.pth": f"../../../../{base_name}/{base.PACKAGES}\n".encode()}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        for path, content in (files | dependencies).items():
            entry = tarfile.TarInfo(f"{name}/{path}")
            entry.size = len(content)
            entry.mode = 0o755 if path.startswith("bin/") else 0o644
            archive.addfile(entry, io.BytesIO(content))
        link = tarfile.TarInfo(f"{name}/bin/python")
        link.type = tarfile.SYMTYPE
        link.linkname = f"../../{base_name}/bin/python{base.PYTHON}"
        archive.addfile(link)
    return packed.getvalue()
