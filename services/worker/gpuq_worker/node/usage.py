"""Reads what some processes and their GPUs use."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

import psutil

from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.tree import Process
from gpuq_worker.node import gpu as gpus


class Usage(NamedTuple):
    """The GPUs' values are None if there are none, or if they cannot be read."""

    cores: float
    """How many were busy on average since the last reading."""
    ram: int
    gpu_utilization: float | None
    """The GPUs' mean, in percent."""
    gpu_memory: int | None
    """What the fullest GPU has in use."""


class Meter:
    """Its readings block."""

    def __init__(self, cards: Sequence[Gpu]) -> None:
        self._cards = list(cards)
        self._read_at = 0.0
        self._cpu_seconds = 0.0
        self._pending: Future[list[gpus.Reading]] | None = None

    def begin(self) -> None:
        """The processes have just started, so all their time counts towards the first reading."""
        self._read_at = now()

    def read(self, processes: Iterable[Process]) -> Usage:
        cpu_seconds, ram = measure(each.pid for each in processes)
        # A process that ends without a parent takes its time with it, which also shows work.
        cores = (
            abs(cpu_seconds - self._cpu_seconds) / (now() - self._read_at) if self._read_at else 0
        )
        self._cpu_seconds = cpu_seconds
        self._read_at = now()
        readings = self._read_gpus()
        loads = [each.utilization for each in readings if each.utilization is not None]
        used = [each.memory_used for each in readings if each.memory_used is not None]
        return Usage(cores, ram, fmean(loads) if loads else None, max(used, default=None))

    def _read_gpus(self) -> list[gpus.Reading]:
        if not self._cards:
            return []
        if self._pending is None or self._pending.done():
            self._pending = gpus.in_background(lambda: [gpus.read(each) for each in self._cards])
        try:
            return self._pending.result(gpus.HANG_SECONDS)
        except TimeoutError:
            return []


def measure(pids: Iterable[int]) -> tuple[float, int]:
    """The processor time of these processes and of their ended children, and their memory.

    Shared pages are counted once, as those of the process that has most.
    """
    seconds = 0.0
    own = shared = 0
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times, memory = process.cpu_times(), process.memory_info()
            seconds += times.user + times.system + times.children_user + times.children_system
            own += memory.rss - memory.shared
            shared = max(shared, memory.shared)
    return seconds, own + shared
