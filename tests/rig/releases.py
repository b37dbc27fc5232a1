"""Earlier releases, taken from the repository's history."""

import os
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

from tests.rig.projects import git

ROOT = Path(__file__).parents[2]
FIRST = "46905d0"


def why_first_cannot_run():
    if sys.version_info >= (3, 14):
        return "the first release hangs on every transfer under Python 3.14"
    try:
        git(ROOT, "cat-file", "-e", FIRST)
    except (OSError, subprocess.CalledProcessError):
        return "needs git, and the repository's history"
    return ""


def variables_for(commit, folder):
    """Unpacks a release, and returns the variables under which this Python runs it instead."""
    with tarfile.open(fileobj=BytesIO(git(ROOT, "archive", commit, "sdk", "services"))) as archive:
        archive.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(map(str, [folder / "sdk", *folder.glob("services/*")]))}
