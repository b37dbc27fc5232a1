"""Measures what the job's processes use: their GPUs, the cores and the memory."""

import asyncio

from gpuq_sdk.v1.worker_service_pb2 import AttemptReport
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.attempt.runner import Task
from gpuq_worker.node.usage import Meter, Usage
from gpuq_worker.threads import blocking

FIRST_SECONDS = 2
SAMPLE_SECONDS = 10
BUSY_CORES = 0.05
REPORTED_GROWTH = 1.1


class UsageHook(Hook):
    """A reading that fails counts as work, so a job is never ended for want of one."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._resources = context.workspace.resources
        self._meter = Meter(context.workspace.launch.gpus)
        self._for_limit = Meter(context.workspace.launch.gpus)
        self._busy_count = 0
        self._peak_ram = self._peak_vram = 0

    def beside(self) -> list[Task]:
        return [self._context.chores.run("its use of the node cannot be read", self._sample)]

    async def _sample(self) -> None:
        pause = FIRST_SECONDS
        reported = 0, 0
        while True:
            await asyncio.sleep(pause)
            pause = SAMPLE_SECONDS
            usage = await self._read(self._meter)
            self._peak_ram = max(self._peak_ram, usage.ram)
            self._peak_vram = max(self._peak_vram, usage.gpu_memory or 0)
            peaks = self._peak_ram, self._peak_vram
            if any(new > REPORTED_GROWTH * old for new, old in zip(peaks, reported, strict=True)):
                reported = peaks
                self._resources.report(urgent=False)

    async def _read(self, meter: Meter) -> Usage:
        usage = await blocking(lambda: meter.read(self._context.runner.processes()))
        uses_gpu = bool(self._context.workspace.launch.gpus) and usage.gpu_utilization != 0
        self._busy_count += uses_gpu or usage.cores > BUSY_CORES
        return usage

    async def work(self) -> object:
        await self._read(self._for_limit)
        self._busy_count += self._context.visitors
        return self._busy_count

    def describe(self, report: AttemptReport) -> None:
        report.peak_ram_bytes = self._peak_ram
        report.peak_vram_bytes = self._peak_vram
