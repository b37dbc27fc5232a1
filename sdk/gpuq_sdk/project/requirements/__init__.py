"""Reads the file that describes a job's environment.

The submit reads it to refuse a wrong one before anything is queued. The worker reads it again in
the job's folder, to learn what to install and which files that depends on.
"""

from collections.abc import Sequence
from pathlib import Path

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project import documents
from gpuq_sdk.project.formats import Format, format_of
from gpuq_sdk.project.requirements import conda, pip_list, pyproject
from gpuq_sdk.project.requirements.model import Requirements


def read(
    root: Path, path: str, extras: Sequence[str] = (), text: str | None = None
) -> Requirements:
    """`path` is relative to `root`, the workdir. With `text`, that stands for the file's content."""
    if text is None:
        text = documents.read_text(root / path, "requirements file")
    found = Requirements(format_of(path), root, path, text)
    if found.format in (Format.PYPROJECT, Format.UV_LOCK):
        pyproject.read(found, extras)
    elif extras:
        raise InvalidArgumentError(
            f"--extra needs a pyproject.toml or a uv.lock; in {path}, write `-e .[{extras[0]}]`"
        )
    elif found.format is Format.CONDA:
        conda.read(found)
    else:
        pip_list.read(found, path, pip_list.logical_lines(text), start=".")
    return found
