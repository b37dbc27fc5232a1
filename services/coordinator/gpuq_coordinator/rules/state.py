"""What the coordinator knows: the records, the indexes over them, and what has changed."""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp
from sortedcontainers import SortedList

from gpuq_coordinator.rules.lanes import Kind, Lane, Lanes, Needs
from gpuq_coordinator.rules.sweeps import Throttle
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.fleet_pb2 import Readings
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.records_pb2 import (
    ClusterRecord,
    InputRecord,
    JobRecord,
    RequestRecord,
    SubmissionRecord,
    TargetRecord,
    TokenRecord,
    TrashRecord,
    WorkerRecord,
)
from gpuq_sdk.v1.worker_service_pb2 import PHASE_UNSPECIFIED, Phase

FINAL = frozenset({pb.JOB_STATE_COMPLETED, pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED})
OPEN = frozenset({pb.JOB_STATE_RUNNING, pb.JOB_STATE_PENDING_REVIEW})


class Table(Enum):
    JOBS = "jobs"
    SUBMISSIONS = "submissions"
    REQUESTS = "requests"
    INPUTS = "inputs"
    TRASH = "trash"
    WORKERS = "workers"
    TARGETS = "targets"
    TOKENS = "tokens"
    CLUSTER = "cluster"


Key = tuple[Table, int | str]


class NotInMemory(Exception):
    """The rule needs records that only etcd has. The engine reads them and runs it again."""

    def __init__(self, keys: list[Key]) -> None:
        self.keys = keys


@dataclass(frozen=True)
class Settings:
    worker_ttl: float = 15
    upload_timeout: float = 600


@dataclass(frozen=True)
class Caller:
    name: str
    admin: bool = False


@dataclass(eq=False, slots=True)
class Submission:
    record: SubmissionRecord
    unfinished: set[int] = field(default_factory=set)
    pending: set[int] = field(default_factory=set)
    """Its after, after_any and input jobs that have not ended as required."""
    broken_by: int = 0
    """One of them that can no longer succeed."""
    running: int = 0
    throttle: Throttle | None = None
    """Its ready jobs, if it has a --max-parallel."""
    upload_progress_at: float = 0


@dataclass(eq=False, slots=True)
class Worker:
    record: WorkerRecord
    name: str
    node: str
    kind: Kind
    connected: bool = False
    drained: bool = False
    lease_alive: bool = False
    heard_at: float = 0
    spared_until: float = 0
    patience: float = 0
    """The least silence that has any consequence."""
    holding: set[int] = field(default_factory=set)
    """Jobs whose open attempt is here, including those that only upload."""
    using: set[int] = field(default_factory=set)
    """Those of them that have the GPU."""
    orphans: set[int] = field(default_factory=set)
    """Jobs that were requeued because it went silent."""
    claimed_by: Lane | None = None
    next_job: int = 0
    """The queued job whose inputs it may fetch while it is busy."""
    # Observed: what it last reported.
    sequence: int = -1
    reported: set[tuple[int, int]] = field(default_factory=set)
    clearing: bool = False
    """A fenced-off attempt still has processes there."""
    unhealthy: str = ""
    occupied: str = ""
    leaving: bool = False
    readings: Readings = field(default_factory=Readings)
    cached: frozenset[bytes] = frozenset()

    quick_failures: dict[int, str] = field(default_factory=dict)
    """The programs of the jobs that it failed in a row, by job."""
    good_program: str = ""
    aside_until: float = 0
    aside_count: int = 0
    aside_message: str = ""

    @property
    def lost(self) -> bool:
        return self.record.lost_at > 0

    @property
    def usable(self) -> bool:
        """It would take a job if it were free."""
        trouble = self.unhealthy or self.occupied or self.leaving or self.aside_until
        return self.connected and not (self.drained or trouble)

    def suits(self, needs: Needs) -> bool:
        """It meets the needs that do not change from moment to moment, the pin aside."""
        return needs.met_by(self.kind) and self.name not in needs.rejected_by

    def fits(self, needs: Needs) -> bool:
        return self.suits(needs) and self.readings.disk_free_bytes >= needs.disk


