"""Deletes from the store what nothing points to, and spares what is being downloaded."""

import asyncio
import logging
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.leader.deleter import Deleter, all_of
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.leader.history import History
from gpuq_coordinator.rules.events import commands
from gpuq_coordinator.rules.events.data import garbage
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import retention
from gpuq_coordinator.rules.views.retention import Owner
from gpuq_coordinator.store.bucket import Store
from gpuq_coordinator.store.logs import Logs
from gpuq_host import clock
from gpuq_sdk.contract.limits import MANIFEST
from gpuq_sdk.errors import DamagedError, NotFoundError, StateError, UnavailableError
from gpuq_sdk.snapshot import manifest as manifests

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
RETRY_SECONDS = 2
BATCH = 200
MAX_SECOND_LOOKS = 100_000
# A new leader looks again at the jobs that ended this long before the latest one did.
SWEPT_SECONDS = 86400


class _RemovedArea(NamedTuple):
    """The area of a job that has been removed."""

    area: str


class Collector:
    """Looks at an area whenever a rule says that it may hold garbage, and once more when its URLs
    have expired.
    """

    def __init__(
        self,
        engine: Engine[State],
        database: Database,
        store: Store,
        logs: Logs,
        history: History,
        second_look: float,
    ) -> None:
        """`second_look` is how many seconds a signed PUT may still take to arrive."""
        self._engine = engine
        self._database = database
        self._store = store
        self._logs = logs
        self._history = history
        self._second_look = second_look
        self.deleter = Deleter(store, database.leadership)
        state = engine.state
        # The last leader's list of areas is lost, so start with every area that it may have listed.
        jobs = [job.id for job in state.jobs.values() if job.attempts]
        self._due: dict[Owner, None] = dict.fromkeys(
            [*jobs, *state.cluster.recently_finished, *state.cluster.user_areas]
        )
        """The owners of the areas to look at now."""
        self._second_looks: dict[Owner | _RemovedArea, float] = {}
        """When to look at an area again, for objects that were signed for and have arrived late."""
        engine.listeners.append(self._note)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            try:
                await self._delete_superseded_logs()
                await self._empty_trash()
                await self._look_again(clock.now())
                for owner in list(islice(self._due, BATCH)):
                    await self._collect(owner)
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
        self._due.update(dict.fromkeys(await self._history.ended_last(seconds)))
        self._due.update(dict.fromkeys(job.id for job in state.jobs.values() if job.attempts))
        self._due.update(dict.fromkeys(state.cluster.user_areas))

    async def expire(self, keep: float) -> None:
        """Removes the jobs that ended more than `keep` seconds ago."""
        while True:
            await asyncio.sleep(min(max(keep / 10, 1), 3600))
            try:
                async for old in self._history.ended_before(clock.now() - keep):
                    for start in range(0, len(old), BATCH):
                        await self._engine.apply(
                            commands.on_expiry, old[start : start + BATCH], keep
                        )
            except UnavailableError as error:
                log.debug("expiry has to wait: %s", error)

    def _note(self, changes: Changes) -> None:
        owners: list[Owner] = [*changes.jobs_to_collect, *changes.users_to_collect]
        for owner in owners:
            self._due[owner] = None
            self._schedule_second_look(owner)

    def _schedule_second_look(self, owner: Owner | _RemovedArea) -> None:
        self._second_looks.pop(owner, None)
        if len(self._second_looks) < MAX_SECOND_LOOKS:
            self._second_looks[owner] = clock.now() + self._second_look

    async def _look_again(self, now: float) -> None:
        for owner, due_at in list(islice(self._second_looks.items(), BATCH)):
            if due_at > now:
                return
            if isinstance(owner, _RemovedArea):
                await self._delete_area(owner.area)
            else:
                self._due[owner] = None
            self._second_looks.pop(owner, None)

    async def _delete_superseded_logs(self) -> None:
        if keys := list(islice(self._logs.superseded, 1000)):
            await self.deleter.delete("", all_of, listed=keys)
            self._logs.superseded.difference_update(keys)

    async def _collect(self, owner: Owner) -> None:
        async def choose(keys: Mapping[str, int]) -> list[str]:
            live = await self._engine.ask(retention.live_in, owner)
            if live.has_passing_pins:
                self._due[owner] = None
            unused, size = await self._store.run(self._unused, area, keys, live)
            if isinstance(owner, int) and size is not None:
                await self._engine.apply(garbage.on_measured, owner, live.own, size)
            return unused

        del self._due[owner]
        try:
            area = await self._engine.ask(retention.area_of, owner)
            await self.deleter.delete(area + "/", choose)
        except NotFoundError:
            log.debug("job %s was removed before it was collected", owner, extra={"job": owner})
        except UnavailableError:
            self._due[owner] = None
            raise

    def _unused(
        self, area: str, keys: Mapping[str, int], live: retention.Live
    ) -> tuple[list[str], int | None]:
        """Returns the dead keys, and the bytes of the job's own chunks if the listing tells them."""
        used, counted = set(), set()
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
                return [], None
            chunks = set(map(manifests.key_of, manifest.chunks))
            used |= {f"{snapshot_id}/{MANIFEST}", *chunks}
            if snapshot_id in live.own:
                counted |= chunks
        own = (key for key in keys if key.startswith(live.deletable_prefix))
        dead = [key for key in own if key not in used and key.partition("/")[0] not in live.uploads]
        # A snapshot that was committed after the listing may be missing from it.
        return dead, sum(keys[key] for key in counted) if counted <= keys.keys() else None

    async def _empty_trash(self) -> None:
        while self._engine.state.trash:
            # Ask through the engine, so that only committed removals are acted on.
            batch, spans = await self._engine.ask(retention.next_trash, BATCH)
            if not batch:
                return
            areas = [each.area for each in batch if each.area]
            for area in areas:
                self._logs.drop(area)
                self._schedule_second_look(_RemovedArea(area))
            await asyncio.gather(*(self._delete_area(area) for area in areas))
            unused = [span.start for span in spans if not await self._database.has_jobs(span)]
            await self._engine.apply(
                garbage.on_trash_emptied, [each.job_id for each in batch], unused
            )

    async def _delete_area(self, area: str) -> None:
        await self.deleter.delete(f"jobs/{area}/", all_of)
