"""What exec, a copy through a tunnel, and a container cost."""

import subprocess
import time
from contextlib import closing
from itertools import pairwise

import psutil

from benchmarks.bench import cluster, medians, show, timed
from gpuq_sdk.contract.units import MIB
from tests.rig import Rig, until
from tests.rig.containers import IMAGE, Engine, build_image
from tests.rig.rig import BIN

ROUNDS = 9
SIZE = 1000 * MIB


def watch(rig: Rig, copy: subprocess.Popen[bytes], seconds: float) -> tuple[float, float]:
    """The longest time between two heartbeats, and the most that a process's memory grew, in MB."""
    processes = [psutil.Process(rig.pid(name)) for name in ("w", "coordinator")]
    before, growth = [each.memory_info().rss for each in processes], 0
    beats, end = set(), time.monotonic() + seconds
    while copy.poll() is None and time.monotonic() < end:
        beats.add(rig.worker("w").heartbeat_at.timestamp())
        sizes = zip(processes, before, strict=True)
        growth = max(growth, *(each.memory_info().rss - size for each, size in sizes))
        time.sleep(0.2)
    return max((b - a for a, b in pairwise(sorted(beats))), default=0), growth / 1e6


def tunnels(rig: Rig) -> None:
    rig.add_worker("w")
    job = rig.sh(f"head -c {SIZE} /dev/urandom > big; touch {rig.flag('up')}; sleep 600")
    until(rig.flag("up").exists)
    rig.ctl("exec", job, "true", input="")
    took = medians(
        ROUNDS,
        status=lambda: timed(lambda: rig.ctl("status")),
        exec=lambda: timed(lambda: rig.ctl("exec", job, "true", input="")),
    )
    figures = f"{took['exec']:.2f} s, status {took['status']:.2f} s"
    show("exec JOB -- true", figures, took["exec"] / took["status"], most=3)

    (config := rig.folder / "config").write_text(rig.ctl("ssh-config").stdout)
    scp, remote, local = ["scp", "-F", config], f"gpuq-{job}:big", rig.folder / "big"
    rsync = ["rsync", "-e", f"ssh -F {config}", remote, f"{local}2"]
    copies = {
        "scp down": [*scp, remote, local],
        "scp up": [*scp, local, f"{remote}2"],
        "rsync": rsync,
    }
    interval = rig.client.cluster().worker_ttl / 5
    for name, command in copies.items():
        began = time.monotonic()
        with subprocess.Popen(command, env=rig.env) as copy:
            gap, growth = watch(rig, copy, 300)
        assert copy.returncode == 0
        rate = SIZE / 1e6 / (time.monotonic() - began)
        show(name, f"MB/s, with memory up {growth:.0f} MB", rate, least=30)
        show("  longest gap between heartbeats", "intervals", gap / interval, most=1.2)

    command = [BIN / "gpuqctl", "exec", str(job), "cat", "big"]
    with subprocess.Popen(
        command, env=rig.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as copy:
        gap, growth = watch(rig, copy, 10)
        copy.kill()
    show("a paused reader", "MB of memory", growth, most=30)
    show("  longest gap between heartbeats", "intervals", gap / interval, most=1.2)
    rig.client.cancel(job)


def containers(rig: Rig, name: str) -> None:
    with closing(Engine(rig.folder / name, name)) as engine:
        engine.load(build_image(rig.folder / "image.tar", with_python=False))
        rig.add_worker(name, env=engine.variables)
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
        alone = ["run", "--rm", "--network=host", *limits, "--entrypoint=true", IMAGE]

        def job(**options: object) -> float:
            took = timed(lambda: rig.wait(rig.client.submit(["true"], worker=name, **options).id))
            until(lambda: not engine.containers())
            return took

        took = medians(
            ROUNDS,
            plain=job,
            image=lambda: job(image=IMAGE),
            alone=lambda: timed(lambda: engine.run(*alone)),
        )
        figures = ", ".join(f"{what} {seconds:.2f} s" for what, seconds in took.items())
        show(
            f"{name}, beyond its own start",
            figures,
            took["image"] - took["plain"] - took["alone"],
            most=0.5,
        )


def main() -> None:
    with cluster(worker_ttl=5) as rig:
        tunnels(rig)
        for name in ("podman", "docker"):
            containers(rig, name)


if __name__ == "__main__":
    main()
