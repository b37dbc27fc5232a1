"""The package as users get it: outside the checkout, and not as root."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from uv import find_uv_bin

from gpuq_cli.local import programs
from tests.e2e.conftest import Home
from tests.rig.rig import free_port

ROOT = Path(__file__).parents[2]
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def run(*command, **options):
    subprocess.run(command, check=True, capture_output=True, **options)


def python_for_anyone():
    """Root's own interpreter may lie in root's home."""
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        try:
            run(python, "-c", "import sys; assert sys.version_info >= (3, 11)", **NOBODY)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    return pytest.skip("no Python 3.11 that an ordinary user can run")


class InstalledHome(Home):
    def ctl(self, *arguments, **options):
        return super().ctl(
            *arguments, program=self.folder / "venv/bin/gpuqctl", **NOBODY, **options
        )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_up_submit_and_fetch(tmp_path, source):
    uv, checkout = find_uv_bin(), tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    if source == "wheel":
        run(uv, "build", "--wheel", "--python", sys.executable, cwd=checkout)
        (requirement,) = (checkout / "dist").glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            run(*git, *step, cwd=checkout)
        requirement = f"git+file://{checkout}"

    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).chmod(0o777)
        run(uv, "venv", "--python", python_for_anyone(), folder / "venv")
        pinned = ["-c", ROOT / "constraints.txt", "--compile-bytecode"]
        run(uv, "pip", "install", "--python", folder / "venv", *pinned, requirement)
        shutil.rmtree(checkout)
        for name in ("etcd", "minio"):
            shutil.copy(programs.find(name, print), folder / "venv/bin")
        (folder / "job.sh").write_text("id -u > output/uid; mkdir -m 500 output/locked\n")

        with closing(InstalledHome(folder)) as home:
            home.env |= {"HOME": scratch, "PATH": f"{folder}/venv/bin:/usr/bin:/bin"}
            home.ctl("up", "--port", free_port())
            home.ctl("submit", "--wait", "--dataset", "job.sh", "job.sh")
            home.ctl("fetch", 1, "-o", "results")
            assert int((folder / "results" / "uid").read_text()) != 0
