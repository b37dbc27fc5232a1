"""Warming: fills the node's cache for the job that is likely to run here next.

It takes the slow steps of a preparation, but it is no attempt. It holds no GPU, nothing about it is
reported but the cache's contents, and its failure never fails the job.
"""

import asyncio
import logging
from collections.abc import Callable, Container
from functools import partial

from gpuq_host.logs import add_fields
from gpuq_sdk.contract.limits import AHEAD, WORKDIR
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1.worker_service_pb2 import Fence, NextJob
from gpuq_worker.attempt.preparation import NotStarted, installer_of
from gpuq_worker.attempt.runner import Oversight, Runner, Task
from gpuq_worker.prepare import steps
from gpuq_worker.prepare.steps import Step
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.resources import Resources
from gpuq_worker.threads import blocking, yielding

log = logging.getLogger(__name__)

# Warming may take only this share of the free disk, to leave room for the jobs that run.
MAX_SHARE_OF_FREE_DISK = 0.25
Spawn = Callable[[Task], asyncio.Task[None]]


class Warmer:
    """Starts and ends warmings as the coordinator's choice of the next job changes."""

    def __init__(self, resources: Resources, spawn: Spawn) -> None:
        self._resources = resources
        self._spawn = spawn
        self._wanted = NextJob()
        self._under_way: list[_Warming] = []

    def want(self, job: NextJob, assigned: Container[int]) -> None:
        """`assigned` are the jobs that the worker has attempts of. What was fetched stays cached."""
        for warming in self._under_way:
            if warming.job_id not in assigned and warming.job_id != job.job_id:
                warming.abort()
            elif job != self._wanted:
                warming.hand_over()
        if job.job_id and job != self._wanted:
            self._under_way.append(warming := _Warming(self._resources, job, self._spawn))
            self._spawn(warming.run()).add_done_callback(lambda _: self._under_way.remove(warming))
        self._wanted = job

    @property
    def is_busy(self) -> bool:
        return bool(self._under_way)

    def stop_installers(self) -> None:
        for warming in self._under_way:
            warming.runner.kill()


class _Warming:
    """The preparation of one job, from one checkpoint."""

    def __init__(self, resources: Resources, job: NextJob, spawn: Spawn) -> None:
        self.job_id = job.job_id
        fence = Fence(job_id=job.job_id, generation=AHEAD)
        self._workspace = Workspace(resources, fence, job.launch, resources.remote())
        self.runner = Runner(self._workspace, 0, spawn)

    def hand_over(self) -> None:
        """An attempt or a later warming takes up the downloads. An environment's build goes on."""
        self._workspace.handed_over.set()

    def abort(self) -> None:
        self._workspace.remote.stop.set()
        self.runner.kill()

    async def run(self) -> None:
        add_fields(job=self.job_id)
        workspace = self._workspace
        try:
            sequences = (
                self._sequences()
                if await self._take([partial(steps.make_folder, workspace)])
                else []
            )
            results = await asyncio.gather(*map(self._take, sequences))
            if results and all(results):
                size = format_size(sum(workspace.downloaded))
                log.info("prepared job %d ahead, and downloaded %s for it", self.job_id, size)
        finally:
            workspace.uses.close()
            workspace.resources.folders.discard(workspace.folder)
        await blocking(workspace.remote.end_downloads)

    def _sequences(self) -> list[list[Step]]:
        workspace = self._workspace
        launch, resources = workspace.launch, workspace.resources
        held = set(resources.cache.digests())
        snapshots = [*launch.checkpoints, *launch.inputs.values()]
        size = sum(each.bytes for each in snapshots)
        growth = sum(each.bytes for each in snapshots if each.digest not in held)
        # The job's earlier checkpoint is replaced, so its space counts as free.
        free = resources.node.disk_free() + resources.saves.size_of(self.job_id)
        if size > resources.cache.limit or growth > MAX_SHARE_OF_FREE_DISK * free:
            log.info("job %d is too large to fetch ahead (%s)", self.job_id, format_size(size))
            return []
        code: list[Step] = []
        if steps.builds_environment(launch):
            code = steps.code_and_dependencies(
                workspace, workspace.bare_setting(), installer_of(self.runner, Oversight())
            )
        elif WORKDIR in launch.inputs:
            code = [partial(steps.fetch_input, workspace, WORKDIR)]
        return [code, *steps.downloads(workspace)]

    async def _take(self, sequence: list[Step]) -> bool:
        try:
            for step in sequence:
                await blocking(yielding, step)
        except (GpuqError, OSError, NotStarted) as error:
            # The job's own attempt meets any lasting fault again, and reports it.
            log.info("part of job %d was not prepared ahead: %s", self.job_id, error)
        except Exception:
            log.exception("preparing job %d ahead failed inside the worker", self.job_id)
        else:
            return True
        return False
