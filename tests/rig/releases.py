"""Other releases: earlier ones from the repository's history, and fresh builds of today's source."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

from uv import find_uv_bin

from tests.rig.projects import git

ROOT = Path(__file__).parents[2]
FIRST, LAST = "46905d0", "6a3bd0c"


def why_first_cannot_run():
    if sys.version_info >= (3, 14):
        return "the first release hangs on every transfer under Python 3.14"
    try:
        git(ROOT, "cat-file", "-e", FIRST)
    except (OSError, subprocess.CalledProcessError):
        return "needs git, and the repository's history"
    return ""


def unpack(commit, folder):
    with tarfile.open(fileobj=BytesIO(git(ROOT, "archive", commit))) as archive:
        archive.extractall(folder, filter="data")


def variables_for(commit, folder):
    """Unpacks a release, and returns the variables under which this Python runs it instead."""
    unpack(commit, folder)
    return {"PYTHONPATH": os.pathsep.join(map(str, [folder / "sdk", *folder.glob("services/*")]))}


def build(folder, version, changes=None, commit=None):
    """Builds today's source, or a commit's, as a wheel of this version, and installs it alone in `folder`.

    `changes` maps a source file's path to text that is added at its end. Returns the variables under
    which this Python runs that build.
    """
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        if commit:
            unpack(commit, source)
        else:
            shutil.copytree(
                ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build")
            )
        (source / "scripts/version.py").write_text(f"def from_git():\n    return {version!r}\n")
        for path, text in (changes or {}).items():
            (source / path).write_text((source / path).read_text() + text)
        flags = ["--quiet", "--no-deps", "--no-cache", "--reinstall", "--python", sys.executable]
        subprocess.run(
            [find_uv_bin(), "pip", "install", *flags, "--target", folder, source], check=True
        )
    return {"PYTHONPATH": str(folder)}
