"""Finds finished jobs by their time, and adds them up, without reading them all.

etcd orders jobs by id. So each full block of ids has a summary there, which every write of one of its
finished jobs deletes, and which is made again when it is next needed.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence

from gpuq_coordinator.etcd import client as ops
from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.etcd.keys import BLOCK
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.rules.events.data import garbage
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import usage
from gpuq_host import clock
from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.v1.records_pb2 import BlockRecord, JobRecord

log = logging.getLogger(__name__)
KEPT_SECONDS = 400 * 86400
"""How long usage remembers removed jobs and departed nodes."""
TIDY_SECONDS = 3600
_BEING_MADE = b"\xff"


class History:
    """The summaries only save time, so they are written without the leader's fence."""

    def __init__(self, engine: Engine[State], database: Database) -> None:
        self._engine = engine
        self._database = database

    async def blocks(
        self, spans: Sequence[range] | None = None
    ) -> AsyncIterator[tuple[range, BlockRecord | None]]:
        """Cuts the ids into blocks, each with its summary unless it is only a part of one."""
        keys, etcd = self._database.key_names, self._database.etcd
        stored = None
        for span in (
            [range(1, self._engine.state.cluster.last_job_id + 1)] if spans is None else spans
        ):
            for first in range(span.start // BLOCK * BLOCK, span.stop, BLOCK):
                part = range(max(first, span.start), min(first + BLOCK, span.stop))
                if part != range(max(first, 1), first + BLOCK):
                    yield part, None
                    continue
                if stored is None:
                    pairs = etcd.scan(keys.blocks, ops.end_of(keys.blocks))
                    stored = {pair.key: pair.value async for pair in pairs}
                value = stored.get(keys.block_of(first), _BEING_MADE)
                is_made = value != _BEING_MADE
                yield part, BlockRecord.FromString(value) if is_made else await self._make(part)

    async def ended_before(self, moment: float) -> AsyncIterator[list[int]]:
        async for span, block in self.blocks():
            if block is None or 0 < block.first_end <= moment:
                jobs = self._database.finished_jobs(span)
                yield [job.id async for job in jobs if job.finished_at <= moment]

    async def ended_last(self, seconds: float) -> list[int]:
        """The jobs that have run, and ended at most so long before the last one did."""
        blocks = [each async for each in self.blocks()]
        since = max((block.last_end for _, block in blocks if block), default=0) - seconds
        ended: dict[int, float] = {}
        for span, block in blocks:
            if block is None or (block.first_end and block.last_end >= since):
                jobs = self._database.finished_jobs(span)
                ended |= {job.id: job.finished_at async for job in jobs if job.attempts}
        since = max(ended.values(), default=0) - seconds
        return [job_id for job_id, at in ended.items() if at >= since]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            try:
                await self.forget_before(clock.now() - KEPT_SECONDS)
            except UnavailableError as error:
                log.debug("old usage is kept for now: %s", error)

    async def forget_before(self, moment: float) -> None:
        async for span, block in self.blocks():
            if block is None or 0 < block.first_removed_end < moment:
                removed = self._database.removed_jobs(span)
                if old := [job.id async for job in removed if job.finished_at < moment]:
                    await self._engine.apply(garbage.on_forgotten, old, [])
        while True:
            nodes = await self._database.departed_nodes("", BLOCK)
            if not (
                gone := [key for key, node in nodes.items() if node.departed_at.seconds < moment]
            ):
                return
            await self._engine.apply(garbage.on_forgotten, [], gone)

    async def _make(self, span: range) -> BlockRecord:
        """The summary is stored only if no job's write has deleted the mark that is put first."""
        database = self._database
        key = database.key_names.block_of(span.start)
        marked = await database.etcd.txn([], [ops.put(key, _BEING_MADE)], [])
        finished: dict[int, JobRecord] = {job.id: job async for job in database.finished_jobs(span)}
        removed = [job async for job in database.removed_jobs(span) if job.id not in finished]
        block = usage.summarize(list(finished.values()), removed)
        is_untouched = ops.has_revision(key, marked.header.revision)
        await database.etcd.txn([is_untouched], [ops.put(key, block.SerializeToString())], [])
        return block
