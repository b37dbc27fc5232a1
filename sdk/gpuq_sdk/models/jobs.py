"""What the client returns. `to_json` gives each as `gpuqctl --json` prints it."""

import codecs
import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self

from gpuq_sdk.contract.members import members_of
from gpuq_sdk.contract.options import set_in
from gpuq_sdk.contract.units import plural
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.job_service_pb2 import ReadLogResponse


class _OpenEnum(StrEnum):
    """An enum that keeps a newer coordinator's unknown value as its number, in a string."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not (isinstance(value, str) and value.isdigit()):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = value
        return unknown


class JobState(_OpenEnum):
    """Where a job is in its life. Only a retry takes it out of a final state."""

    QUEUED = "QUEUED"
    PENDING_REVIEW = "PENDING_REVIEW"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def final(self) -> bool:
        return self in (JobState.COMPLETED, JobState.FAILED, JobState.CANCELLED)


class Outcome(_OpenEnum):
    """How an attempt ended."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED_OUT"
    CANCELLED = "CANCELLED"
    LOST = "LOST"
    INTERRUPTED = "INTERRUPTED"
    REJECTED = "REJECTED"


class WorkerState(_OpenEnum):
    """What a worker is doing, or why it takes no job."""

    IDLE = "IDLE"
    BUSY = "BUSY"
    OCCUPIED = "OCCUPIED"
    DRAINING = "DRAINING"
    DRAINED = "DRAINED"
    UNHEALTHY = "UNHEALTHY"
    LOST = "LOST"


@dataclass(frozen=True)
class Member:
    """The workers that an attempt has on one node."""

    rank: int
    worker: str
    partners: list[str]


@dataclass(frozen=True)
class Attempt:
    """One run of a job. `worker` and `partners` are those of rank 0."""

    number: int
    worker: str
    partners: list[str]
    outcome: Outcome | None
    exit_code: int | None
    signal: int | None
    message: str
    refused_writes: int
    started_at: datetime | None
    finished_at: datetime | None
    last_output_at: datetime | None = None
    entered_by: dict[str, int] = field(default_factory=dict)
    """How often each user has connected with exec, forward or ssh."""
    members: list[Member] = field(default_factory=list)
    first_rank: int | None = None
    """Of an attempt on several nodes that did not complete, the rank that went first."""
    lost_seconds: float = 0
    """The time from `unsaved_since` until it gave up its GPUs, and the next attempt's preparation."""
    unsaved_since: datetime | None = None
    """Its work from then on was not kept. It is set only if the attempt was lost or requeued."""
    waited_seconds: float = 0
    """How long the job then had no GPU. It is 0 until that wait is over."""
    gpu_seconds: float = 0
    cost: float = 0
    """In dollars. This and `gpu_seconds` are 0 until the attempt has ended."""
    shares: list[pb.Share] = field(default_factory=list, repr=False, metadata={"json": False})
    """What it held on each node."""

    @property
    def ending(self) -> str:
        """How it ended, such as "FAILED, rc=1" or "LOST: node2-gpu0 was silent for 15s"."""
        text = f"{self.outcome or 'open'}"
        if self.exit_code is not None:
            text += f", rc={self.exit_code}"
        if self.signal and "signal" not in self.message:
            text += f" (signal {self.signal})"
        if self.message:
            text += f": {self.message}"
        if self.first_rank is not None:
            text += f"; rank {self.first_rank} went first"
        if self.refused_writes:
            text += f"; {plural(self.refused_writes, 'late write')} refused"
        return text

    @classmethod
    def of(cls, attempt: pb.Attempt) -> "Attempt":
        outcome = _name(pb.Outcome, attempt.outcome, "OUTCOME_")
        return cls(
            number=attempt.number,
            worker=attempt.worker,
            partners=list(attempt.partners),
            outcome=Outcome(outcome) if outcome else None,
            exit_code=_optional(attempt, "exit_code"),
            signal=attempt.signal or None,
            message=attempt.message,
            refused_writes=attempt.refused_writes,
            started_at=_time(attempt, "started_at"),
            finished_at=_time(attempt, "finished_at"),
            last_output_at=_time(attempt, "last_output_at"),
            entered_by=dict(sorted(attempt.entered_by.items())),
            members=[
                Member(rank, each.worker, list(each.partners))
                for rank, each in enumerate(members_of(attempt))
            ],
            first_rank=_optional(attempt, "first_rank"),
            lost_seconds=round(attempt.lost_seconds, 3),
            unsaved_since=_time(attempt, "unsaved_since"),
            waited_seconds=round(attempt.waited_seconds, 3),
            shares=list(attempt.shares),
            gpu_seconds=round(sum(each.gpus * each.seconds for each in attempt.shares), 3),
            cost=sum(each.price * each.seconds for each in attempt.shares) / 3600,
        )


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint or a result."""

    attempt: int
    created_at: datetime | None
    files: int
    bytes: int
    uploaded_bytes: int
    open_files: int
    damaged: bool
    number: int | None = None
    """A checkpoint's number in its job, for `fetch` and `retry`."""
    unread: bool = False
    """Whether an attempt started from this checkpoint but never read it. If so, it is kept."""

    @classmethod
    def of(cls, each: pb.Snapshot) -> "Snapshot":
        created_at = _time(each, "created_at")
        sizes = (each.files, each.bytes, each.uploaded_bytes, each.open_files)
        return cls(each.attempt, created_at, *sizes, each.damaged, each.number or None, each.unread)


