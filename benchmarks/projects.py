"""What a project's own files cost: the search for its models, and its environment."""

import os
import shutil
import time
from contextlib import closing

import psutil

from benchmarks.bench import Stamps, cluster, medians, show
from tests.rig import Rig, until
from tests.rig.projects import Index, make_files, src_project

FILES = 50_000
WATCHED_SECONDS = 45
# About as many files as PyTorch for CUDA and its dependencies have, in as many packages.
PACKAGES, FILES_A_PACKAGE = 25, 1000


def share_of_a_core(rig: Rig, names: list[str], **options: object) -> float:
    """The worker's, beside a job that saves a model every ten seconds."""
    workdir = make_files(rig.folder / "workdir", dict.fromkeys(["train.py", *names], "x"))
    script = "mkdir runs; while date > runs/model.pt; do echo saved; sleep 10; done"
    job = rig.sh(script, workdir=workdir, **options)
    until(lambda: rig.output(job).count("saved") > 1, 300)
    worker = psutil.Process(rig.pid("w"))
    before = sum(worker.cpu_times()[:2])
    time.sleep(WATCHED_SECONDS)
    used = sum(worker.cpu_times()[:2]) - before
    rig.client.cancel(job)
    assert rig.wait(job).result, "the model was not found"
    shutil.rmtree(workdir)
    until(lambda: not os.listdir(rig.state_dir("w-node") / "trash"), 120)
    time.sleep(2)
    return 100 * used / WATCHED_SECONDS


def search() -> None:
    shapes = {
        "in 500 folders": [f"data/{n % 500}/{n}.txt" for n in range(FILES)],
        "in one folder": [f"{n}.jpg" for n in range(FILES)],
        "all named like models": [f"features/{n % 500}/{n}.pt" for n in range(FILES)],
    }
    with cluster() as rig:
        rig.add_worker("w")
        alone = share_of_a_core(rig, [])
        for shape, names in shapes.items():
            beside = share_of_a_core(rig, names)
            figures = f"the worker takes {beside:.2f}% of a core, and {alone:.2f}% with one file"
            show(f"looking for models, {FILES:,} files {shape}", figures, beside - alone, most=1)


def environments() -> None:
    with cluster() as rig, closing(Index(rig.folder / "index")) as index:
        names = [f"part{number}" for number in range(PACKAGES)]
        for name in names:
            index.publish(name, modules=FILES_A_PACKAGE)
        for name in ("kit", "plotter", "linter"):
            index.publish(name)
        rig.add_worker("w", env=index.env)
        project, stamps = rig.folder / "project", Stamps(rig.folder)

        def start(kit: str = "kit==1") -> float:
            src_project(project, says=str(time.time()), dependencies=[kit, *names])
            if kit != "kit==1" or not (project / "uv.lock").exists():
                index.lock(project)
            index.downloads.clear()
            began = stamps.reset()
            job = rig.client.submit(
                stamps.command, workdir=project, requirements=project / "uv.lock"
            )
            assert rig.client.wait(job).state == "COMPLETED", rig.output(job.id)
            return stamps.wait(1)[0] - began

        first, second = start(), medians(5, again=start)["again"]
        show(
            "submit to start, same uv.lock and changed code",
            f"{second:.2f} s; the first took {first:.1f} s",
            second,
            most=3,
        )
        index.publish("kit", "2")
        seconds, fetched = start("kit==2"), set(index.downloads)
        show(
            "one small dependency changed",
            f"{seconds:.1f} s, downloading {sorted(fetched)}",
            len(fetched),
            most=1,
        )


if __name__ == "__main__":
    search()
    environments()
