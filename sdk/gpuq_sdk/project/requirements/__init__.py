"""Reads the file that describes a job's environment.

The submit reads it to refuse a wrong one before anything is queued. The worker reads it again in
the job's folder, to learn what to install and which files that depends on.
"""

import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project import documents
from gpuq_sdk.project.formats import OF_PROJECTS, Format, format_of
from gpuq_sdk.project.requirements import conda, pip_list, pyproject
from gpuq_sdk.project.requirements.model import Requirements

_LOCKS = ("uv.lock", "poetry.lock")


def read(
    root: Path,
    path: str,
    extras: Sequence[str] = (),
    text: str | None = None,
    travels: Callable[[str], bool] = lambda path: True,
) -> Requirements:
    """`path` is relative to `root`, the workdir. With `text`, that stands for the file's content.

    A pyproject.toml gives way to the lock file beside it, as in its own tool, if that file `travels`.
    """
    if format_of(path) is Format.PYPROJECT:
        locks = (posixpath.join(posixpath.dirname(path), name) for name in _LOCKS)
        path = next((lock for lock in locks if (root / lock).is_file() and travels(lock)), path)
    if text is None:
        most = documents.MAX_LOCK_SIZE if path.endswith(_LOCKS) else documents.MAX_SIZE
        text = documents.read_text(root / path, "requirements file", most)
    found = Requirements(format_of(path), root, path, text)
    if found.format in OF_PROJECTS:
        pyproject.read(found, extras)
    elif extras:
        raise InvalidArgumentError(
            f"--extra needs a pyproject.toml or its lock file; in {path}, write `-e .[{extras[0]}]`"
        )
    elif found.format is Format.CONDA:
        conda.read(found)
    else:
        pip_list.read(found, path, pip_list.logical_lines(text), start=".")
    return found
