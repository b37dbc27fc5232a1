"""gpuq beside HyperQueue and `xargs`, on jobs that do nothing, or nothing but tell the time.

HyperQueue listens on every interface, so all of this runs in a network namespace with only loopback.
"""

import fcntl
import itertools
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Protocol

from benchmarks.bench import Stamps, cluster, medians, show
from gpuq_cli.local import programs
from tests.rig import Rig

SLOTS, ROUNDS = 8, 7
_SIOCSIFFLAGS, _UP = 0x8914, 1


class Queue(Protocol):
    def submit(self, command: list[str], count: int, last: list[str] | None = None) -> None:
        """Queues a command so many times, and then one that depends on them all."""


class Gpuq:
    def __init__(self, rig: Rig) -> None:
        self._client = rig.client

    def submit(self, command: list[str], count: int, last: list[str] | None = None) -> None:
        jobs = self._client.submit_many(command, params={"i": range(count)} if count > 1 else {})
        if last:
            self._client.submit(last, after=jobs)


class Xargs:
    def __init__(self, slots: int) -> None:
        self._slots = slots

    def submit(self, command: list[str], count: int, last: list[str] | None = None) -> None:
        xargs = ["xargs", f"-P{self._slots}", "-n1", *command]
        subprocess.run(xargs, input=b"x\n" * count, check=True)
        if last:
            subprocess.run(last, check=True)


class HyperQueue:
    def __init__(self, folder: Path, slots: int) -> None:
        arguments = ["benchmarks.hyperqueue_peer", tempfile.mkdtemp(dir=folder), str(slots)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-m", *arguments], text=True, **pipes)
        assert "ready\n" in self._process.stdout

    def tell(self, *order: object) -> None:
        print(json.dumps(order), file=self._process.stdin, flush=True)

    def submit(self, command: list[str], count: int, last: list[str] | None = None) -> None:
        self.tell("submit", command, count, last)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def submit_to_start(stamps: Stamps, queue: Queue) -> float:
    def once() -> float:
        began = stamps.reset()
        queue.submit(stamps.command, 1)
        return stamps.wait(1)[0] - began

    return statistics.median(once() for _ in range(30)) * 1000


def gap(stamps: Stamps, queue: Queue) -> float:
    stamps.reset()
    queue.submit(stamps.command, 200)
    return statistics.median(b - a for a, b in itertools.pairwise(stamps.wait(200))) * 1000


def rate(stamps: Stamps, queue: Queue) -> float:
    began = stamps.reset()
    queue.submit(["true"], 1000, last=stamps.command)
    return 1000 / (stamps.wait(1)[0] - began)


def compare(
    rig: Rig, what: str, slots: int, measure: Callable[[Stamps, Queue], float], **target: float
) -> None:
    with closing(HyperQueue(rig.folder, slots)) as peer:
        queues = {"gpuq": Gpuq(rig), "HyperQueue": peer, "xargs": Xargs(slots)}
        stamps = Stamps(rig.folder)
        found = medians(ROUNDS, **{n: partial(measure, stamps, q) for n, q in queues.items()})
    figures = ", ".join(f"{name} {value:.4g}" for name, value in found.items())
    show(what, figures, found["gpuq"] / found["HyperQueue"], **target)


def silent_worker(rig: Rig) -> None:
    """Both workers fall silent 3 s into a job, and a spare waits."""

    def recovery(
        queue: Queue, add_spare: Callable[[], object], freeze: Callable[[], None]
    ) -> float:
        stamps = Stamps(rig.folder)
        queue.submit(stamps.until_second_run(), 1)
        stamps.wait(1)
        add_spare()
        time.sleep(3)
        began = time.time()
        freeze()
        return stamps.wait(2)[1] - began

    rig.add_worker("first")
    ours = recovery(Gpuq(rig), lambda: rig.add_worker("spare"), lambda: rig.freeze("first"))
    rig.kill("first")
    with closing(HyperQueue(rig.folder, 1)) as peer:
        theirs = recovery(peer, lambda: peer.tell("add a spare"), lambda: peer.tell("freeze"))
    figures = f"gpuq {ours:.1f}, HyperQueue {theirs:.1f}"
    show("frozen worker to running elsewhere, s", figures, ours / theirs, most=1)


def main() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _UP))
    with cluster() as rig:
        rig.add_worker("w0", node="box")
        compare(rig, "start to start on one slot, ms", 1, gap, most=1.5)
        rig.add_workers(*(f"w{index}" for index in range(1, SLOTS)), node="box")
        compare(rig, "submit to start, ms", SLOTS, submit_to_start, most=1.5)
        compare(rig, "no-op jobs a second", SLOTS, rate, least=0.6)
    with cluster() as rig:
        silent_worker(rig)


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        main()
    else:
        for name in ("etcd", "minio"):  # While there is a network to install them from.
            programs.find(name, print)
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        os.execvp("unshare", [*unshare, sys.executable, "-m", "benchmarks.peers", "--inside"])