@dataclass(frozen=True)
class Job:
    """A job as it was at one moment."""

    id: int
    name: str
    user: str
    params: dict[str, str]
    state: JobState
    reason: str | None
    message: str
    worker: str | None
    """Where it runs, or where it ended."""
    attempt: int | None
    exit_code: int | None
    submitted_at: datetime | None
    started_at: datetime | None
    """When its first attempt began."""
    finished_at: datetime | None
    attempts: list[Attempt]
    checkpoint: Snapshot | None
    """The checkpoint that the job would resume from."""
    checkpoints: list[Snapshot]
    result: Snapshot | None
    notes: list[str]
    spec: pb.JobSpec | None = field(default=None, metadata={"json": False})
    """Only Client.get, Client.reviews, dry runs, and Client.jobs with `with_specs` fill this in."""
    last_output_at: datetime | None = None
    """When its last attempt last printed."""
    command: list[str] | None = None
    """The command, starting with the script's name if there is one.

    This field, `git_commit` and `options` are set only when `spec` is.
    """
    git_commit: str | None = None
    options: dict[str, Any] | None = None
    """The options that are set, by their names in the SDK. Secrets have no values."""
    kept_until: datetime | None = None
    """Until when a failed job's folder is open to exec. Only Client.get and Client.watch tell."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last value of each metric."""
    shared: bool = False
    """Every user may read its files and its log."""
    redacted: bool = False
    """It is another user's, so this has only what every user may see."""
    stored_bytes: int = 0
    """What its checkpoints and its result take in the store."""
    has_unstored_files: bool = False
    """Its node has files that could not be stored. Only Client.get and Client.watch tell."""
    result_is_unstored: bool = False
    """Its result is among those files, so a fetch brings it from the node."""

    @classmethod
    def of(cls, job: pb.Job) -> "Job":
        state = JobState(_name(pb.JobState, job.state, "JOB_STATE_") or "0")
        attempts = [Attempt.of(attempt) for attempt in job.attempts]
        checkpoints = [Snapshot.of(checkpoint) for checkpoint in job.checkpoints]
        last = attempts[-1] if attempts and state is not JobState.QUEUED else None
        spec = _optional(job, "spec")
        return cls(
            id=job.id,
            name=job.name,
            user=job.user,
            params=dict(sorted(job.params.items())),
            state=state,
            reason=_name(pb.Reason, job.reason, "REASON_"),
            message=job.message,
            worker=last.worker if last else None,
            attempt=len(attempts) or None,
            exit_code=last.exit_code if last else None,
            submitted_at=_time(job, "submitted_at"),
            started_at=attempts[0].started_at if attempts else None,
            finished_at=_time(job, "finished_at"),
            attempts=attempts,
            checkpoint=next((each for each in checkpoints if not each.damaged), None),
            checkpoints=checkpoints,
            result=Snapshot.of(job.result) if job.HasField("result") else None,
            notes=list(job.notes),
            spec=spec,
            last_output_at=attempts[-1].last_output_at if attempts else None,
            command=command_of(spec) if spec and not job.redacted else None,
            git_commit=job.spec.git_commit or None,
            options=set_in(spec) if spec else None,
            kept_until=_time(job, "kept_until"),
            metrics=dict(sorted(job.metrics.items())),
            shared=job.shared,
            redacted=job.redacted,
            stored_bytes=job.stored_bytes,
            result_is_unstored=job.result_is_unstored,
            has_unstored_files=bool(job.unstored_ranks),
        )


@dataclass(frozen=True)
class LogPart:
    """Some of a job's output, or the start or the end of one of its attempts."""

    attempt: int
    data: bytes = b""
    began: Attempt | None = None
    ended: Attempt | None = None

    def mark(self, rank: int = 0) -> str:
        """The start or the end of the attempt in words, or "" if this part is output."""
        if self.began:
            return f"attempt {self.attempt} began on {self.began.members[rank].worker}"
        if not self.ended:
            return ""
        gap = "; its last lines may be missing" if self.ended.outcome is Outcome.LOST else ""
        return f"attempt {self.attempt} ended: {self.ended.ending}{gap}"

    @classmethod
    def of(cls, part: ReadLogResponse) -> "LogPart":
        marks = (
            Attempt.of(each) if each else None
            for each in (_optional(part, "began"), _optional(part, "ended"))
        )
        return cls(part.attempt, part.data, *marks)


