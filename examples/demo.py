"""Trains a PyTorch project twice on a throwaway cluster, kills one run's worker, and compares."""

import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from showing import BIN, gpuqctl, heading, run

PROJECT = os.path.relpath(Path(__file__).with_name("trainers") / "plain_torch")
SUBMIT = ["submit", "--workdir", PROJECT, "--", "python", "src/tinygpt/train.py", "--steps", "120"]
# The model is tiny, and threads that spin would only slow each other down.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def start(stack: ExitStack, *command: str | Path, **options: object) -> subprocess.Popen[bytes]:
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


def await_checkpoint(job: str) -> dict:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        (status,) = json.loads(gpuqctl("status", job, "--json", show=False))
        if status["checkpoint"]:
            return status
        time.sleep(0.3)
    sys.exit("the job took no checkpoint")


def hash_of_weights(checkpoint: Path) -> str:
    weights = torch.load(checkpoint)["model"].values()
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()


def demo(stack: ExitStack, folder: Path) -> None:
    heading("Start a cluster, and join two nodes to it")
    stack.callback(gpuqctl, "down")
    gpuqctl("up", "--port", "0", "--workers", "0")
    join = gpuqctl("token", "create", "--role", "worker", "--name", "demo", "-q", show=False)
    workers = {}
    for node in ("node1", "node2"):
        command = [BIN / "gpuq-worker", "--cpu", "--node", node, "--python", sys.executable]
        print(f"$ GPUQ_JOIN=... gpuq-worker --cpu --node {node} &")
        log = stack.enter_context((folder / f"{node}.log").open("w"))
        workers[f"{node}-cpu"] = start(
            stack, *command, env=os.environ | {"GPUQ_JOIN": join}, stderr=log
        )

    heading("Train a project that knows nothing of gpuq, and kill its worker in mid-training")
    job = gpuqctl(*SUBMIT)
    print(f"$ gpuqctl logs -f {job}", flush=True)
    follower = start(stack, BIN / "gpuqctl", "logs", "-f", job)
    victim = await_checkpoint(job)["worker"]
    workers[victim].kill()
    heading(f"Killed {victim}. Its lease runs out after 15 s of silence")
    follower.wait(120)
    gpuqctl("status", job)

    heading("Train again, undisturbed, and compare")
    reference = gpuqctl(*SUBMIT)
    gpuqctl("wait", job, reference)
    gpuqctl("fetch", job, reference, "-o", str(folder / "results"))
    files = [folder / "results" / each / "out/ckpt.pt" for each in (job, reference)]
    hashes = [hash_of_weights(file) for file in files]
    print(f"resumed:       {hashes[0]}\nuninterrupted: {hashes[1]}")
    (status,) = json.loads(gpuqctl("status", job, "--json", show=False))
    if status["attempts"][-1]["resume"]["verdict"] != "whole":
        sys.exit("the job did not resume whole")
    if hashes[0] != hashes[1]:
        sys.exit("the weights differ")
    print("The weights are identical.")
    heading("Clean up")


if __name__ == "__main__":
    run(demo)
