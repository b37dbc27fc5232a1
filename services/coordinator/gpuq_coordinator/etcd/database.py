"""Reads records from etcd into the state, and writes the state's changes back."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpuq_coordinator.etcd import client as ops
from gpuq_coordinator.etcd import migrate
from gpuq_coordinator.etcd.client import Etcd, end_of
from gpuq_coordinator.etcd.election import Leadership
from gpuq_coordinator.etcd.keys import RECORDS, Keys
from gpuq_coordinator.etcd.requests import RequestFilter
from gpuq_coordinator.etcd.sealing import Keyring, has_plain_values
from gpuq_coordinator.rules.events import recovery
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import FINAL, Key, NotInMemory, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_host import clock
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.v1.fleet_pb2 import Node
from gpuq_sdk.v1.records_pb2 import ClusterRecord, JobRecord, PoolRecord

S = TypeVar("S", bound=State)
# etcd takes 128 operations and 1.5 MiB in a transaction; the fence needs two of the operations.
MAX_OPS = 126
MAX_BYTES = MIB

# A commit that is too large for one transaction is written in this order, in which each record comes
# before those that point to it. A crash between two transactions then leaves no dangling pointer.
_ORDER = (
    *(Table.POOLS, Table.RENTALS, Table.INPUTS, Table.SUBMISSIONS),
    *(Table.RECEIVERS, Table.OUTBOX, Table.EXPORTS, Table.JOBS, Table.TRASH),
)
_ORDER_LAST = (Table.WORKERS, Table.TARGETS, Table.TOKENS, Table.SECRETS, Table.NODES, Table.LEDGER)


@dataclass
class _Transaction:
    """Comparisons and writes that go to etcd together."""

    compares: list[Any] = field(default_factory=list)
    writes: list[Any] = field(default_factory=list)
    size: int = 0
    jobs: list[tuple[int, bool]] = field(default_factory=list)

    def write(self, key: bytes, record: Any) -> None:
        value = b"" if record is None else record.SerializeToString(deterministic=True)
        self.writes.append(ops.delete(key) if record is None else ops.put(key, value))
        self.size += len(key) + len(value)

    def absorb(self, other: "_Transaction") -> bool:
        full = len(self.writes) + len(other.writes) > MAX_OPS or self.size + other.size > MAX_BYTES
        if full and self.writes:
            return False
        self.compares += other.compares
        self.writes += other.writes
        self.size += other.size
        self.jobs += other.jobs
        return True


def _packed(steps: Iterable[_Transaction]) -> Iterator[_Transaction]:
    current = _Transaction()
    for step in steps:
        if not current.absorb(step):
            yield current
            current = step
    if current.writes:
        yield current


class Database:
    """Loads and commits the state. Each write of a job is conditional on the revision that was last seen."""

    def __init__(
        self, etcd: Etcd, key_names: Keys, leadership: Leadership, keyring: Keyring
    ) -> None:
        self.keyring = keyring
        self.etcd = etcd
        self.key_names = key_names
        self.leadership = leadership
        self.requests = RequestFilter(etcd, key_names.table(Table.REQUESTS))
        self._nodes: dict[str, str] = {}
        """Each worker's node when the term began, for the records that name only the worker."""
        self._stored: dict[int, tuple[int, bool]] = {}
        """For each job in memory: its revision in etcd, and whether it is among the finished."""

    async def load(self, new_state: Callable[[ClusterRecord], S]) -> S:
        key_names = self.key_names
        pairs = (await self.etcd.range(key_names.key(Table.CLUSTER, ""))).kvs
        cluster = ClusterRecord.FromString(pairs[0].value if pairs else b"")
        state = new_state(cluster)
        if not cluster.id:
            cluster.id = secrets.token_hex(8)
            cluster.sealed_with[:] = self.keyring.ids
            state.touch(Table.CLUSTER)
        tables = (
            key_names.table(Table.JOBS),
            key_names.finished,
            key_names.table(Table.SUBMISSIONS),
        )
        first_unused = b"%012d" % (cluster.last_job_id + 1)
        unacknowledged = [ops.delete(table + first_unused, end_of(table)) for table in tables]
        await self.leadership.commit([], [*unacknowledged, self._mark_format()])
        workers = list((await self._all(Table.WORKERS)).values())
        self._nodes = {each.info.name: each.info.node for each in workers}

        async for pair in self.etcd.scan(tables[0], end_of(tables[0])):
            job = self._decode(Table.JOBS, pair.value)
            state.jobs[job.id] = job
            self._stored[job.id] = pair.mod_revision, False
        state.inputs.load((await self._all(Table.INPUTS)).values())
        state.trash.update((each.job_id, each) for each in (await self._all(Table.TRASH)).values())
        for table in state.PLAIN_TABLES:
            state.table(table).update(await self._all(table))
        for token in (await self._all(Table.TOKENS)).values():
            state.tokens.put(token)
        while True:
            try:
                recovery.on_new_term(state, clock.now(), workers)
            except NotInMemory as missing:
                await self.recall(state, missing.keys)
            else:
                return state

    async def seal_records(self, purge: Callable[[], Awaitable[bool]]) -> None:
        """Seals every record with the first key, once for each set of keys. Call it before load().

        `purge` removes their earlier versions, and those of removed jobs, from etcd.
        """
        key = self.key_names.key(Table.CLUSTER, "")
        ids = self.keyring.ids
        pairs = (await self.etcd.range(key)).kvs
        cluster = ClusterRecord.FromString(pairs[0].value if pairs else b"")
        if not ids and cluster.sealed_with:  # This term's variables will be in plain text.
            cluster.ClearField("sealed_with")
            await self.write_raw([(key, cluster)])
        if not (ids and pairs) or cluster.sealed_with == ids:
            return
        stale = []
        for table in (Table.SUBMISSIONS, Table.SECRETS, Table.RECEIVERS):
            prefix = self.key_names.table(table)
            async for pair in self.etcd.scan(prefix, end_of(prefix)):
                record: Any = RECORDS[table].FromString(pair.value)
                if record.sealed.key_id != ids[0] and has_plain_values(self.keyring.open(record)):
                    stale.append((pair.key, record))
        await self.write_raw(stale)
        if await purge():
            cluster.sealed_with[:] = ids
            await self.write_raw([(key, cluster)])

    async def recall(self, state: State, keys: list[Key]) -> None:
        """Reads records that are not in memory. A job that is not there has finished."""
        wanted = {self._recalled_at(*key): key for key in keys}
        async for pair in self._read(sorted(k for k in wanted if not self.requests.rules_out(k))):
            if key := wanted.pop(pair.key, None):
                state.remember(key, self._decode(key[0], pair.value))
                if key[0] is Table.JOBS:
                    self._stored[int(key[1])] = pair.mod_revision, True
        for key in wanted.values():
            state.remember(key, None)

    async def finished_jobs(self, span: range) -> AsyncIterator[JobRecord]:
        start, end = (
            self.key_names.job(span.start, finished=True),
            self.key_names.job(span.stop, finished=True),
        )
        async for pair in self.etcd.scan(start, end):
            yield self._decode(Table.JOBS, pair.value)

    async def removed_jobs(self, span: range) -> AsyncIterator[JobRecord]:
        """What the ledger keeps of these jobs."""
        start, end = (self.key_names.key(Table.LEDGER, each) for each in (span.start, span.stop))
        async for pair in self.etcd.scan(start, end):
            yield self._decode(Table.LEDGER, pair.value)

    async def departed_nodes(self, after: str, most: int) -> dict[str, Node]:
        """The nodes that departed after the one with this key, by their keys."""
        table = self.key_names.table(Table.NODES)
        start = self.key_names.key(Table.NODES, after)
        pairs = (await self.etcd.range(start + b"\0", end_of(table), limit=most)).kvs
        return {pair.key[len(table) :].decode(): Node.FromString(pair.value) for pair in pairs}

    async def has_jobs(self, span: range) -> bool:
        reads = [
            ops.get(
                self.key_names.job(span.start, finished=done),
                self.key_names.job(span.stop, finished=done),
                limit=1,
            )
            for done in (False, True)
        ]
        answer = await self.etcd.txn([], reads, [])
        return any(response.response_range.kvs for response in answer.responses)

    async def commit(self, state: State, changes: Changes) -> None:
        for transaction in _packed(self._steps(state, changes)):
            revision = await self.leadership.commit(transaction.compares, transaction.writes)
            for job_id, finished in transaction.jobs:
                self._stored[job_id] = revision, finished

    async def write_raw(self, records: list[tuple[bytes, Any]]) -> None:
        """Writes records by their etcd keys, in order, without touching the state in memory."""
        steps = [_Transaction() for _ in records]
        for step, (key, record) in zip(steps, records, strict=True):
            step.write(key, self.keyring.seal(record))
        steps.append(
            _Transaction(writes=[ops.delete(self.key_names.blocks, end_of(self.key_names.blocks))])
        )
        for transaction in _packed([_Transaction(writes=[self._mark_format()]), *steps]):
            await self.leadership.commit([], transaction.writes)

    def evict(self, state: State) -> None:
        for table, name in state.evict():
            if table is Table.JOBS:
                self._stored.pop(int(name), None)

    def _mark_format(self) -> Any:
        return ops.put(self.key_names.format, b"%d" % migrate.FORMAT)

    def _decode(self, table: Table, value: bytes) -> Any:
        record = RECORDS[table].FromString(value)
        if isinstance(record, JobRecord):
            return migrate.job(record, self._nodes)
        if isinstance(record, PoolRecord):
            return migrate.pool(record)
        return self.keyring.open(record)

    def _recalled_at(self, table: Table, name: int | str) -> bytes:
        if table is Table.JOBS:
            return self.key_names.job(int(name), finished=True)
        return self.key_names.key(table, name)

    async def _all(self, table: Table) -> dict[str, Any]:
        prefix = self.key_names.table(table)
        return {
            pair.key[len(prefix) :].decode(): self._decode(table, pair.value)
            async for pair in self.etcd.scan(prefix, end_of(prefix))
        }

    async def _read(self, keys: list[bytes]) -> AsyncIterator[Any]:
        """The pairs at these sorted keys, perhaps with others that lie between them."""
        while keys:
            run = keys[: ops.PAGE]
            first, last = (key.rpartition(b"/") for key in (run[0], run[-1]))
            numbered = first[0] == last[0] and len(last[2]) == 12
            if len(run) > MAX_OPS and numbered and int(last[2]) - int(first[2]) < 2 * len(run):
                async for pair in self.etcd.scan(run[0], run[-1] + b"\0"):
                    yield pair
            else:
                run = run[:MAX_OPS]
                answer = await self.etcd.txn([], [ops.get(key) for key in run], [])
                for response in answer.responses:
                    for pair in response.response_range.kvs:
                        yield pair
            keys = keys[len(run) :]

    def _steps(self, state: State, changes: Changes) -> Iterator[_Transaction]:
        """The writes, in groups that must not be torn apart."""
        names: dict[Table, dict[int | str, None]] = {table: {} for table in Table}
        for table, name in changes.records:
            names[table][name] = None
        for table in (*_ORDER, *_ORDER_LAST):
            for name in names[table]:
                step = _Transaction()
                if table is not Table.JOBS:
                    record = self.keyring.seal(state.record(table, name))
                    step.write(self.key_names.key(table, name), record)
                    if table is Table.LEDGER:
                        step.write(self.key_names.block_of(int(name)), None)
                else:
                    self._write_job(step, int(name), state.jobs.get(int(name)))
                    # A removal is one step, so that no data is orphaned and no usage forgotten.
                    for other in (Table.TRASH, Table.LEDGER):
                        if names[other].pop(name, 0) is None:
                            step.write(self.key_names.key(other, name), state.record(other, name))
                yield step
        # Jobs above the cluster's last job id are deleted at the next start, so a submit takes effect
        # only with that record. Its request id must be written in the same transaction.
        last = _Transaction()
        for name in names[Table.REQUESTS]:
            self.requests.add(self.key_names.key(Table.REQUESTS, name))
        for table in (Table.REQUESTS, Table.CLUSTER):
            for name in names[table]:
                step = _Transaction() if state.record(table, name) is None else last
                step.write(self.key_names.key(table, name), state.record(table, name))
                if step is not last:
                    yield step
        yield last

    def _write_job(self, step: _Transaction, job_id: int, job: JobRecord | None) -> None:
        revision, was_finished = self._stored.get(job_id, (0, False))
        finished = was_finished if job is None else job.state in FINAL
        old_key = self.key_names.job(job_id, finished=was_finished)
        step.compares.append(ops.has_revision(old_key, revision))
        if revision and finished != was_finished:
            step.write(old_key, None)
        step.write(self.key_names.job(job_id, finished=finished), job)
        if finished or was_finished:
            step.write(self.key_names.block_of(job_id), None)
        step.jobs.append((job_id, finished))
