"""What it costs a real PyTorch job to lose its node, with every node behind a slow link.

Each node starts with an empty cache, unless the case is about the cache. Every job's weights are
compared with those of an undisturbed run.
"""

import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from benchmarks.bench import cluster, show
from benchmarks.training import Training
from tests.rig import Rig, until
from tests.rig.link import Link
from tests.rig.projects import Index

RATE, ROUND_TRIP = 200e6 / 8, 0.08
LOST_AFTER = 15
TRAINED_MB = 30
PACKAGES, FILES_A_PACKAGE = 10, 500


class Case:
    """A job that trains on node `old` and has stored a checkpoint, beside an idle node `new`."""

    def __init__(self, rig: Rig, index: Index, frozen_mb: int) -> None:
        self.rig, self.links = rig, {name: rig.link(RATE, ROUND_TRIP) for name in ("old", "new")}
        names = [f"part{number}" for number in range(PACKAGES)]
        for name in names:
            index.publish(name, modules=FILES_A_PACKAGE)
        (listing := rig.folder / "requirements.txt").write_text("\n".join(names))
        self.training = Training(
            rig,
            frozen_mb=frozen_mb,
            trained_mb=TRAINED_MB,
            steps=10**6,
            save_every=100,
            step_seconds=0.1,
        )
        self.links["old"].rate = None  # The first upload is not part of any case.
        rig.add_worker("old", link=self.links["old"], env=index.env)
        self.job = self.training.submit(
            requirements=listing, checkpoint_every=5, lost_after=LOST_AFTER
        )
        until(lambda: rig.job(self.job).checkpoint, 300)
        self.links["old"].rate = RATE
        rig.add_worker("new", link=self.links["new"], env=index.env)
        until(lambda: rig.job(self.job).checkpoint.number > 1, 300)
        self.size = rig.job(self.job).checkpoint.bytes

    def await_move(self) -> None:
        until(lambda: self.training.events("step", self.job, 2), 600)

    def finish(self) -> None:
        if not self.rig.job(self.job).state.final:
            self.rig.client.cancel(self.job)
            self.rig.wait(self.job)
            self.training.check_result(self.job)


@contextmanager
def case(frozen_mb: int) -> Iterator[Case]:
    with cluster() as rig, closing(Index(rig.folder / "index")) as index:
        yield (made := Case(rig, index, frozen_mb))
        made.finish()


def frozen(frozen_mb: int) -> None:
    with case(frozen_mb) as it:
        time.sleep(random.uniform(0, LOST_AFTER / 5))  # Between two beats.
        since = time.time()
        it.rig.signal_node("old", signal.SIGSTOP)
        it.await_move()
        it.rig.signal_node("old", signal.SIGKILL)
        it.rig.kill("old")
        move, bound = it.training.split(it.job, 2, since), max(LOST_AFTER, it.size / RATE)
        figures = f"{move.to_program:.1f} s against {bound:.1f} s ({move})"
        show(f"frozen node, {it.size / 1e6:.0f} MB", figures, move.to_program / bound, 1.25)


def stopped(title: str, stop: Callable[[Case], None], frozen_mb: int) -> None:
    with case(frozen_mb) as it:
        stop(it)
        it.await_move()
        (exit,) = it.training.events("exit", it.job, 1)
        move, bound = it.training.split(it.job, 2, exit.at), 2 * TRAINED_MB * 1e6 / RATE + 2
        figures = f"{move.to_program:.1f} s against {bound:.1f} s ({move})"
        show(f"{title}, {it.size / 1e6:.0f} MB", figures, move.to_program / bound, 1)


def drain_ahead(it: Case) -> None:
    it.rig.client.drain("old")
    until(lambda: f"prepared job {it.job} ahead" in it.rig.log("new"), 600)


def drain_in_two_steps(it: Case) -> None:
    drain_ahead(it)
    it.rig.client.drain("old", now=True)


def notice(it: Case) -> None:
    it.rig.signal("old", signal.SIGTERM)


def notice_after_drain(it: Case) -> None:
    drain_ahead(it)
    notice(it)


def share_downloaded(title: str, link: Link, size: int, work: Callable[[], object]) -> None:
    before = link.received
    work()
    received = link.received - before
    show(title, f"{received / 1e6:.2f} of {size / 1e6:.0f} MB downloaded", received / size, 0.05)


def same_node() -> None:
    with case(320) as it:
        rig, link = it.rig, it.links["old"]
        rig.terminate("new")

        def restart() -> None:
            rig.kill("old")
            rig.start("old")
            it.await_move()

        def run(**options: object) -> None:
            assert rig.wait(rig.sh("true", **options)).state == "COMPLETED"

        share_downloaded("resume on the same node, after kill -9", link, it.size, restart)
        it.finish()
        link.rate = None
        maker = rig.sh("head -c 350000000 /dev/urandom > output/data")
        rig.wait(maker)
        hand_off = {"inputs": {"data": f"job:{maker}"}}
        share_downloaded(
            "a result handed to the next job", link, 350_000_000, lambda: run(**hand_off)
        )
        size = (data := rig.folder / "data").write_bytes(os.urandom(350_000_000))
        run(inputs={"data": data})
        with data.open("ab") as file:
            file.write(b"x")
        share_downloaded(
            "a dataset with one more byte", link, size, lambda: run(inputs={"data": data})
        )


CASES = {
    "frozen": lambda: [frozen(size) for size in (320, 1000)],
    "drain": lambda: [
        stopped("drain, then --now", drain_in_two_steps, size) for size in (320, 1000)
    ],
    "notice": lambda: [
        stopped("notice after a drain", notice_after_drain, 320),
        stopped("notice with no warning", notice, 320),
    ],
    "same-node": same_node,
}

if __name__ == "__main__":
    print(f"Links of {RATE * 8 / 1e6:.0f} Mbit/s and {ROUND_TRIP * 1000:.0f} ms")
    for name in sys.argv[1:] or CASES:
        CASES[name]()
