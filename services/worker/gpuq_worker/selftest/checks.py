"""The checks, each of which says what it has found, and for a fault the remedy."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from gpuq_hook import names
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.units import GIB, MIB, format_size
from gpuq_sdk.errors import StateError
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper import confinement, landlock
from gpuq_worker.node import cuda_proof
from gpuq_worker.node import gpu as gpus
from gpuq_worker.node.guests import reachable_devices
from gpuq_worker.node.python import hook_code
from gpuq_worker.selftest import training

# What today's PyTorch needs, and about what it takes with its libraries, twice.
TODAYS_TORCH = cuda.Needs((13, 0), 7.5)
ROOM = 15 * GIB
SHARED_MEMORY = GIB
COMPILE_SECONDS = 60
TRAINING_SECONDS = 300
_DRIVER_REMEDY = "see that nvidia-smi works, and reboot after a driver's update; or give --cpu"
_CUDA_REMEDY = (
    "see dmesg for Xid errors and that /dev/nvidia-uvm exists, start nvidia-fabricmanager on a machine "
    "with NVSwitch, and else reset the GPU or reboot"
)


class Grade(Enum):
    """A warning names what some jobs would miss, and a fault what keeps the machine from working."""

    OK = "ok"
    WARNING = "warning"
    FAULT = "FAULT"


class Finding(NamedTuple):
    """The outcome of one check."""

    grade: Grade
    subject: str
    detail: str
    remedy: str = ""


def run(state_dir: Path, python: str, *, index: int | None, is_cpu: bool) -> Iterator[Finding]:
    """`index` picks one GPU."""
    working: list[Gpu] = []
    if not is_cpu:
        yield from _gpus(index, working)
    parent = next(each for each in (state_dir, *state_dir.parents) if each.exists())
    try:
        with tempfile.TemporaryDirectory(prefix="gpuq-check-", dir=parent) as name:
            scratch = Path(name)
            yield from _disk(scratch)
            yield _compiler(scratch)
            yield _confinement(scratch, working)
            if working or is_cpu:
                yield _training(scratch, python, working)
    except OSError as error:
        detail = f"cannot write in {parent} ({error.strerror})"
        yield Finding(
            Grade.FAULT, "disk", detail, "give --state-dir a folder of your own, with room"
        )


def _gpus(index: int | None, working: list[Gpu]) -> Iterator[Finding]:
    try:
        present = gpus.discover()
    except StateError as error:
        yield Finding(Grade.FAULT, "driver", str(error).partition(";")[0], _DRIVER_REMEDY)
        return
    chosen = gpus.visible(present) if index is None else [g for g in present if g.index == index]
    if not chosen:
        yield Finding(Grade.FAULT, "driver", "found no NVIDIA GPU to test", _DRIVER_REMEDY)
        return
    yield Finding(
        Grade.OK, "driver", f"supports CUDA {chosen[0].cuda_version or 'of an unknown version'}"
    )
    for number, why in gpus.unreachable().items():
        detail = f"cannot be reached ({why}), so jobs get the others by their UUIDs"
        yield Finding(Grade.WARNING, f"GPU {number}", detail, "check it with nvidia-smi")
    for gpu in chosen:
        finding = _gpu(gpu)
        working += [gpu] if finding.grade is not Grade.FAULT else []
        yield finding


def _gpu(gpu: Gpu) -> Finding:
    subject = f"GPU {gpu.index}"
    card = f"{gpu.model}, {format_size(gpu.memory_bytes)}"
    reading = gpus.in_background(lambda: gpus.read(gpu)).result(4 * gpus.HANG_SECONDS)
    if reading.fault:
        return Finding(Grade.FAULT, subject, f"{card}: {reading.fault}")
    proof = gpus.prove(gpu)
    if proof.fault:
        return Finding(Grade.FAULT, subject, f"{card}: {proof.fault}", _CUDA_REMEDY)
    has = cuda.version_of(gpu.cuda_version), gpu.compute_capability
    if not TODAYS_TORCH.met_by(*has):
        detail = f"{card} has {cuda.describe(*has)}, and today's PyTorch needs {TODAYS_TORCH}"
        return Finding(Grade.WARNING, subject, detail, "update the driver, or pin an older build")
    if reading.use:
        detail = f"{card} works, but would count as occupied: {reading.use}"
        return Finding(Grade.WARNING, subject, detail, "end that, or give --ignore-occupied")
    name = "its index leads CUDA to another card, so jobs get its UUID" if proof.needs_uuid else ""
    return Finding(Grade.OK, subject, f"{card}: CUDA works, and {name or 'its index is this card'}")


def _disk(scratch: Path) -> Iterator[Finding]:
    with (scratch / "sample").open("wb") as file:
        file.write(os.urandom(MIB))
        os.fsync(file.fileno())
    free = shutil.disk_usage(scratch).free
    detail = f"{format_size(free)} free under {scratch.parent}"
    if os.statvfs(scratch).f_flag & os.ST_NOEXEC:
        remedy = "give --state-dir a folder on another disk"
        yield Finding(Grade.FAULT, "disk", f"programs may not run under {scratch.parent}", remedy)
    elif free < ROOM:
        remedy = (
            f"an environment with PyTorch needs {format_size(ROOM)}; free some, or give --state-dir"
        )
        yield Finding(Grade.WARNING, "disk", detail, remedy)
    else:
        yield Finding(Grade.OK, "disk", detail)
    shared = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    if shared < SHARED_MEMORY:
        detail = f"has {format_size(shared)}, which is too little for data loaders"
        yield Finding(Grade.WARNING, "/dev/shm", detail, "start the container with --shm-size=8g")


def _compiler(scratch: Path) -> Finding:
    remedy = "install gcc and libc6-dev, which torch.compile and Triton need"
    if not (program := shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")):
        return Finding(Grade.WARNING, "C compiler", "there is none", remedy)
    (source := scratch / "sample.c").write_text(
        "#include <stdlib.h>\nvoid *f() { return malloc(1); }\n"
    )
    command = [program, "-shared", "-fPIC", "-o", str(scratch / "sample.so"), str(source)]
    if failure := _failure_of(command, os.environ, COMPILE_SECONDS):
        return Finding(Grade.WARNING, "C compiler", f"{program} fails: {failure}", remedy)
    return Finding(Grade.OK, "C compiler", f"{program} builds a library")


def _confinement(scratch: Path, working: list[Gpu]) -> Finding:
    if not landlock.enforced():
        detail = (
            "the kernel has no Landlock, so the jobs of users who are no admins can read all files"
        )
        return Finding(
            Grade.WARNING, "confinement", detail, "use Linux 5.13 or later, with Landlock on"
        )

    def confined(command: list[str], env: Mapping[str, str]) -> bytes:
        limits = confinement.Confinement(readable=["/"], devices=reachable_devices())
        order = {
            "confinement": vars(limits),
            "folder": str(scratch),
            "command": command,
            "env": dict(env),
        }
        return subprocess.check_output(
            [sys.executable, "-m", confinement.__name__],
            input=json.dumps(order).encode(),
            stderr=subprocess.DEVNULL,
            timeout=cuda_proof.PROOF_SECONDS,
        )

    outside = scratch.with_name(f"{scratch.name}-outside")
    confined(["/bin/sh", "-c", '(: > "$0"); true', str(outside)], {})
    if outside.exists():
        outside.unlink()
        return Finding(Grade.FAULT, "confinement", "a confined command wrote outside its folder")
    if working and (fault := gpus.prove(working[0], confined).fault):
        remedy = "give --trust-users, or let only admins use this node"
        return Finding(Grade.FAULT, "confinement", f"in a confined job, {fault}", remedy)
    return Finding(
        Grade.OK, "confinement", "holds" + (", and CUDA works inside it" if working else "")
    )


def _training(scratch: Path, python: str, working: list[Gpu]) -> Finding:
    orders = {"folders": [str(scratch)], "variables": [], "added": [], "records": [], "saves": {}}
    orders |= {"declined": [], "tracked": []}
    switches = dict.fromkeys(("may_choose", "has_on_resume", "save_every", "trusts_saves"), 0)
    (scratch / names.ORDERS).write_text(json.dumps(orders | switches))
    (scratch / names.WRITABLE).mkdir()
    (scratch / names.EVENTS).touch()
    shutil.copy(training.__file__, script := scratch / "train.py")
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPUQ_")}
    env |= {"GPUQ_HOOK": str(scratch), "PYTHONPATH": str(hook_code.HookCode(scratch).folder)}
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in working[:1])
    failure = _failure_of([python, str(script)], env, TRAINING_SECONDS)
    if failure == training.NO_TORCH:
        return Finding(Grade.OK, "training", f"not tried, since {python} has no PyTorch")
    if failure:
        remedy = (
            "install a PyTorch that is built for this GPU and its driver, or give another --python"
        )
        return Finding(Grade.FAULT, "training", f"a step has failed: {failure}", remedy)
    events = [json.loads(line) for line in (scratch / names.EVENTS).read_text().splitlines()]
    step = f"PyTorch takes steps on the {'GPU' if working else 'CPU'}"
    if not {"training", "record", "saved"} <= {each["event"] for each in events}:
        why = next((each["why"] for each in events if each["event"] == "aside"), "it told nothing")
        detail = f"{step}, but the hook does not follow them ({why})"
        return Finding(
            Grade.WARNING, "training", detail, "use PyTorch 2.0 or later to have resumes checked"
        )
    return Finding(Grade.OK, "training", f"{step}, and the hook follows its steps and saves")


def _failure_of(command: list[str], env: Mapping[str, str], seconds: float) -> str:
    """Returns the last line of a command that fails, or ""."""
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    lines = [each for each in done.stderr.decode(errors="replace").splitlines() if each.strip()]
    telling = [each for each in lines if "Error" in each] or lines or [f"status {done.returncode}"]
    return telling[-1][:300] if done.returncode else ""
