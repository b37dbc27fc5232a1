"""Takes an attempt through the steps of prepare/, and runs its installers and its --setup."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpuq_sdk import features
from gpuq_sdk.errors import FencedError, GpuqError
from gpuq_sdk.snapshot.remote import Remote, StoppedError
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.attempt import endings
from gpuq_worker.attempt.runner import Hooks, Runner
from gpuq_worker.attempt.saving import Saving
from gpuq_worker.prepare import launch as launches
from gpuq_worker.prepare import restore, steps
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.runtime.process import Command
from gpuq_worker.threads import blocking

ALIVE_SECONDS = 0.2


class NotStarted(Exception):
    """The attempt ends before the job's own command has started."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Preparation:
    """The work of the state Preparing."""

    def __init__(
        self, workspace: Workspace, runner: Runner, saving: Saving, downloads: Remote
    ) -> None:
        self._workspace, self._runner, self._saving = workspace, runner, saving
        self._downloads, self._loop = downloads, asyncio.get_running_loop()
        self.is_slow = steps.is_slow(workspace.launch) or bool(workspace.spec.setup)
        """Whether it downloads, installs or runs something, and does not only write a script."""

    async def run(self) -> None:
        """Returns when the job's command can start. Otherwise it raises NotStarted."""
        workspace = self._workspace
        try:
            await self._take_steps()
        except StoppedError:
            raise NotStarted(Ending(outcome=self._runner.stop_outcome)) from None
        except FencedError:
            raise
        except (GpuqError, OSError) as error:
            # A job with a uv.lock records no versions, so its own checkpoints also count as proof
            # of a run.
            launch = workspace.launch
            has_run = bool(launch.versions) or any(each.attempt for each in launch.checkpoints)
            raise NotStarted(
                endings.of_preparation(error, workspace.resources.name, has_run)
            ) from None

    async def _take_steps(self) -> None:
        workspace = self._workspace
        for step in steps.plan(workspace.launch, self._run_installer):
            await self._take(partial(step, workspace))
        setup_first = bool(workspace.restored and workspace.restored.waiting)
        if setup_first:
            await self._run_setup()
            await self._take(partial(restore.finish_restore, workspace))
        await self._take(partial(launches.announce_resume, workspace))
        await self._take(self._saving.watch_restored)
        if workspace.spec.setup and not setup_first:
            await self._run_setup()
        may_keep_models = features.SAVED_PATHS in workspace.resources.features
        await self._take(partial(self._saving.start, may_keep_models))

    async def _take(self, step: Callable[[], None]) -> None:
        self._downloads.check()
        if self.is_slow:
            await blocking(step)
        else:
            step()  # Handing it to a thread would take longer than the step.

    def _run_installer(self, command: Command, alive: Callable[[], None]) -> bool:
        """Called from the preparation's thread. Returns whether the installer succeeded."""

        async def run() -> bool:
            exit = await self._runner.run(command, Hooks())
            if exit.asked or exit.cause or exit.errno:
                raise NotStarted(endings.before_start(await self._runner.ending_of(exit, command)))
            return exit.status == 0

        running = asyncio.run_coroutine_threadsafe(run(), self._loop)
        while not concurrent.futures.wait([running], ALIVE_SECONDS).done:
            # The runner stops the installer. Keep waiting, since the folder must outlast that
            # process.
            with suppress(StoppedError):
                alive()
        return running.result()

    async def _run_setup(self) -> None:
        command = launches.setup_command(self._workspace)
        exit = await self._runner.run(command, Hooks(limited=True))
        ending = await self._runner.ending_of(exit, command)
        if ending.outcome != OUTCOME_COMPLETED:
            raise NotStarted(endings.of_setup(ending))
