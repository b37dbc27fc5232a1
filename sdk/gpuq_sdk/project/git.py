"""What git says of a folder: what it ignores there, and which commit is checked out."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.errors import InvalidArgumentError

TIMEOUT_SECONDS = 120
_VERSION_FROM_GIT = re.compile(rb"[-_]scm|[-_]vcs|dynamic[-_]versioning|dunamai")
# These variables are removed, or in a git hook git would answer about the hook's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


def is_in_checkout(folder: Path) -> bool:
    folder = folder.absolute()
    return any((each / ".git").exists() for each in (folder, *folder.parents))


def is_installed() -> bool:
    return shutil.which("git") is not None


def commit_of(folder: Path) -> str:
    """The commit, such as 1a2b3c4d5e6f or 1a2b3c4d5e6f-dirty, or "" outside a checkout."""
    found = _asked(folder, "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    return found.decode().strip()


def describe(folder: Path) -> str:
    """Such as v1.2.0-3-g1a2b3c4, for a project whose build takes its version from git; else ""."""
    files = (folder / name for name in ("pyproject.toml", "setup.py", "setup.cfg"))
    if not any(file.is_file() and _VERSION_FROM_GIT.search(file.read_bytes()) for file in files):
        return ""
    flags = ("--tags", "--long", "--always", "--abbrev=40", "--match=*[0-9]*")
    return _asked(folder, "describe", *flags).decode(errors="replace").strip()


def empty_submodules(folder: Path) -> list[str]:
    if not (folder / ".gitmodules").exists():
        return []
    lines = os.fsdecode(_asked(folder, "submodule", "status")).splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith("-")]


def _asked(folder: Path, *arguments: str) -> bytes:
    """What git answers, or nothing outside a checkout and before its first commit."""
    if is_in_checkout(folder) and is_installed():
        with suppress(InvalidArgumentError):
            return _git(folder, *arguments)
    return b""


def ignored_in(folder: Path) -> set[bytes] | None:
    """The untracked files and folders that git ignores, but not those inside nested checkouts.

    It returns None if the folder is not in a checkout, or if git ignores the whole folder, as a
    repository of dotfiles does with a project in the home folder.
    """
    try:
        prefix = _git(folder, "rev-parse", "--show-prefix").removesuffix(b"\n")
    except InvalidArgumentError as error:
        if "not a git repository" in str(error):  # A copy of a submodule, or an emptied .git.
            return None
        raise
    flags = ("--ignored=matching", "--untracked-files=all", "--ignore-submodules", "--no-renames")
    records = _git(folder, "status", "--porcelain", "-z", *flags, ".").split(b"\0")
    paths = [record[3:] for record in records if record.startswith(b"!! ")]
    if any(prefix.startswith(path) for path in paths if path.endswith(b"/")):
        return None
    return {path.removeprefix(prefix).rstrip(b"/") for path in paths}


def is_tracked(file: Path) -> bool:
    return bool(_asked(file.parent, "--literal-pathspecs", "ls-files", "--", file.name))


def _git(folder: Path, *arguments: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(
            command, env=env | {"LC_ALL": "C"}, capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        cause = "it took too long"
    else:
        if done.returncode == 0:
            return done.stdout
        cause = os.fsdecode(done.stderr).strip().partition("\n")[0]
    raise InvalidArgumentError(
        f"git cannot tell which files of {folder} are ignored ({cause}); make `git status` work there"
    )
