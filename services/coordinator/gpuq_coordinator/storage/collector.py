"""Deletes from the store what nothing points to, and spares what is being downloaded."""

import asyncio
import logging
from dataclasses import dataclass
from itertools import islice

from gpuq_coordinator import clock
from gpuq_coordinator.rules import commands, garbage, outputs
from gpuq_coordinator.rules.state import Changes, State, Table
from gpuq_coordinator.state.database import Database
from gpuq_coordinator.state.engine import Engine
from gpuq_coordinator.storage.logs import Logs
from gpuq_coordinator.storage.store import URL_SECONDS, Store
from gpuq_sdk.contract import MANIFEST
from gpuq_sdk.errors import DamagedError, LimitError, NotFoundError, StateError, UnavailableError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.records_pb2 import TrashRecord

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
RETRY_SECONDS = 2
BATCH = 200
MAX_DOWNLOADS = 10_000
MAX_LATE = 100_000


@dataclass
class Download:
    area: str
    snapshot: Snapshot
    expires_at: float = 0


class Collector:
    def __init__(self, engine: Engine, database: Database, store: Store, logs: Logs) -> None:
        self._engine, self._database, self._store, self._logs = engine, database, store, logs
        self.downloads: dict[str, Download] = {}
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

    def spare(self, download_id: str, download: Download) -> None:
        if download_id not in self.downloads and len(self.downloads) >= MAX_DOWNLOADS:
            raise LimitError(f"{MAX_DOWNLOADS:,} downloads are under way; try again later")
        download.expires_at = clock.now() + URL_SECONDS
        self.downloads[download_id] = download

    async def run(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            now = clock.now()
            self.downloads = {i: d for i, d in self.downloads.items() if d.expires_at > now}
            try:
                await self._empty_trash()
                await self._look_again(now)
                for owner in list(islice(self._due, BATCH)):
                    await self._tidy(owner)
            except UnavailableError as error:
                log.debug("collection has to wait: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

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
            self._late[owner] = clock.now() + URL_SECONDS + 60

    async def _look_again(self, now: float) -> None:
        for owner, due_at in list(islice(self._late.items(), BATCH)):
            if due_at > now:
                return
            if isinstance(owner, tuple):
                await self._store.run(self._delete_area, owner[0])
            else:
                self._due[owner] = None
            self._late.pop(owner, None)

    async def _tidy(self, owner: int | str) -> None:
        del self._due[owner]
        try:
            area = await self._engine.apply(_area_of, owner)
            # List first: whatever is listed then belongs to an upload that the state knows of.
            keys = await self._store.run(self._store.sizes, area + "/")
            live = await self._engine.apply(_live_in, owner) if keys else garbage.Live()
            pinned = [d.snapshot for d in self.downloads.values() if d.area == area]
            if any(snapshot.id not in live.snapshots for snapshot in pinned):
                self._due[owner] = None
            await self._store.run(self._delete_unused, area, list(keys), live.add(pinned, []))
        except NotFoundError:
            log.debug("job %s was removed before it was tidied", owner)
        except UnavailableError:
            self._due[owner] = None
            raise

    def _delete_unused(self, area: str, keys: list[str], live: garbage.Live) -> None:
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
                return
            used.add(f"{snapshot_id}/{MANIFEST}")
            used.update(manifests.key_of(chunk) for chunk in manifest.chunks)
        unused = [k for k in keys if k not in used and k.partition("/")[0] not in live.uploads]
        self._store.delete([f"{area}/{key}" for key in unused])

    async def _empty_trash(self) -> None:
        while self._engine.state.trash:
            busy = {download.area for download in self.downloads.values()}
            # Through the engine, so that only committed removals are acted on.
            batch, spans = await self._engine.apply(_next_trash, busy)
            if not batch:
                return
            areas = [each.area for each in batch if each.area]
            for area in areas:
                self._logs.drop(area)
                self._schedule_second_look((area,))
            await asyncio.gather(*(self._store.run(self._delete_area, area) for area in areas))
            unused = [span.start for span in spans if not await self._database.has_jobs(span)]
            await self._engine.apply(garbage.empty_trash, [each.job_id for each in batch], unused)

    def _delete_area(self, area: str) -> None:
        prefix = f"jobs/{area}/"
        self._store.delete([prefix + key for key in self._store.sizes(prefix)])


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
    free = (each for each in state.trash.values() if outputs.job_area(each.area) not in busy)
    batch = list(islice(free, BATCH))
    ids = sorted({each.submission_id for each in batch})
    state.recall(Table.SUBMISSIONS, ids)
    records = [state.submissions[i].record for i in ids if i in state.submissions]
    return batch, [range(record.id, record.id + record.count) for record in records]
