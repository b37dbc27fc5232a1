"""The time that a GPU stands idle around large transfers, and after a process has died."""

import os
import signal
import statistics
import time
from pathlib import Path

from benchmarks.bench import Stamps, cluster, show
from gpuq_sdk.contract.units import MIB
from tests.rig import Rig, until
from tests.rig.gpus import A10

ROUNDS = 3


def gigabyte(file: Path) -> Path:
    with file.open("wb") as data:
        for _ in range(10**9 // MIB + 1):
            data.write(os.urandom(MIB))
    return file


def gap_after_output(rig: Rig) -> float:
    stamps, file = Stamps(rig.folder), gigabyte(rig.folder / "weights")
    os.sync()
    first = rig.sh(f"mv {file} output/; sleep 1; {stamps.line}", checkpoint_every="off")
    rig.client.submit(stamps.command)
    ended, began = stamps.wait(2)
    assert rig.wait(first).result.uploaded_bytes > 10**9
    return began - ended


def gap_before_input(rig: Rig) -> float:
    stamps, file = Stamps(rig.folder), gigabyte(rig.folder / "data")
    rig.flag("go").unlink(missing_ok=True)
    rig.sh(f"{rig.gate()}; {stamps.line}")
    second = rig.sh(f"{stamps.line}; cmp input/dataset {file}", dataset=file)
    time.sleep(15)
    rig.flag("go").touch()
    ended, began = stamps.wait(2)
    assert rig.wait(second).state == "COMPLETED"
    return began - ended


def gaps() -> None:
    measures = {
        "gap after a job that leaves 1 GB of output": gap_after_output,
        "gap before a job with 1 GB of input, queued for 15 s": gap_before_input,
    }
    with cluster() as rig:
        rig.add_worker("w")
        for what, measure in measures.items():
            median = statistics.median(measure(rig) for _ in range(ROUNDS)) * 1000
            show(what, f"{median:.1f} ms", median, 100)


def killed_worker() -> None:
    with cluster() as rig:
        rig.add_node("box", A10)
        stamps = Stamps(rig.folder)
        job = rig.sh(
            f"{stamps.line}; [ $GPUQ_RESUMED = 1 ] || {{ date > output/state; sleep 600; }}"
        )
        until(lambda: rig.job(job).checkpoint)
        time.sleep(3)
        began = time.time()
        os.kill(rig.worker("box-gpu0").pid, signal.SIGKILL)
        seconds = stamps.wait(2)[1] - began
    what = "killed worker, restarted by its supervisor, to running again"
    show(what, f"{seconds:.2f} s", seconds, 3)


def lost_leader(number: signal.Signals) -> None:
    with cluster(coordinators={"one": {}, "two": {}}) as rig:
        leader, began = rig.leader(), time.time()
        rig.signal(leader, number)
        rig.client.submit(["true"])
        seconds = time.time() - began
    show(f"{number.name} of the leader to an acknowledged submit", f"{seconds:.1f} s", seconds, 10)


if __name__ == "__main__":
    gaps()
    killed_worker()
    lost_leader(signal.SIGKILL)
    lost_leader(signal.SIGSTOP)
