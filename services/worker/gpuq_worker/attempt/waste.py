"""Tells from a job's readings whether it wastes its GPU."""

from collections import deque
from statistics import fmean

from gpuq_sdk.contract.units import GIB, format_duration
from gpuq_worker.node.usage import Usage

BUSY_CORES = 0.05
# A start takes a while, so nothing is said before this.
NOTABLE_SECONDS = 60
IDLE_SECONDS = 600
STARVED_READINGS = 6
STARVED_PERCENT, STARVED_CORES = 40, 0.9
# A CUDA context takes more, and a driver at rest less.
TOUCHED_BYTES = GIB // 4


class Waste:
    """A reading that has failed counts as use. Times are seconds since the job's command started."""

    def __init__(self, *, has_gpus: bool, idle_limit: float) -> None:
        self._has_gpus = has_gpus
        self._idle_seconds = min(idle_limit / 2 or IDLE_SECONDS, IDLE_SECONDS)
        self._recent: deque[Usage] = deque(maxlen=STARVED_READINGS)
        self._now = self._busy_at = 0.0
        self._least_memory: int | None = None
        self._is_untouched = has_gpus

    def is_busy(self, usage: Usage) -> bool:
        return (self._has_gpus and usage.gpu_utilization != 0) or usage.cores > BUSY_CORES

    def add(self, seconds: float, usage: Usage) -> None:
        self._now = seconds
        self._recent.append(usage)
        if self.is_busy(usage):
            self._busy_at = seconds
        if usage.gpu_memory is None or usage.gpu_utilization != 0:
            self._is_untouched = False
            return
        if self._least_memory is None:
            self._least_memory = min(usage.gpu_memory, GIB)
        if usage.gpu_memory - self._least_memory > TOUCHED_BYTES:
            self._is_untouched = False

    def untouched(self) -> str:
        is_notable = self._is_untouched and self._now >= NOTABLE_SECONDS
        return "it has not touched its GPU, so it runs on the CPU if at all" if is_notable else ""

    def starved(self) -> str:
        loads = [each.gpu_utilization for each in self._recent if each.gpu_utilization is not None]
        if len(loads) < STARVED_READINGS or not 0 < fmean(loads) < STARVED_PERCENT:
            return ""
        if min(each.cores for each in self._recent) < STARVED_CORES:
            return ""
        return (
            f"its GPU is starved by its CPU: the GPU is under {STARVED_PERCENT}% busy while the cores "
            "work; more data loader workers, or larger batches, may help"
        )

    def idle(self) -> str:
        waited = format_duration(self._idle_seconds)
        if self._now - self._busy_at >= self._idle_seconds:
            return f"it has used neither a GPU nor a core for over {waited}"
        if self._is_untouched and self._now >= IDLE_SECONDS:
            return f"it has not touched its GPU in over {format_duration(IDLE_SECONDS)}"
        return ""