@dataclass(slots=True)
class Run:
    """What is known of an open attempt beyond its record. Its worker reports it all again."""

    workers: list[Worker]
    phase: Phase.ValueType = PHASE_UNSPECIFIED
    released: bool = False
    trouble: str = ""
    """What keeps its saves from being stored."""
    has_saved: bool = False
    borrowed_from: int = 0
    borrowed: list[Snapshot] = field(default_factory=list)
    """That job's checkpoints, which stay in the store until this attempt has restored one."""
    warnings: tuple[str, ...] = ()
    last_output_at: float = 0
    sent_at: float = 0
    """When it was dispatched, until its worker reports that it has started."""


class Measure(Enum):
    """What the metrics count or time."""

    WAIT = auto()
    DISPATCH = auto()
    JOB_ENDED = auto()
    REQUEUE = auto()
    REFUSAL = auto()
    CHECKPOINT = auto()
    UPLOADED_BYTES = auto()
    COMMIT = auto()


@dataclass
class Changes:
    records: dict[Key, None] = field(default_factory=dict)
    """To write or delete, in the order in which they first changed."""
    dispatch: set[str] = field(default_factory=set)
    """Workers that must be sent their assignments."""
    hang_up: set[str] = field(default_factory=set)
    """Workers whose streams must be closed."""
    observed: set[int] = field(default_factory=set)
    """Jobs whose watchers must look again, although no record changed."""
    untidy_jobs: set[int] = field(default_factory=set)
    untidy_users: set[str] = field(default_factory=set)
    """Jobs and users whose areas of the store may hold garbage now."""
    measured: list[tuple[Measure, float, str]] = field(default_factory=list)
    """Each with its amount, and a label if its metric has one."""


