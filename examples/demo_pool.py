"""Runs a sweep on an empty cluster. A pool rents stand-in machines, loses one, and releases the rest."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from showing import gpuqctl, heading, run

PROVIDER = Path(__file__).resolve().with_name("gpuq-provider-local")
# It counts to 20, a step each second, and goes on from its last save if it is started again.
TRAIN = (
    "step=$(cat output/step 2> /dev/null || echo 0); echo seed {seed} starts at step $step; "
    "while [ $step -lt 20 ]; do sleep 1; step=$((step + 1)); echo $step > output/step; done"
)


def wait_for(what: str, find: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 180
    while not (found := find()):
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(0.5)
    return found


def read(*arguments: str) -> Any:
    return json.loads(gpuqctl(*arguments, "--json", show=False))


def demo(stack: ExitStack, folder: Path) -> None:
    heading("Start a cluster with no workers, and give it a pool of stand-in machines")
    os.environ["PATH"] += f"{os.pathsep}{PROVIDER.parent}"
    machines = folder / "machines"
    stack.callback(gpuqctl, "down")
    gpuqctl("up", "--port", "0", "--workers", "0")
    limits = ["--max-nodes", "3", "--max-price", "1", "--budget", "5", "--idle", "5s"]
    gpuqctl("pool", "add", "spot", "--provider", "local", *limits, "--option", f"folder={machines}")
    gpuqctl("pool", "offers", "spot")

    heading("Submit a sweep. The pool rents machines, and each installs gpuq and joins")
    gpuqctl("submit", "--param", "seed=1..5", "--checkpoint-every", "1s", "--", "sh", "-c", TRAIN)
    wait_for("the rentals", lambda: len(read("pool", "list")[0]["machines"]) == 3)
    gpuqctl("status")
    job = wait_for("a checkpoint", lambda: [j for j in read("status") if j["checkpoints"][2:]])[0]
    gpuqctl("pool", "list")

    (pool,) = read("pool", "list")
    victim = next(each for each in pool["machines"] if job["worker"].startswith(each["node"]))
    heading(f"The provider takes {victim['node']} away, with job {job['id']} on it")
    request = json.dumps({"options": {"folder": str(machines)}, "id": victim["id"]})
    subprocess.run([PROVIDER, "destroy"], input=request, text=True, capture_output=True, check=True)
    gpuqctl("wait", "1-5")
    gpuqctl("logs", str(job["id"]))
    if read("status", str(job["id"]))[0]["attempt"] != 2:
        sys.exit("the job did not move")

    heading("No job waits any more, so the idle machines are released")
    wait_for("the release", lambda: not read("pool", "list")[0]["machines"])
    gpuqctl("pool", "list")
    gpuqctl("node", "list", "--departed")
    if list(machines.glob("*/label")):
        sys.exit("a machine was left behind")
    heading("Clean up")


if __name__ == "__main__":
    run(demo)
