"""The package's version, which the build reads from here.

Each commit has a version of its own, so that pip never takes a newer commit for one it has.
"""

import subprocess
from pathlib import Path

SERIES = "0.1"
ROOT = Path(__file__).parents[1]


def from_git() -> str:
    """Such as 0.1.240+g1a2b3c4: the number of commits, and the last one's hash."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True).strip()

    if not (ROOT / ".git").exists():  # An archive of the source has no history.
        return f"{SERIES}.0+unknown"
    commit = git("describe", "--always", "--dirty=.dirty", "--exclude=*")
    return f"{SERIES}.{git('rev-list', '--count', 'HEAD')}+g{commit}"