class LogLines:
    """A log as lines of JSON. A character that is split between two parts stays whole."""

    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def encode(self, part: LogPart) -> str:
        text = self._decoder.decode(part.data, final=part.ended is not None)
        marks = {"began": to_json(part.began), "ended": to_json(part.ended)}
        return (
            json.dumps({"attempt": part.attempt, "text": text, **marks, "job": self._job_id}) + "\n"
        )


@dataclass(frozen=True)
class Gpu:
    """A worker's GPU, with its last readings."""

    index: int
    uuid: str
    model: str
    memory_bytes: int
    memory_used_bytes: int | None
    utilization: int | None
    temperature: int | None


@dataclass(frozen=True)
class Worker:
    """A worker, with the readings of its node."""

    name: str
    node: str
    state: WorkerState
    message: str
    job: int | None
    classes: list[str]
    heartbeat_at: datetime | None
    gpu: Gpu | None
    pid: int
    pinned_jobs: int
    node_pinned_jobs: int
    ram_bytes: int
    disk_free_bytes: int
    shm_free_bytes: int
    uptime_seconds: int
    version: str = ""
    price: float | None = None
    """Dollars for each GPU-hour."""
    upgrade: str | None = None
    """What an upgrade is waiting for, or why it has failed."""
    upgrade_failed: bool = False
    container_runtime: str | None = None
    """Which of podman and docker runs its jobs that have an image."""
    image: str | None = None
    """The image that the node itself runs in."""
    network: str | None = None
    peer_address: str | None = None
    has_left: bool = False
    """It is LOST because it shut down in good order, and not because it fell silent."""
    confines: list[str] = field(default_factory=list)
    """What it keeps from the job of a user who is no admin."""
    admins_only: bool = False

    @classmethod
    def of(cls, worker: fleet_pb2.Worker) -> "Worker":
        info, readings, card = worker.info, worker.readings, worker.info.gpu
        measured = (
            _optional(readings, n) for n in ("memory_used_bytes", "utilization", "temperature")
        )
        gpu = Gpu(card.index, card.uuid, card.model, card.memory_bytes, *measured)
        return cls(
            name=info.name,
            node=info.node,
            state=WorkerState(_name(fleet_pb2.WorkerState, worker.state, "WORKER_STATE_") or ""),
            message=worker.message,
            job=worker.job_id or None,
            classes=list(info.classes),
            heartbeat_at=_time(worker, "heartbeat_at"),
            gpu=gpu if info.HasField("gpu") else None,
            pid=info.pid,
            pinned_jobs=worker.pinned_jobs,
            node_pinned_jobs=worker.node_pinned_jobs,
            ram_bytes=info.ram_bytes,
            disk_free_bytes=readings.disk_free_bytes,
            shm_free_bytes=readings.shm_free_bytes,
            uptime_seconds=readings.uptime_seconds,
            version=info.version,
            price=info.price or None,
            upgrade=worker.upgrade.message or None,
            upgrade_failed=worker.upgrade.failed,
            container_runtime=info.container_runtime or None,
            image=info.image or None,
            network=info.network or None,
            peer_address=info.peer_address or None,
            has_left=worker.has_left,
            confines=list(info.confines),
            admins_only=info.admins_only,
        )


@dataclass(frozen=True)
class Token:
    """A token, without its secret."""

    name: str
    role: str
    created_at: datetime | None
    expires_at: datetime | None

    @classmethod
    def of(cls, token: fleet_pb2.Token) -> "Token":
        role = (_name(fleet_pb2.Role, token.role, "ROLE_") or "").lower()
        return cls(token.name, role, _time(token, "created_at"), _time(token, "expires_at"))


@dataclass(frozen=True)
class Cluster:
    """The cluster at a glance."""

    id: str
    version: str
    caller: Token
    queued_jobs: int
    jobs_in_review: int
    running_jobs: int
    worker_ttl: float


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    subject: str
    detail: str
    remedy: str | None = None
    """None if all is well."""


def command_of(spec: pb.JobSpec) -> list[str]:
    return [spec.script.name, *spec.command] if spec.HasField("script") else list(spec.command)


def to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [to_json(each) for each in value]
    if isinstance(value, dict):
        return {name: to_json(each) for name, each in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has neither NaN nor infinity.
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if is_dataclass(value):
        shown = (each.name for each in fields(value) if each.metadata.get("json", True))
        return {name: to_json(getattr(value, name)) for name in shown}
    return value


def _name(enum: Any, number: int, prefix: str) -> str | None:
    """Returns an enum value's name, its number as text if it is unknown, or None for 0."""
    value = enum.DESCRIPTOR.values_by_number.get(number)
    return (value.name.removeprefix(prefix) if value else str(number)) if number else None


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _time(message: Any, name: str) -> datetime | None:
    stamp = _optional(message, name)
    return None if stamp is None else datetime.fromtimestamp(stamp.seconds + stamp.nanos / 1e9, UTC)
