"""Deletes from the store what nothing points to, and spares what is being downloaded."""

import asyncio
import logging
from itertools import islice

from gpuq_coordinator import clock
from gpuq_coordinator.rules import commands, garbage, outputs
from gpuq_coordinator.rules.state import Changes, State, Table
from gpuq_coordinator.state.database import Database
from gpuq_coordinator.state.engine import Engine
from gpuq_coordinator.storage.deleter import Deleter, all_of
from gpuq_coordinator.storage.downloads import Downloads
from gpuq_coordinator.storage.logs import Logs
from gpuq_coordinator.storage.store import Store
from gpuq_sdk.contract import MANIFEST
from gpuq_sdk.errors import DamagedError, NotFoundError, StateError, UnavailableError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.records_pb2 import TrashRecord

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
RETRY_SECONDS = 2
BATCH = 200
MAX_LATE = 100_000
# A new leader looks again at the jobs that ended this long before the latest one did.
SWEPT_SECONDS = 86400


class Collector:
    def __init__(
        self, engine: Engine, database: Database, store: Store, logs: Logs, second_look: float
    ) -> None:
        """`second_look` is how long a PUT that was signed may still take to arrive."""
        self._engine, self._database, self._store, self._logs = engine, database, store, logs
        self._second_look = second_look
        self.deleter, self.downloads = Deleter(store, database.leadership), Downloads()
        state = engine.state
        # What the last leader had noted is gone, so look wherever it may have left work.
        jobs = [job.id for job in state.jobs.values() if job.attempts]
        self._due: dict[int | str, None] = dict.fromkeys(
            [*jobs, *state.cluster.recently_finished, *state.cluster.user_areas]
        )
        """Job ids and user names."""
        self._late: dict[int | str | tuple[str], float] = {}
        """Second looks, for when every URL given out has expired. A tuple is a removed job's area."""
        engine.listeners.append(self._note)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            self.downloads.expire()
            try:
                await self._delete_superseded_logs()
                await self._empty_trash()
                await self._look_again(clock.now())
                for owner in list(islice(self._due, BATCH)):
                    await self._tidy(owner)
            except UnavailableError as error:
                log.debug("collection has to wait: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def sweep_after_last_leader(self) -> None:
        """Makes up for the second looks that the last leader was still waiting to take."""
        await asyncio.sleep(self._second_look)
        while True:
            try:
                return await self.sweep(SWEPT_SECONDS)
            except UnavailableError as error:
                log.debug("the sweep has to wait: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def sweep(self, seconds: float) -> None:
        """Looks at every user and unfinished job, and at the jobs that ended in the last `seconds`."""
        state = self._engine.state
        finished = self._database.finished_jobs(range(1, state.cluster.last_job_id + 1))
        ended = {job.id: job.finished_at async for job in finished if job.attempts}
        since = max(ended.values(), default=0) - seconds
        self._due.update(dict.fromkeys(job_id for job_id, at in ended.items() if at >= since))
        self._due.update(dict.fromkeys(job.id for job in state.jobs.values() if job.attempts))
        self._due.update(dict.fromkeys(state.cluster.user_areas))

    async def expire(self, keep: float) -> None:
        """Removes the jobs that ended more than `keep` seconds ago."""
        while True:
            await asyncio.sleep(min(max(keep / 10, 1), 3600))
            everything = range(1, self._engine.state.cluster.last_job_id + 1)
            try:
                finished = self._database.finished_jobs(everything)
                old = [job.id async for job in finished if job.finished_at <= clock.now() - keep]
                for start in range(0, len(old), BATCH):
                    await self._engine.apply(commands.expire, old[start : start + BATCH], keep)
            except UnavailableError as error:
                log.debug("expiry has to wait: %s", error)

    def _note(self, changes: Changes) -> None:
        owners: list[int | str] = [*changes.untidy_jobs, *changes.untidy_users]
        for owner in owners:
            self._due[owner] = None
            self._schedule_second_look(owner)

    def _schedule_second_look(self, owner: int | str | tuple[str]) -> None:
        self._late.pop(owner, None)
        if len(self._late) < MAX_LATE:
            self._late[owner] = clock.now() + self._second_look

    async def _look_again(self, now: float) -> None:
        for owner, due_at in list(islice(self._late.items(), BATCH)):
            if due_at > now:
                return
            if isinstance(owner, tuple):
                await self._delete_area(owner[0])
            else:
                self._due[owner] = None
            self._late.pop(owner, None)

    async def _delete_superseded_logs(self) -> None:
        if keys := list(islice(self._logs.superseded, 1000)):
            await self.deleter.delete("", all_of, listed=keys)
            self._logs.superseded.difference_update(keys)

    async def _tidy(self, owner: int | str) -> None:
        async def choose(keys: list[str]) -> list[str]:
            live = await self._engine.apply(_live_in, owner)
            pinned = self.downloads.pinned_in(area)
            if any(snapshot.id not in live.snapshots for snapshot in pinned):
                self._due[owner] = None
            return await self._store.run(self._unused, area, keys, live.add(pinned, []))

        del self._due[owner]
        try:
            area = await self._engine.apply(_area_of, owner)
            await self.deleter.delete(area + "/", choose)
        except NotFoundError:
            log.debug("job %s was removed before it was tidied", owner)
        except UnavailableError:
            self._due[owner] = None
            raise

    def _unused(self, area: str, keys: list[str], live: garbage.Live) -> list[str]:
        used = set()
        for snapshot_id, manifest_hash in live.snapshots.items():
            stored = self._store.get(f"{area}/{snapshot_id}/{MANIFEST}")
            try:
                manifest = manifests.decode(stored, manifest_hash)
            except DamagedError as error:
                log.warning("snapshot %s has no usable manifest: %s", snapshot_id, error)
                live.uploads.add(snapshot_id)
                continue
            except StateError as error:
                log.warning("not collecting beside snapshot %s: %s", snapshot_id, error)
                return []
            used.add(f"{snapshot_id}/{MANIFEST}")
            used.update(manifests.key_of(chunk) for chunk in manifest.chunks)
        own = (key for key in keys if key.startswith(live.own_uploads))
        return [key for key in own if key not in used and key.partition("/")[0] not in live.uploads]

    async def _empty_trash(self) -> None:
        while self._engine.state.trash:
            # Through the engine, so that only committed removals are acted on.
            batch, spans = await self._engine.apply(_next_trash, self.downloads.areas())
            if not batch:
                return
            areas = [each.area for each in batch if each.area]
            for area in areas:
                self._logs.drop(area)
                self._schedule_second_look((area,))
            await asyncio.gather(*(self._delete_area(area) for area in areas))
            unused = [span.start for span in spans if not await self._database.has_jobs(span)]
            await self._engine.apply(garbage.empty_trash, [each.job_id for each in batch], unused)

    async def _delete_area(self, area: str) -> None:
        await self.deleter.delete(f"jobs/{area}/", all_of)


def _area_of(state: State, now: float, owner: int | str) -> str:
    if isinstance(owner, int):
        return outputs.job_area(state.job(owner).area)
    return outputs.user_area(state, owner)


def _live_in(state: State, now: float, owner: int | str) -> garbage.Live:
    if isinstance(owner, int):
        return garbage.live_in_job(state, now, owner)
    return garbage.live_for_user(state, now, owner)


def _next_trash(state: State, now: float, busy: set[str]) -> tuple[list[TrashRecord], list[range]]:
    """Removed jobs that nobody is downloading, and the ids of their submissions' jobs."""
    own = (each for each in state.trash.values() if not garbage.is_inherited(state, each.job_id))
    free = (each for each in own if outputs.job_area(each.area) not in busy)
    batch = list(islice(free, BATCH))
    ids = sorted({each.submission_id for each in batch})
    state.recall(Table.SUBMISSIONS, ids)
    records = [state.submissions[i].record for i in ids if i in state.submissions]
    return batch, [range(record.id, record.id + record.count) for record in records]
