"""The tables of stored records, and the small types that every rule uses."""

from dataclasses import dataclass
from enum import Enum

from google.protobuf.timestamp_pb2 import Timestamp

from gpuq_sdk.v1 import job_pb2 as pb

FINAL = frozenset({pb.JOB_STATE_COMPLETED, pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED})
OPEN = frozenset({pb.JOB_STATE_RUNNING, pb.JOB_STATE_PENDING_REVIEW})


class Table(Enum):
    """A kind of record in etcd. The value is its part of the key, and its attribute in State."""

    JOBS = "jobs"
    SUBMISSIONS = "submissions"
    REQUESTS = "requests"
    INPUTS = "inputs"
    TRASH = "trash"
    WORKERS = "workers"
    TARGETS = "targets"
    TOKENS = "tokens"
    SECRETS = "secrets"
    EXPORTS = "exports"
    RECEIVERS = "receivers"
    OUTBOX = "outbox"
    POOLS = "pools"
    RENTALS = "rentals"
    NODES = "nodes"
    LEDGER = "ledger"
    CLUSTER = "cluster"


Key = tuple[Table, int | str]


class NotInMemory(Exception):
    """The rule needs records that only etcd has. The engine reads them and runs it again."""

    def __init__(self, keys: list[Key]) -> None:
        self.keys = keys


@dataclass(frozen=True)
class Settings:
    """The coordinator's settings that the rules need."""

    worker_ttl: float = 15
    upload_timeout: float = 600
    version: str = ""
    has_secret_key: bool = True
    allowed_hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Caller:
    """The token behind a request."""

    name: str
    admin: bool = False


def set_time(timestamp: Timestamp, seconds: float) -> None:
    """Cuts it to milliseconds. A float lies a hair beside the stamp that it was read from."""
    timestamp.seconds, milliseconds = divmod(round(seconds * 1_000_000) // 1000, 1000)
    timestamp.nanos = milliseconds * 1_000_000


def seconds_of(timestamp: Timestamp) -> float:
    return timestamp.seconds + timestamp.nanos / 1e9


def held_until(attempt: pb.Attempt) -> float:
    """When a closed attempt gave up its GPUs, on average over its nodes."""
    if not attempt.shares:
        return seconds_of(attempt.finished_at)
    held = sum(share.seconds for share in attempt.shares) / len(attempt.shares)
    return seconds_of(attempt.started_at) + held
