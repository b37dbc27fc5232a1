"""Runs the tutorial's commands on a terminal, and compares their output with what the page shows."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.rig import until
from tests.rig.rig import BIN, free_port

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def steps():
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.S):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, *shown = step.splitlines()
            yield command, [line for line in shown if line != "..."]


def lasting_words(line):
    """Numbers, paths and the workers' names differ from run to run."""
    return [word for word in line.split() if not re.search(r"[\d/]", word)]


def on_a_terminal(command, **options):
    ours, theirs = os.openpty()
    with subprocess.Popen(
        ["bash", "-c", command], stdout=theirs, stderr=theirs, **options
    ) as child:
        os.close(theirs)
        printed = b""
        with suppress(OSError):  # That is how a terminal ends.
            while data := os.read(ours, 4096):
                printed += data
    os.close(ours)
    assert child.returncode == 0, printed
    return printed.decode()


def test_the_tutorials_commands_print_what_it_shows(home):
    project = shutil.copytree(ROOT / "examples/charlm", home.folder / "charlm")
    env = home.env | {
        "HOME": str(home.folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "COLUMNS": "200",
        "NO_COLOR": "1",
    }
    port = free_port()
    for command, shown in steps():
        if command == "gpuqctl status":
            until(lambda: home.json("status", 1)[0]["checkpoint"])
        command = command.replace("gpuqctl up", f"gpuqctl up --port {port}")
        printed = on_a_terminal(command, env=env, cwd=project)
        printed_words = list(map(lasting_words, printed.splitlines()))
        for line in shown:
            assert lasting_words(line) in printed_words, f"{command} printed:\n{printed}"
