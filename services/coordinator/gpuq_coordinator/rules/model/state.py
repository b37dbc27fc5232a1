"""All that the leader knows, and the bookkeeping between its memory and etcd."""

from collections.abc import Iterable
from typing import Any, ClassVar

from gpuq_coordinator.rules.model.changes import Changes, Measure
from gpuq_coordinator.rules.model.lanes import Lanes
from gpuq_coordinator.rules.model.records import FINAL, Key, NotInMemory, Settings, Table
from gpuq_coordinator.rules.model.supplier import Supplier, Terms
from gpuq_coordinator.rules.model.tables.downloads import DownloadTable
from gpuq_coordinator.rules.model.tables.folders import Folders
from gpuq_coordinator.rules.model.tables.inputs import InputTable
from gpuq_coordinator.rules.model.tables.jobs import JobTable, Submission
from gpuq_coordinator.rules.model.tables.kept import KeptTable
from gpuq_coordinator.rules.model.tables.queue import QueueTable
from gpuq_coordinator.rules.model.tables.runs import RunTable
from gpuq_coordinator.rules.model.tables.tokens import TokenTable
from gpuq_coordinator.rules.model.tables.workers import WorkerTable
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1.fleet_pb2 import ROLE_ADMIN, Node
from gpuq_sdk.v1.job_pb2 import JobSpec
from gpuq_sdk.v1.records_pb2 import (
    ClusterRecord,
    ExportRecord,
    JobRecord,
    NoticeRecord,
    RequestRecord,
    SecretRecord,
    TargetRecord,
    TrashRecord,
)


class State:
    """The tables of one term.

    Finished jobs, their submissions and request ids are read from etcd when a rule asks for them,
    and leave memory after the next commit. All other records stay.
    """

    PLAIN_TABLES: ClassVar[tuple[Table, ...]] = (
        *(Table.TARGETS, Table.SECRETS, Table.EXPORTS),
        *(Table.RECEIVERS, Table.OUTBOX),
    )
    """The tables that are always in memory, by their names in etcd and with no index."""

    def __init__(self, settings: Settings, cluster: ClusterRecord) -> None:
        self.settings = settings
        self.supplier = Supplier()
        self.changes = Changes()
        self.evictable: set[Key] = set()
        """The records that may leave memory after the next commit."""
        self._absent: set[Key] = set()
        """The records that etcd was asked for since the last commit, and does not have."""

        # Each of these has a table in etcd, of the same name.
        self.cluster = cluster
        self.jobs = JobTable(self.evictable)
        self.submissions: dict[int, Submission] = {}
        self.requests: dict[str, RequestRecord] = {}
        self.inputs = InputTable()
        self.trash: dict[int, TrashRecord] = {}
        self.targets: dict[str, TargetRecord] = {}
        self.tokens = TokenTable()
        self.secrets: dict[str, SecretRecord] = {}
        """By the user, a slash and the name."""
        self.exports: dict[str, ExportRecord] = {}
        """By the job's id in decimal."""
        self.receivers = Folders[SecretRecord]()
        """By the user, a slash and the name."""
        self.outbox = Folders[NoticeRecord]()
        """By the receiver's key, a slash and the message's id."""
        self.nodes: dict[str, Node] = {}
        """The nodes that have departed since the last commit. Rules never read them."""
        self.ledger: dict[int, JobRecord] = {}
        """What the jobs that were removed since the last commit have used. Rules never read it."""
        self.lanes = Lanes()
        self.workers = WorkerTable(settings, self.targets, self.lanes, self.dispatch, self._terms)

        # These exist only in memory, as the lanes do.
        self.queue = QueueTable(self.lanes, self.workers)
        self.runs = RunTable(self.lanes, self.workers, self.queue)
        self.kept = KeptTable(self.dispatch)
        self.downloads = DownloadTable()
        self.ticked_at = 0.0
        self.last_notice = 0
        self.blackout = False
        """Most remote nodes have fallen silent together, and none has returned yet."""

    @property
    def is_restored(self) -> bool:
        """The cluster came from a backup, and the one that made the backup may still be running."""
        return self.cluster.HasField("restored_last_job_id")

    def is_admin(self, user: str) -> bool:
        return user in self.tokens and self.tokens[user].token.role == ROLE_ADMIN

    def _terms(self, token: str) -> Terms:
        return self.supplier.terms(token)

    def job(self, job_id: int) -> JobRecord:
        """Any job that exists, finished or not."""
        if not 0 < job_id <= self.cluster.last_job_id:
            raise NotFoundError(f"there is no job {job_id}; `gpuqctl status --all` lists the jobs")
        self.recall(Table.JOBS, [job_id])
        if job_id not in self.jobs:
            raise NotFoundError(f"job {job_id} has been removed")
        return self.jobs[job_id]

    def submission(self, job: JobRecord) -> Submission:
        if job.submission_id not in self.submissions:
            self.recall(Table.SUBMISSIONS, [job.submission_id])
        return self.submissions[job.submission_id]

    def spec(self, job: JobRecord) -> JobSpec:
        """The job's spec as it was submitted, without the job's own parameters and updates."""
        return self.submission(job).record.spec

    def touch(self, table: Table, key: int | str = "") -> None:
        """Marks a record as changed, so that the next commit writes it."""
        self.changes.records[table, key] = None

    def save(self, job: JobRecord) -> None:
        self.touch(Table.JOBS, job.id)

    def delete(self, table: Table, key: int | str) -> None:
        self.table(table).pop(key, None)
        self._absent.add((table, key))
        self.touch(table, key)

    def dispatch(self, worker_name: str) -> None:
        """After the next commit, this worker is sent its assignments."""
        self.changes.dispatch.add(worker_name)

    def measure(self, what: Measure, amount: float = 1, label: str = "") -> None:
        self.changes.measured.append((what, amount, label))

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes

    def record(self, table: Table, key: int | str) -> Any:
        """The record as etcd should have it, or None if etcd should have none."""
        if table is Table.CLUSTER:
            return self.cluster
        found = self.table(table).get(key)
        return found.record if isinstance(found, Submission | Worker) else found

    def recall(self, table: Table, keys: Iterable[int | str]) -> None:
        """Raises NotInMemory unless each of these records is in memory, or is known not to exist."""
        present = self.table(table)
        missing = [(table, k) for k in keys if k not in present and (table, k) not in self._absent]
        if missing:
            raise NotInMemory(list(dict.fromkeys(missing)))

    def remember(self, key: Key, record: Any) -> None:
        """Stores a record that was read from etcd. `record` is None if etcd does not have it."""
        table, name = key
        self.evictable.add(key)
        if record is None:
            self._absent.add(key)
        elif table is Table.SUBMISSIONS:
            self.submissions[int(name)] = Submission(record)
        else:
            self.table(table)[name] = record

    def evict(self) -> list[Key]:
        """Drops from memory what only etcd needs to keep. Call it only after a commit."""
        gone = [key for key in self.evictable if not self._is_wanted(*key)]
        for table, name in gone:
            self.table(table).pop(name, None)
        self.evictable.clear()
        self._absent.clear()
        return gone

    def _is_wanted(self, table: Table, key: Any) -> bool:
        if table is Table.JOBS and key in self.jobs:
            return self.jobs[key].state not in FINAL or self.jobs.is_needed(key)
        if table is Table.SUBMISSIONS and key in self.submissions:
            return bool(self.submissions[key].unfinished)
        return False

    def table(self, table: Table) -> dict[Any, Any]:
        found: dict[Any, Any] = getattr(self, table.value)
        return found
