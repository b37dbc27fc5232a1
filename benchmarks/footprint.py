"""What an idle worker costs its node, and what a command costs its user."""

import compileall
import subprocess
import sys
import time
from pathlib import Path

import psutil

import gpuq_cli
import gpuq_sdk
from benchmarks.bench import cluster, medians, show, timed
from tests.rig import Rig
from tests.rig.gpus import A10

IDLE_SECONDS = 30


def idle_worker(rig: Rig) -> None:
    rig.add_node("box", A10)
    rig.wait(rig.sh("date | tee output/result"))
    worker = psutil.Process(rig.worker("box-gpu0").pid)
    pair = [worker, *worker.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in pair)
    time.sleep(IDLE_SECONDS)
    load = (sum(sum(process.cpu_times()[:2]) for process in pair) - before) / IDLE_SECONDS * 100
    memory = sum(process.memory_full_info().pss for process in pair) / 1e6
    show("an idle GPU worker with its keeper", f"{memory:.0f} MB (PSS)", memory, 70)
    show("its share of a core", f"{load:.2f}%", load, 0.5)


def commands(rig: Rig) -> None:
    # As pip does when it installs the wheel.
    for package in (gpuq_cli, gpuq_sdk):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    floor = [sys.executable, "-c", "import grpc"]
    found = medians(
        31,
        floor=lambda: timed(lambda: subprocess.run(floor, check=True)),
        status=lambda: timed(lambda: rig.ctl("status")),
        submit=lambda: timed(lambda: rig.ctl("submit", "--", "true")),
    )
    for name in ("status", "submit"):
        figures = f"{found[name] * 1000:.0f} ms, `import grpc` {found['floor'] * 1000:.0f} ms"
        show(f"gpuqctl {name}", figures, found[name] / found["floor"], 1.8)


if __name__ == "__main__":
    with cluster() as rig:
        idle_worker(rig)
        commands(rig)
