"""Takes an attempt through the steps of prepare/, its --setup, and its hooks' first stages."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import FencedError, GpuqError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.attempt import endings
from gpuq_worker.attempt.hooks.base import Context, Hook, UnfitGpu
from gpuq_worker.attempt.limits import of_installer
from gpuq_worker.attempt.runner import Oversight, Runner
from gpuq_worker.keeper.clock import now
from gpuq_worker.prepare import launch as launches
from gpuq_worker.prepare import steps
from gpuq_worker.prepare.steps import Step
from gpuq_worker.prepare.workspace import RunCommand
from gpuq_worker.runtime.process import Command

log = logging.getLogger(__name__)

ALIVE_SECONDS = 0.2
PROGRESS_SECONDS = 1


class NotStarted(Exception):
    """The attempt ends before the job's own command has started."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.message or "it was stopped")
        self.ending = ending


def installer_of(runner: Runner, oversight: Oversight) -> RunCommand:
    """Returns the function with which a step's thread runs an installer on this event loop."""
    loop = asyncio.get_running_loop()

    async def run(command: Command) -> bool:
        exit = await runner.run(command, oversight)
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


async def prepare(context: Context, hooks: Sequence[Hook], limits: Oversight) -> None:
    """Returns when the job's command can start. Otherwise it raises NotStarted."""
    workspace = context.workspace
    # A job with a uv.lock records no versions, so its checkpoints also count as proof of a run.
    launch = workspace.launch
    has_run = bool(launch.versions) or any(each.attempt for each in launch.checkpoints)
    try:
        await context.take(partial(steps.make_folder, workspace))
        for hook in hooks:
            await hook.begin()
        await _take_steps(context, Oversight(limits.on_limit, limits=of_installer(limits.limits)))
        if workspace.spec.setup:
            for hook in hooks:
                await hook.before_setup()
            await _run_setup(context, limits)
        for hook in hooks:
            await hook.prepared()
        for hook in hooks:
            await hook.starting()
    except StoppedError:
        raise NotStarted(Ending(outcome=context.runner.stop_outcome)) from None
    except FencedError:
        raise
    except UnfitGpu as unfit:
        raise NotStarted(unfit.ending) from None
    except (GpuqError, OSError) as error:
        ending = endings.of_preparation(error, workspace.resources.name, has_run=has_run)
        raise NotStarted(ending) from None


async def _take_steps(context: Context, oversight: Oversight) -> None:
    workspace = context.workspace
    began = now()
    run = installer_of(context.runner, oversight)
    code = steps.code_and_dependencies(workspace, context.setting, run)
    results, download_seconds = await _take_side_by_side(context, code)

    def assemble() -> None:
        for setting in steps.assemble(workspace, context.setting, results, run):
            context.setting = setting

    await context.take(assemble)
    if context.is_slow:
        log.info(
            "job %d, attempt %d was prepared in %.2f s; its checkpoint and inputs took %.2f s, "
            "and %s was downloaded",
            workspace.fence.job_id,
            workspace.fence.generation,
            now() - began,
            download_seconds,
            format_size(sum(workspace.downloaded)),
        )


async def _take_side_by_side(context: Context, code: list[Step]) -> tuple[list[object], float]:
    """Returns the slow steps' results, and how long the downloads took. One failure ends them all."""
    if not (downloads := steps.downloads(context.workspace)):
        return [await context.take(step) for step in code], 0
    began = now()
    ends = [0.0]
    results: list[object] = []
    errors: list[Exception] = []
    told: dict[str, str] = {}

    async def take(sequence: list[Step]) -> None:
        try:
            results.extend([await context.take(step) for step in sequence])
        except Exception as error:
            errors.append(error)
            context.workspace.remote.stop.set()
            context.runner.kill()
        if sequence is not code:
            ends.append(now() - began)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(take(sequence)) for sequence in (code, *downloads)]
        while (await asyncio.wait(tasks, timeout=PROGRESS_SECONDS))[1]:
            if context.workspace.progress != told:
                told = context.workspace.progress.copy()
                context.workspace.resources.report(urgent=False)
    if errors:
        raise errors[0]
    return results, max(ends)


async def _run_setup(context: Context, limits: Oversight) -> None:
    command = launches.setup_command(context.workspace, context.setting)
    exit = await context.runner.run(command, limits)
    ending = await context.runner.ending_of(exit, command)
    if ending.outcome != OUTCOME_COMPLETED:
        raise NotStarted(endings.of_setup(ending))
