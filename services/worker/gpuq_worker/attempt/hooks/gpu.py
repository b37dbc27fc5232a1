"""Sees to it that a job never trains on the CPU, or on another job's GPU, unnoticed."""

import asyncio
import re

from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_worker.attempt import endings
from gpuq_worker.attempt.hooks.base import Context, Hook, UnfitGpu
from gpuq_worker.attempt.runner import Task
from gpuq_worker.keeper.run import Exit
from gpuq_worker.node import gpu as gpus

LOOK_SECONDS = 0.5
TRESPASS_SECONDS = 10
_GPU_ERROR = re.compile(
    rb"CUDA error: (?!out of memory|device-side assert|invalid|no kernel image)|ECC error"
    rb"|CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)|CUDNN_STATUS_EXECUTION_FAILED"
    rb"|CUDA_ERROR_(ECC|ILLEGAL|LAUNCH_FAILED|UNKNOWN|HARDWARE)|unhandled cuda error"
)


class GpuHook(Hook):
    """It comes first, since an attempt on a GPU that it cannot use says nothing about how it resumes."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._workspace = context.workspace
        self._evidence = context.evidence
        self._gpus = context.workspace.launch.gpus
        self._told = 0
        self._fault = ""

    async def before_setup(self) -> None:
        await self.prepared()

    async def prepared(self) -> None:
        """The packages are known now, and the first attempt was placed without knowing them."""
        if self._gpus and not self._workspace.spec.cuda:
            needed = cuda.needed_by_packages("\n".join(self._context.setting.versions))
            needs = pb.GpuNeeds(cuda_version=cuda.format_version(needed))
            if not cuda.is_met(needs, self._gpus[0]):
                raise UnfitGpu(
                    endings.unfit_gpu(self._workspace.resources.name, needs, self._gpus[0])
                )

    def beside(self) -> list[Task]:
        run = self._context.chores.run
        tasks = [run("its hook cannot be heard", self._listen)]
        if self._gpus:
            tasks.append(run("its GPUs cannot be watched", self._watch_other_gpus))
        return tasks

    async def _listen(self) -> None:
        """The events are read by the hook for resuming."""
        has_proved = False
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            self._tell()
            if self._evidence.is_on_cpu and not has_proved:
                has_proved = True
                self._fault = await self._workspace.resources.health.prove(self._gpus)
            if self._fault or self._unmet_needs() is not None:
                self._context.runner.kill()

    def _tell(self) -> None:
        for note in self._evidence.gpu_notes[self._told :]:
            self._told += 1
            self._workspace.log.tell(note)
            self._workspace.resources.report(urgent=False)

    def _unmet_needs(self) -> pb.GpuNeeds | None:
        needs = self._evidence.gpu_needs
        is_unmet = needs is not None and self._gpus and not cuda.is_met(needs, self._gpus[0])
        return needs if is_unmet else None

    async def _watch_other_gpus(self) -> None:
        """The hook cannot keep a program that is no Python on its GPUs. NVML shows where that runs."""
        own = {gpu.uuid for gpu in self._gpus}
        while True:
            await asyncio.sleep(TRESPASS_SECONDS)
            pids = {each.pid for each in self._context.runner.processes()}
            users = await asyncio.wrap_future(gpus.in_background(gpus.users))
            if taken := [
                gpu.index for gpu, others in users if gpu.uuid not in own and others & pids
            ]:
                self._workspace.log.tell(
                    f"it computes on GPU {taken[0]} of its node, which is not its own; have it keep to "
                    "the CUDA_VISIBLE_DEVICES that gpuq sets"
                )
                self._workspace.resources.report(urgent=False)
                return

    def exited(self, exit: Exit) -> bool:
        ending, name = self._context.record.ending, self._workspace.resources.name
        self._evidence.read_to_end()
        self._tell()
        if (needs := self._unmet_needs()) is not None and ending.outcome != pb.OUTCOME_CANCELLED:
            ending.CopyFrom(endings.unfit_gpu(name, needs, self._gpus[0]))
            self._workspace.log.say(ending.message)
        elif self._fault:
            ending.CopyFrom(endings.lost(f"{name}: {self._fault}", node_fault=True))
        elif ending.outcome == pb.OUTCOME_FAILED and self._gpus:
            ending.has_gpu_error = bool(_GPU_ERROR.search(self._workspace.log.tail()))
        return False
