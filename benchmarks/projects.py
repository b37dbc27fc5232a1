"""What a project's own files cost: the watch on its folder, its downloads, and its environment."""

import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.bench import Stamps, cluster, medians, show
from tests.rig import Rig, until
from tests.rig.projects import Index, make_files, src_project

FILES = 50_000
WATCHED_SECONDS = 45
SAVE, DOWNLOAD, LINK_RATE = 10**8, 2 * 10**9, 25e6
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
    assert rig.wait(job).result, "the model was not kept"
    shutil.rmtree(workdir)
    until(lambda: not os.listdir(rig.state_dir("w-node") / "trash"), 120)
    time.sleep(2)
    return 100 * used / WATCHED_SECONDS


def watching() -> None:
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
            show(f"watching the folder, {FILES:,} files {shape}", figures, beside - alone, most=1)
        peak = peak_megabytes(rig.pid("w"))
        show("the worker's peak memory", f"{peak:.0f} MB", peak, most=200)


def seconds_to_store(rig: Rig, download: int) -> float:
    """From the end of a save until its checkpoint, with the default quiet period."""
    (flag := rig.flag("save")).unlink(missing_ok=True)
    save = f"head -c {SAVE} /dev/urandom > model.pt"
    fetch = f"mkdir data; head -c {download} /dev/urandom > data/train.bin" if download else ":"
    job = rig.sh(f"{fetch}; echo; {rig.gate('save')}; {save}; echo $EPOCHREALTIME; sleep 600")
    until(lambda: rig.output(job), 300)
    time.sleep(15)  # By now the download is being sent.
    flag.touch()

    def has_save() -> bool:
        return bool(saved := rig.job(job).checkpoint) and saved.bytes >= SAVE

    until(has_save, 300)
    seconds = time.time() - float(rig.output(job).split()[-1])
    assert rig.job(job).checkpoint.bytes == SAVE, "the download had been sent already"
    rig.client.update(job, exclude=["*"])
    rig.client.cancel(job)
    rig.client.remove(rig.wait(job))
    return seconds


def save_beside_a_download() -> None:
    with cluster() as rig:
        rig.add_worker("w", link=rig.link(rate=LINK_RATE))
        found = medians(
            3,
            alone=lambda: seconds_to_store(rig, 0),
            beside=lambda: seconds_to_store(rig, DOWNLOAD),
        )
        figures = f"{found['beside']:.1f} s, and {found['alone']:.1f} s alone"
        ratio = found["beside"] / found["alone"]
        show("a 100 MB save beside 2 GB of unsent download", figures, ratio, most=1.3)
        peak = peak_megabytes(rig.pid("w"))
        show("the worker's peak memory", f"{peak:.0f} MB", peak, most=200)


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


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
    watching()
    save_beside_a_download()
    environments()
