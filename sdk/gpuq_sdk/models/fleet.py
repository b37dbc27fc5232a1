"""The cluster, with its workers, tokens and secrets."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from gpuq_sdk.models.wire import OpenEnum, name_of, optional, time_of
from gpuq_sdk.v1 import fleet_pb2, job_service_pb2


class WorkerState(OpenEnum):
    """What a worker is doing, or why it takes no job."""

    IDLE = "IDLE"
    BUSY = "BUSY"
    OCCUPIED = "OCCUPIED"
    DRAINING = "DRAINING"
    DRAINED = "DRAINED"
    UNHEALTHY = "UNHEALTHY"
    LOST = "LOST"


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
    cuda_version: str | None = None
    """The newest that its driver supports."""
    compute_capability: float | None = None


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
        info = worker.info
        readings = worker.readings
        measured = (
            optional(readings, n) for n in ("memory_used_bytes", "utilization", "temperature")
        )
        card = info.gpu
        gpu = Gpu(card.index, card.uuid, card.model, card.memory_bytes, *measured)
        gpu = replace(
            gpu,
            cuda_version=card.cuda_version or None,
            compute_capability=card.compute_capability or None,
        )
        return cls(
            name=info.name,
            node=info.node,
            state=WorkerState(name_of(fleet_pb2.WorkerState, worker.state, "WORKER_STATE_") or ""),
            message=worker.message,
            job=worker.job_id or None,
            classes=list(info.classes),
            heartbeat_at=time_of(worker, "heartbeat_at"),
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
        role = (name_of(fleet_pb2.Role, token.role, "ROLE_") or "").lower()
        return cls(token.name, role, time_of(token, "created_at"), time_of(token, "expires_at"))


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


@dataclass(frozen=True)
class Secret:
    """A stored secret, without its value."""

    name: str
    set_at: datetime
    locked: bool
    """The coordinator lacks the key that it was stored under."""

    @classmethod
    def of(cls, secret: job_service_pb2.StoredSecret) -> "Secret":
        return cls(secret.name, secret.set_at.ToDatetime(UTC), secret.locked)


@dataclass(frozen=True)
class Receiver:
    """Where a user's notifications go. Its URL is never shown."""

    id: int
    shown: str
    events: list[str]
    """Empty for all of them."""
    waiting: int
    dropped: int
    """How many messages it has missed, since too many were waiting."""
    trouble: str
    """Why the last try to reach it failed, if it did."""

    @classmethod
    def of(cls, each: job_service_pb2.Receiver) -> "Receiver":
        return cls(each.id, each.shown, list(each.events), each.waiting, each.dropped, each.trouble)