class State:
    def __init__(self, settings: Settings, cluster: ClusterRecord) -> None:
        self.settings = settings
        self.cluster = cluster
        self.changes = Changes()

        self.jobs: dict[int, JobRecord] = {}
        """Unfinished jobs, the finished ones that they refer to, and those just recalled."""
        self.submissions: dict[int, Submission] = {}
        self.requests: dict[str, RequestRecord] = {}
        self.inputs: dict[str, InputRecord] = {}
        self.trash: dict[int, TrashRecord] = {}
        self.workers: dict[str, Worker] = {}
        self.targets: dict[str, TargetRecord] = {}
        self.tokens: dict[str, TokenRecord] = {}
        self.absent: set[Key] = set()
        self.passing: set[Key] = set()
        """Records that may leave memory after the next commit."""

        self.token_by_hash: dict[bytes, TokenRecord] = {}
        self.inputs_by_hint: dict[tuple[str, bytes], dict[str, None]] = {}
        """Inputs' ids by their user and hint, the one that was sent last at the end."""
        self.unfinished: SortedList[int] = SortedList()
        self.runs: dict[int, Run] = {}
        self.lanes = Lanes()
        self.lines: dict[str, SortedList[int]] = {}
        """Queued jobs by the target that they are pinned to, ready or not."""
        self.moved: set[int] = set()
        """Jobs that were pinned elsewhere while their open attempt stays where it is."""
        self.dependants: dict[int, set[int]] = {}
        """Submissions with unfinished jobs, by each job that their spec names."""
        self.successors: dict[int, set[int]] = {}
        """Unfinished jobs by their `previous`."""
        self.pauses: list[tuple[float, int]] = []
        """A heap of not_before times."""
        self.awaiting_upload: set[int] = set()
        self.in_review: set[int] = set()
        self.preemptible: dict[int, set[int]] = {}
        """Preemptible jobs that have a GPU, by priority."""
        self.gpus_in_use: Counter[str] = Counter()

        self.present: dict[Worker, None] = {}
        """All workers but those that are lost and have nothing left to wait for."""
        self.nodes: dict[str, list[Worker]] = {}
        self.kind_sizes: Counter[Kind] = Counter()
        self.idle: dict[Kind, dict[Worker, None]] = {}
        """Longest idle first. A kind with no idle worker has no entry."""
        self.woken: dict[Worker, None] = {}
        self.holders: dict[bytes, set[Worker]] = {}
        """Workers by the digests of the inputs that they have cached."""
        self.reservations: dict[str, Lane] = {}
        self.sent_ahead: dict[int, Worker] = {}
        """Ready jobs that are, or were, some worker's next_job."""
        self.ticked_at = 0.0
        self.blackout = False

    def touch(self, table: Table, key: int | str = "") -> None:
        self.changes.records[table, key] = None

    def save(self, job: JobRecord) -> None:
        self.changes.records[Table.JOBS, job.id] = None

    def use_features(self, names: Set[str]) -> None:
        """Notes that a record now depends on these, so that a release without them refuses to lead."""
        if added := names - set(self.cluster.features):
            self.cluster.features.extend(sorted(added))
            self.touch(Table.CLUSTER)

    def measure(self, what: Measure, amount: float = 1, label: str = "") -> None:
        self.changes.measured.append((what, amount, label))

    def record(self, table: Table, key: int | str) -> Any:
        """The record as it should be stored, or None if it should not be."""
        if table is Table.CLUSTER:
            return self.cluster
        found = getattr(self, table.value).get(key)
        return found.record if isinstance(found, Submission | Worker) else found

    def recall(self, table: Table, keys: Iterable[int | str]) -> None:
        """Makes sure that these jobs, submissions or requests are in memory if they exist."""
        present = getattr(self, table.value)
        missing = [(table, k) for k in keys if k not in present and (table, k) not in self.absent]
        if missing:
            raise NotInMemory(list(dict.fromkeys(missing)))

    def remember(self, key: Key, record: Any) -> None:
        """Takes what etcd has for a key that was recalled."""
        table, name = key
        self.passing.add(key)
        if record is None:
            self.absent.add(key)
        else:
            value = Submission(record) if table is Table.SUBMISSIONS else record
            getattr(self, table.value)[name] = value

    def delete(self, table: Table, key: int | str) -> None:
        getattr(self, table.value).pop(key, None)
        self.absent.add((table, key))
        self.touch(table, key)

    def forget(self) -> list[Key]:
        """Drops from memory what only etcd needs to keep. Call it when nothing is uncommitted."""
        gone = [key for key in self.passing if not self._wanted(*key)]
        for table, name in gone:
            getattr(self, table.value).pop(name, None)
        self.passing.clear()
        self.absent.clear()
        return gone

    def _wanted(self, table: Table, key: Any) -> bool:
        if table is Table.JOBS:
            return key in self.jobs and (self.jobs[key].state not in FINAL or self.needed(key))
        if table is Table.SUBMISSIONS:
            return key in self.submissions and bool(self.submissions[key].unfinished)
        return False

    def index_input(self, stored: InputRecord) -> None:
        for hint in stored.hints:
            self.inputs_by_hint.setdefault((stored.user, hint), {})[stored.snapshot.id] = None

    def unindex_input(self, stored: InputRecord) -> None:
        for hint in stored.hints:
            del self.inputs_by_hint[stored.user, hint][stored.snapshot.id]
            if not self.inputs_by_hint[stored.user, hint]:
                del self.inputs_by_hint[stored.user, hint]

    def needed(self, job_id: int) -> bool:
        return job_id in self.dependants or job_id in self.successors

    def job(self, job_id: int) -> JobRecord:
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

    def spec(self, job: JobRecord) -> pb.JobSpec:
        return self.submission(job).record.spec

    def workers_of(self, target: str) -> list[Worker]:
        if target in self.workers:
            return [self.workers[target]]
        return self.nodes.get(target, [])

    def is_idle(self, worker: Worker) -> bool:
        return worker in self.idle.get(worker.kind, ())

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes


def set_time(timestamp: Timestamp, seconds: float) -> None:
    timestamp.seconds = int(seconds)
    timestamp.nanos = int(seconds % 1 * 1000) * 1_000_000


def seconds_of(timestamp: Timestamp) -> float:
    return timestamp.seconds + timestamp.nanos / 1e9
