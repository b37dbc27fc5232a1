"""Measures what the job's processes use: their GPUs, the cores and the memory."""

import asyncio
import time

from gpuq_sdk.contract.units import GIB
from gpuq_sdk.v1.worker_service_pb2 import PHASE_DONE, PHASE_RUNNING, AttemptReport
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.attempt.runner import Task
from gpuq_worker.attempt.waste import Waste
from gpuq_worker.node.usage import Meter, Usage
from gpuq_worker.threads import blocking

FIRST_SECONDS = 2
SAMPLE_SECONDS = 10
REPORTED_GROWTH = 1.1


class UsageHook(Hook):
    """A reading that fails counts as work, so a job is never ended for want of one."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._resources = context.workspace.resources
        self._meter = Meter(context.workspace.launch.gpus)
        self._for_limit = Meter(context.workspace.launch.gpus)
        launch = context.workspace.launch
        self._waste = Waste(has_gpus=bool(launch.gpus), idle_limit=launch.spec.idle_limit_seconds)
        self._busy_count = 0
        self._peak_ram = self._peak_vram = 0

    def beside(self) -> list[Task]:
        return [self._context.chores.run("its use of the node cannot be read", self._sample)]

    async def _sample(self) -> None:
        pause = FIRST_SECONDS
        reported = 0, 0
        said = self._findings()
        if time.time() - self._context.started_at < FIRST_SECONDS:  # It was not taken over.
            self._meter.begin()
        while True:
            await asyncio.sleep(pause)
            pause = SAMPLE_SECONDS
            usage = await self._read(self._meter)
            self._peak_ram = max(self._peak_ram, usage.ram)
            self._peak_vram = max(self._peak_vram, usage.gpu_memory or 0)
            self._record(usage)
            if said != (said := self._findings()):
                self._resources.report(urgent=False)
            peaks = self._peak_ram, self._peak_vram
            if any(new > REPORTED_GROWTH * old for new, old in zip(peaks, reported, strict=True)):
                reported = peaks
                self._resources.report(urgent=False)

    def _record(self, usage: Usage) -> None:
        seconds = time.time() - self._context.started_at
        self._waste.add(seconds, usage)
        values = {
            "gpu/utilization": usage.gpu_utilization,
            "gpu/memory": usage.gpu_memory and usage.gpu_memory / GIB,
            "node/ram": usage.ram / GIB,
            "node/cpu": usage.cores,
        }
        for name, value in values.items():
            if value is not None and (curve := self._context.readings.named(name)):
                curve.add(round(seconds), round(value, 3), seconds)

    def _findings(self) -> list[str]:
        waste = self._waste
        return [waste.untouched(), waste.starved(), "" if self._context.visitors else waste.idle()]

    async def _read(self, meter: Meter) -> Usage:
        usage = await blocking(lambda: meter.read(self._context.runner.processes()))
        self._busy_count += self._waste.is_busy(usage)
        return usage

    async def work(self) -> object:
        await self._read(self._for_limit)
        self._busy_count += self._context.visitors
        return self._busy_count

    def describe(self, report: AttemptReport) -> None:
        report.peak_ram_bytes = self._peak_ram
        report.peak_vram_bytes = self._peak_vram
        untouched, starved, idle = self._findings()
        if report.phase == PHASE_RUNNING:
            report.warnings.extend(filter(None, [idle or untouched, starved]))
            report.idle = idle
        elif report.phase == PHASE_DONE and untouched:
            report.attempt_notes.append("it never touched its GPU")
