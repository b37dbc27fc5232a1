"""What the benchmarks share: a cluster, a stopwatch, and one way to print a figure."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.rig import Rig, Servers, until


@contextmanager
def cluster(**settings: object) -> Iterator[Rig]:
    """As `gpuqctl up` runs it: TLS, tokens and synced commits, on loopback."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuq-bench-")))
        os.environ["GPUQ_HOME"] = str(folder / "home")
        servers = stack.enter_context(closing(Servers(folder / "servers")))
        yield stack.enter_context(closing(Rig(folder, servers, **settings))).ready()


class Stamps:
    """When jobs ran, by their own word. So no queue's way of waiting is timed."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "stamps"
        # Through /proc, since gpuq would otherwise keep the file as something that the job has written.
        self.line = f"echo $EPOCHREALTIME >> /proc/self/root{self._file}"
        self.command = ["bash", "-c", self.line]
        self.reset()

    def reset(self) -> float:
        self._file.write_text("")
        return time.time()

    def until_second_run(self) -> list[str]:
        """A command that stamps, and then stays until it has been started again."""
        twice = f"[ $(wc -l < /proc/self/root{self._file}) = 2 ]"
        return [
            "bash",
            "-c",
            f"{self.line}; for _ in $(seq 300); do {twice} && exit; sleep 0.5; done",
        ]

    def wait(self, count: int) -> list[float]:
        until(lambda: self._file.read_text().count("\n") >= count, 180)
        return sorted(map(float, self._file.read_text().replace(",", ".").split()))


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds: int, **contenders: Callable[[], float]) -> dict[str, float]:
    """In turns, so that a slow spell of the machine falls on all alike."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            os.sync()
            results[name].append(measure())
    return {name: statistics.median(seconds) for name, seconds in results.items()}


def show(
    what: str,
    figures: str,
    value: float | None = None,
    most: float | None = None,
    least: float | None = None,
) -> None:
    verdict = ""
    if value is not None:
        met = value <= most if most is not None else value >= least
        target = f"at most {most:g}" if most is not None else f"at least {least:g}"
        verdict = f" -> {value:.3g} ({target}: {'met' if met else 'MISSED'})"
    print(f"{what}: {figures}{verdict}", flush=True)
