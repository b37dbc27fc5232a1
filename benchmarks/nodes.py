"""How soon a bare machine runs a job, how soon a pool rents, and how long an upgrade is silent."""

import asyncio
import platform
import statistics
import subprocess
import time
from contextlib import closing
from itertools import pairwise

from benchmarks.bench import Stamps, cluster, show, timed
from gpuq_coordinator.releases.archives import Archives
from tests.rig import Rig, background, until
from tests.rig.providers import Vast
from tests.rig.releases import build

ROUNDS = 5


def join(rig: Rig, node: str) -> float:
    stamps = Stamps(rig.folder)
    job, began = rig.client.submit(stamps.command).id, stamps.reset()
    line = rig.client.install_line(rig.worker_join, ["--cpu", "--node", node])
    env = rig.env | {"GPUQ_HOME": str(rig.folder / node)}
    subprocess.run(line, shell=True, env=env, check=True, capture_output=True)
    rig.wait(job)
    rig.ctl("node", "rm", node)
    return stamps.wait(1)[0] - began


def rent(rig: Rig, vast: Vast) -> float:
    began, job = time.monotonic(), rig.sh("true")
    rig.wait(job)
    until(lambda: not rig.client.pools()[0].machines)
    return vast.rentals[-1].created_at - began


def upgrade(rig: Rig, name: str, old: dict[str, str]) -> tuple[float, float]:
    """How long it takes, and the longest time between two messages of the worker meanwhile."""
    rig.add_worker(name, env=old | {"GPUQ_HOME": str(rig.folder / name)})
    job = rig.sh("while sleep 0.1; do date; done", worker=name)
    until(lambda: rig.output(job))
    heard = set()
    with background() as threads:
        upgrading = threads.submit(timed, lambda: rig.ctl("upgrade", name))
        until(lambda: heard.add(rig.worker(name).heartbeat_at) or upgrading.done())
    heard.add(rig.worker(name).heartbeat_at)
    assert rig.job(job).attempt == 1
    rig.client.cancel(job)
    rig.terminate(name)
    return upgrading.result(), max((b - a).total_seconds() for a, b in pairwise(sorted(heard)))


if __name__ == "__main__":
    size = asyncio.run(Archives().prepare(platform.machine())).stat().st_size
    with cluster() as rig:
        seconds = statistics.median(join(rig, f"bare{turn}") for turn in range(ROUNDS))
        show("The install line to a first job", f"with a {size / 1e6:.0f} MB archive", seconds, 15)
        old, ttl = build(rig.folder / "old", "0.1.1"), rig.client.cluster().worker_ttl
        took, silences = zip(
            *(upgrade(rig, f"w{turn}", old) for turn in range(ROUNDS)), strict=True
        )
        figures = (
            f"{max(silences):.1f} s unheard at most, in {statistics.median(took):.1f} s; in TTLs"
        )
        show("An upgrade", figures, max(silences) / ttl, 1)
        with closing(Vast(rig.folder / "vast")) as vast:
            part = rig.parts["coordinator"]
            rig.kill("coordinator")
            part.env.update(vast.variables)
            rig.start(part)
            rig.client.add_pool("spot", provider="vast", max_nodes=1, max_price=1, idle=1)
            slowest = max(rent(rig, vast) for _ in range(ROUNDS))
            show("A submit to the provider's create", f"the slowest of {ROUNDS}", slowest, 5)
