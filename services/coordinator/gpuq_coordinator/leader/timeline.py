"""The latest attempts on each worker, in memory, since etcd orders jobs by id and not by time."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, replace

from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import Table, seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_host import clock
from gpuq_sdk.contract.holdings import holdings
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.v1.job_pb2 import Outcome
from gpuq_sdk.v1.records_pb2 import JobRecord

MAX_JOBS = 5000
MAX_ATTEMPTS = 50
IDS_A_READ = 2000


@dataclass(slots=True)
class Bar:
    """One attempt on one worker, as the web page draws it."""

    worker: str
    node: str
    """Empty for an attempt that was rejected."""
    job: int
    name: str
    attempt: int
    outcome: Outcome.ValueType
    start: float
    end: float
    """When the attempt ended, or 0 while it is open."""
    lost_seconds: float
    lost: list[tuple[float, float]]
    """The stretches that were lost: the preparation of a restart, and the work that was not saved."""
    saves: list[float]
    count: int = 1
    """How many attempts this bar shows. Several that are too short to draw apart share one."""


class Timeline:
    """Follows the commits, and keeps the bars of the jobs that changed last."""

    def __init__(self, engine: Engine[State], database: Database) -> None:
        self._state = engine.state
        self._database = database
        self._bars: OrderedDict[int, list[Bar]] = OrderedDict()
        """Each job's bars. The job that changed last is at the end."""
        self._loaded = False
        self._loading = asyncio.Lock()
        engine.listeners.append(self._note_changes)

    async def rows(self, since: float, finest: float) -> dict[str, list[Bar]]:
        """Each worker's attempts, in order.

        Consecutive ones with one outcome share a bar if together they span less than `finest` seconds.
        """
        async with self._loading:
            if not self._loaded:
                await self._load()
        # Running jobs are added afresh, since a large fleet's may not all fit within MAX_JOBS.
        running = {job_id: _bars_of(self._state.jobs[job_id]) for job_id in self._state.runs}
        bars = (bar for each in (self._bars | running).values() for bar in each)
        rows: dict[str, list[Bar]] = {}
        for bar in sorted((b for b in bars if not 0 < b.end < since), key=lambda b: b.start):
            row = rows.setdefault(bar.worker, [])
            if row and row[-1].outcome == bar.outcome and 0 < bar.end - row[-1].start < finest:
                last = row[-1]
                lost_seconds = last.lost_seconds + bar.lost_seconds
                row[-1] = replace(
                    last, end=bar.end, count=last.count + 1, lost_seconds=lost_seconds
                )
            else:
                row.append(bar)
        return rows

    def _note_changes(self, changes: Changes) -> None:
        for table, name in changes.records:
            if table is Table.JOBS:
                self._bars.pop(job_id := int(name), None)
                if (job := self._state.jobs.get(job_id)) is not None and job.attempts:
                    self._bars[job_id] = _bars_of(job)
        while len(self._bars) > MAX_JOBS:
            self._bars.popitem(last=False)

    async def _load(self) -> None:
        """Loads the bars from before this term: unfinished jobs, then finished ones by newest id."""
        for job in self._state.jobs.values():
            self._add_older(job)
        stop = self._state.cluster.last_job_id + 1
        seen = 0
        while stop > 1 and seen < MAX_JOBS:
            window = range(max(stop - IDS_A_READ, 1), stop)
            for job in reversed([each async for each in self._database.finished_jobs(window)]):
                self._add_older(job)
                seen += 1
            stop = window.start
        self._loaded = True

    def _add_older(self, job: JobRecord) -> None:
        if job.attempts and job.id not in self._bars and len(self._bars) < MAX_JOBS:
            self._bars[job.id] = _bars_of(job)
            self._bars.move_to_end(job.id, last=False)


def _bars_of(job: JobRecord) -> list[Bar]:
    attempts = job.attempts[-MAX_ATTEMPTS:]
    lost = {(h.attempt.number, h.rank): h.lost for h in holdings(attempts, clock.now())}
    bars = []
    for each in attempts:
        start = seconds_of(each.started_at)
        saves = [start + at for at in each.saves]
        course = (each.number, each.outcome, start, seconds_of(each.finished_at), each.lost_seconds)
        for rank, member in enumerate(members_of(each)):
            node = each.shares[rank].node if each.shares else ""
            spans = lost.get((each.number, rank), [])
            for worker in (member.worker, *member.partners):
                bars.append(Bar(worker, node, job.id, job.name, *course, spans, saves))
    return bars
