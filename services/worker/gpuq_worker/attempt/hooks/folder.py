"""Clears up after an attempt: its saves go to the node's cache, and its folder is deleted or kept."""

import logging
from contextlib import suppress

from gpuq_sdk.v1.job_pb2 import OUTCOME_FAILED, OUTCOME_TIMED_OUT
from gpuq_worker.attempt.hooks.base import Hook
from gpuq_worker.node import pieces
from gpuq_worker.prepare import launch, steps
from gpuq_worker.runtime import container
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)


class FolderHook(Hook):
    """It comes last, since the other hooks need the job's files."""

    async def starting(self) -> None:
        context = self._context
        if context.is_slow:
            context.chores.group.create_task(blocking(context.workspace.remote.end_downloads))

    async def flush(self) -> None:
        """The next attempt or job may start as soon as the ending is reported, so the cache comes first."""
        context = self._context
        # A failed job's folder may be kept. And a restarted worker that found an outdated record would
        # store the result again, without the files that have been moved.
        has_failed = context.record.ending.outcome in (OUTCOME_FAILED, OUTCOME_TIMED_OUT)
        if context.is_record_saved and not (has_failed or context.has_unstored_files):
            await self._cache_files()

    async def killed(self) -> None:
        if self._context.keep is None:
            await self._cache_files()

    async def close(self) -> None:
        context, workspace = self._context, self._context.workspace
        folders = workspace.resources.folders
        with suppress(OSError):
            if context.keep is None and (stray := context.folder.stray_place()):
                folders.discard(stray)
        context.folder.close()
        await container.remove_from(workspace.folder, workspace.resources.node)
        workspace.uses.close()
        if context.keep is None:
            workspace.layer_use.close()
            folders.discard(workspace.folder)
        else:
            context.files_cached.set()
            keep = context.keep
            context.keep = None
            variables = context.runner.command.variables if context.started_at else {}
            variables = variables or launch.variables(workspace, context.setting)
            keep(workspace, context.setting, variables, context.record)
        if steps.is_slow(workspace.launch):
            await blocking(self._release_cache)

    async def _cache_files(self) -> None:
        workspace = self._context.workspace
        if (workspace.folder / pieces.INDEX).exists():
            keep = workspace.resources.saves.keep_files
            await blocking(keep, workspace.fence.job_id, workspace.folder, workspace.work)
        self._context.files_cached.set()

    def _release_cache(self) -> None:
        workspace = self._context.workspace
        workspace.remote.end_downloads()
        try:
            workspace.resources.cache.trim()
        except OSError as error:
            log.warning("could not trim the cache: %s", error)
