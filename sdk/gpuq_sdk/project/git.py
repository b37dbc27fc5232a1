"""What git says of a folder: what it ignores there, and which commit is checked out."""

import os
import shutil
import subprocess
from pathlib import Path

from gpuq_sdk.errors import InvalidArgumentError

TIMEOUT_SECONDS = 120
# These variables are removed, or in a git hook git would answer about the hook's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


def is_in_checkout(folder: Path) -> bool:
    folder = folder.absolute()
    return any((each / ".git").exists() for each in (folder, *folder.parents))


def is_installed() -> bool:
    return shutil.which("git") is not None


def commit_of(folder: Path) -> str:
    """The commit, such as 1a2b3c4d5e6f or 1a2b3c4d5e6f-dirty, or "" outside a checkout."""
    if not (is_in_checkout(folder) and is_installed()):
        return ""
    try:
        found = _git(folder, "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    except InvalidArgumentError:  # It has no commit yet.
        return ""
    return found.decode().strip()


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
    if not (is_in_checkout(file.parent) and is_installed()):
        return False
    try:
        return bool(_git(file.parent, "--literal-pathspecs", "ls-files", "--", file.name))
    except InvalidArgumentError:
        return False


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
