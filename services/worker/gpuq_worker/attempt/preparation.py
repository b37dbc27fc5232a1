"""Takes an attempt through the steps of prepare/, and runs its installers and its --setup."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import FencedError, GpuqError
from gpuq_sdk.snapshot.remote import Remote, StoppedError
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.attempt import endings
from gpuq_worker.attempt.meeting import Meeting
from gpuq_worker.attempt.runner import Hooks, Runner
from gpuq_worker.attempt.saving import Saving
from gpuq_worker.keeper.clock import now
from gpuq_worker.prepare import launch as launches
from gpuq_worker.prepare import steps
from gpuq_worker.prepare.steps import Step
from gpuq_worker.prepare.workspace import RunCommand, Workspace
from gpuq_worker.runtime.process import Command
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

ALIVE_SECONDS = 0.2
LANES = 4


class NotStarted(Exception):
    """The attempt ends before the job's own command has started."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.message or "it was stopped")
        self.ending = ending


def installer_of(runner: Runner) -> RunCommand:
    """Returns the function with which a step's thread runs an installer on this event loop."""
    loop = asyncio.get_running_loop()

    async def run(command: Command) -> bool:
        exit = await runner.run(command, Hooks())
        if exit.asked or exit.cause or exit.errno:
            raise NotStarted(endings.before_start(await runner.ending_of(exit, command)))
        return exit.status == 0

    def run_from_thread(command: Command, alive: Callable[[], None]) -> bool:
        running = asyncio.run_coroutine_threadsafe(run(command), loop)
        while not concurrent.futures.wait([running], ALIVE_SECONDS).done:
            # The runner stops the installer. Keep waiting, since the folder must outlast that
            # process.
            with suppress(StoppedError):
                alive()
        return running.result()

    return run_from_thread


def in_lanes(downloads: list[Step]) -> list[list[Step]]:
    """Deals the steps out to a few sequences, so that a job with many inputs needs few threads."""
    return [downloads[first::LANES] for first in range(min(len(downloads), LANES))]


class Preparation:
    """The work of the state Preparing."""

    def __init__(
        self, workspace: Workspace, runner: Runner, saving: Saving, downloads: Remote
    ) -> None:
        self._workspace, self._runner, self._saving = workspace, runner, saving
        self._downloads, self._run_installer = downloads, installer_of(runner)
        self._meeting = Meeting(workspace.fence, workspace.rounds, downloads.check)
        self.is_slow = steps.is_slow(workspace.launch) or bool(workspace.spec.setup)
        """Whether it downloads, installs or runs something, and does not only write a script."""

    async def run(self) -> None:
        """Returns when the job's command can start. Otherwise it raises NotStarted."""
        workspace = self._workspace
        try:
            with closing(self._meeting):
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
        workspace, began = self._workspace, now()
        await self._take(partial(steps.make_folder, workspace))
        if workspace.spec.nodes:
            await self._meeting.meet()
        download_seconds = await self._take_side_by_side()
        await self._take_in_turn(steps.last_steps(workspace, self._run_installer))
        if self.is_slow:
            log.info(
                "job %d, attempt %d was prepared in %.2f s; its checkpoint and inputs took %.2f s, "
                "and %s was downloaded",
                workspace.fence.job_id,
                workspace.fence.generation,
                now() - began,
                download_seconds,
                format_size(sum(workspace.downloaded)),
            )
        if workspace.spec.setup:
            await self._take(self._saving.watch_restored)
            await self._run_setup()
        await self._take(self._saving.start)
        await self._take(partial(launches.announce_resume, workspace))
        if workspace.spec.nodes:
            await self._meeting.wait_for_start()

    async def _take(self, step: Callable[[], object]) -> None:
        self._downloads.check()
        if self.is_slow:
            await blocking(step)
        else:
            step()  # Handing it to a thread would take longer than the step.

    async def _take_in_turn(self, sequence: list[Step]) -> None:
        for step in sequence:
            await self._take(partial(step, self._workspace))

    async def _take_side_by_side(self) -> float:
        """Takes the slow steps, and returns how long the downloads took. One failure ends them all."""
        launch, began, ends = self._workspace.launch, now(), [0.0]
        code = steps.code_and_dependencies(launch, self._run_installer)
        if not (downloads := steps.downloads(self._workspace)):
            await self._take_in_turn(code)
            return 0
        errors: list[Exception] = []

        async def take(sequence: list[Step]) -> None:
            try:
                await self._take_in_turn(sequence)
            except Exception as error:
                errors.append(error)
                self._downloads.stop.set()
                self._runner.kill()
            if sequence is not code:
                ends.append(now() - began)

        async with asyncio.TaskGroup() as group:
            for sequence in (code, *in_lanes(downloads)):
                group.create_task(take(sequence))
        if errors:
            raise errors[0]
        return max(ends)

    async def _run_setup(self) -> None:
        command = launches.setup_command(self._workspace)
        exit = await self._runner.run(command, Hooks(limited=True))
        ending = await self._runner.ending_of(exit, command)
        if ending.outcome != OUTCOME_COMPLETED:
            raise NotStarted(endings.of_setup(ending))
