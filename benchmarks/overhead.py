"""What a checkpoint takes from its job: the worker's CPU time, and the job's share of a busy core.

The worker and its job are confined to one core, and the servers to the others.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.bench import cluster, show
from tests.rig import Rig, until

SIZE = 1 << 30
JOB = f"""
import os, pathlib, sys, time, numpy
ready, go, is_busy = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3] == "busy"
numpy.random.default_rng(0).standard_normal({SIZE // 4}, "f").tofile("weights")
os.sync()
ready.write_text(str(os.getpid()))
while not go.exists():
    time.sleep(0.05)
os.rename("weights", "output/model.pt")
while True:
    is_busy or time.sleep(1)
"""


@contextmanager
def cpu_group() -> Iterator[list[str]]:
    """Yields a command prefix that enters a new cgroup, as a container or a service has one.

    The prefix is empty unless this process may make one, with version 1 of cgroups.
    """
    own = re.search(r":cpu(?:,cpuacct)?:(.*)", Path("/proc/self/cgroup").read_text())
    group = Path(f"/sys/fs/cgroup/cpu{own[1] if own else ''}/gpuq-bench-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        yield []
        return
    try:
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def checkpoint(rig: Rig, name: str, mode: str, prefix: list[str], rate: float | None) -> None:
    link = rig.link(rate) if rate else None
    rig.add_worker(name, link=link, prefix=[*prefix, "taskset", "-c", "0"])
    ready, go = rig.flag(f"{name}-ready"), rig.flag(f"{name}-go")
    command = ["python", "-c", JOB, str(ready), str(go), mode]
    job = rig.client.submit(command, worker=name, checkpoint_every=1).id
    pids = rig.pid(name), int(until(lambda: ready.exists() and ready.read_text(), 300))
    go.touch()
    until(lambda: list(rig.state_dir(f"{name}-node").glob("workers/*/attempts/*/staging-*")))
    before, began = [cpu_seconds(pid) for pid in pids], time.monotonic()
    until(lambda: time.sleep(0.1) or rig.job(job).checkpoint, 900)
    seconds = time.monotonic() - began
    worker, own = (cpu_seconds(pid) - start for pid, start in zip(pids, before, strict=True))
    figures = f"{worker / SIZE * 1e9:.1f} CPU seconds for each GB, stored after {seconds:.0f} s"
    if mode == "busy":
        figures += f"; the job kept {own / seconds:.0%} of the core meanwhile"
    show(name.replace("-", " "), figures)
    rig.kill(name)


if __name__ == "__main__":
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {0})
    with cpu_group() as in_group, cluster() as rig:
        checkpoint(rig, "fast-link", "idle", [], None)
        checkpoint(rig, "slow-link-with-compression", "idle", [], 200e6 / 8)
        checkpoint(rig, "busy-job", "busy", [], None)
        if in_group:
            checkpoint(rig, "busy-job-in-a-cgroup", "busy", in_group, None)
