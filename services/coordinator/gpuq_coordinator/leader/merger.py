"""Reads the manifests of a job's parts, and stores their union. rules/events/data/merges.py says when."""

import asyncio
import logging
import secrets

from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.rules.events.data import merges
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.snapshots import upload_mark
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.store.bucket import Store
from gpuq_sdk.contract.limits import MANIFEST
from gpuq_sdk.errors import GpuqError, UnavailableError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.snapshot import union
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import Manifest

log = logging.getLogger(__name__)

RETRY_SECONDS = 1


class Merger:
    """Has at most one merge under way for each job. It waits for the store however long that is away."""

    def __init__(self, engine: Engine[State], store: Store) -> None:
        self._engine = engine
        self._store = store
        self._due = {i for i in engine.state.runs if merges.is_due(engine.state, i)}
        self._wakeup = asyncio.Event()
        engine.listeners.append(self._note)

    async def run(self) -> None:
        busy: set[int] = set()

        async def work_on(job_id: int) -> None:
            while job_id in self._due:
                self._due.remove(job_id)
                await self._merge(job_id)
            busy.remove(job_id)

        async with asyncio.TaskGroup() as group:
            while True:
                self._wakeup.clear()
                for job_id in self._due - busy:
                    busy.add(job_id)
                    group.create_task(work_on(job_id))
                await self._wakeup.wait()

    def _note(self, changes: Changes) -> None:
        for table, name in changes.records:
            if table is Table.JOBS and merges.is_due(self._engine.state, int(name)):
                self._due.add(int(name))
                self._wakeup.set()

    async def _merge(self, job_id: int) -> None:
        upload_id = (upload_mark(self._engine.state) + secrets.token_hex(8))[:16]
        try:
            if (merge := await self._engine.apply(merges.on_begin, job_id, upload_id)) is None:
                return
            try:
                snapshot, clashes = await self._store.run(self._store_union, merge)
            except UnavailableError:
                raise
            except GpuqError as error:
                await self._engine.apply(merges.on_merge_failed, merge, str(error))
            else:
                await self._engine.apply(merges.on_merged, merge, snapshot, clashes)
        except UnavailableError as error:
            log.debug("a merge has to wait: %s", error, extra={"job": job_id})
            self._due.add(job_id)
            await asyncio.sleep(RETRY_SECONDS)

    def _store_union(self, merge: merges.Merge) -> tuple[Snapshot, list[union.Clash]]:
        def read(part: Snapshot) -> Manifest:
            stored = self._store.get(f"{merge.area}/{part.id}/{MANIFEST}")
            return manifests.decode(stored, part.manifest_hash)

        parts = [
            read(each.snapshot) if each.snapshot.id else Manifest() for each in merge.due.parts
        ]
        merged, clashes = union.merge(parts)
        data, snapshot = manifests.encode(merged, merge.upload_id)
        self._store.put(f"{merge.area}/{merge.upload_id}/{MANIFEST}", data)
        return snapshot, clashes
