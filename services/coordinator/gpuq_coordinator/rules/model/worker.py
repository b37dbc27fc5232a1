"""What the coordinator knows of one worker."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpuq_coordinator.rules.model.lanes import Lane, Needs, WorkerShape
from gpuq_sdk.v1.fleet_pb2 import Readings, Upgrade
from gpuq_sdk.v1.records_pb2 import WorkerRecord


class Hold(NamedTuple):
    """The options of a held job that bear on its worker."""

    lost_after: float
    """The job's --lost-after, or 0."""
    preemptible: bool


@dataclass(eq=False, slots=True)
class Worker:
    """Only `record` is stored in etcd. The rest is derived from records, or reported by the worker."""

    # Indexes depend on the fields of this first group, so only WorkerTable changes them.
    record: WorkerRecord
    name: str
    node: str
    shape: WorkerShape
    connected: bool = False
    late: bool = False
    """A heartbeat is overdue, so the worker gets no job until it is heard again."""
    drained: bool = False
    holding: dict[int, Hold] = field(default_factory=dict)
    """The jobs whose open attempt is here, including those that only upload."""
    on_gpu: set[int] = field(default_factory=set)
    """The held jobs that have the GPU."""
    lost_after: float = 0
    """The shortest silence that has any consequence: the TTL, or a held job's --lost-after."""
    discarding: bool = False
    """A fenced-off attempt still has processes there."""
    unhealthy: str = ""
    occupied: str = ""
    leaving: bool = False
    quarantined_until: float = 0
    quarantine_reason: str = ""
    cached: frozenset[bytes] = frozenset()
    """The digests of the inputs, checkpoints and results on its node."""
    readings: Readings = field(default_factory=Readings)
    next_job: int = 0
    """The job that it may prepare ahead: a queued one, or one that is about to lose its node."""
    vacated_for: Lane | None = None
    """The lane for which its present job is being preempted."""

    # Liveness.
    lease_alive: bool = False
    heard_at: float = 0
    grace_until: float = 0
    """Its silence does not count before this time, because the fault may be the coordinator's."""
    reopenable_jobs: set[int] = field(default_factory=set)
    """The jobs that were requeued because it went silent, and that it may still get back."""

    # What an admin has asked of it.
    upgrade_request: str = ""
    dismissed: bool = False

    # Its last report.
    upgrade: Upgrade | None = None
    sequence: int = -1
    reported: set[tuple[int, int]] = field(default_factory=set)
    """The job ids and generations of the attempts that it has."""

    # The evidence for a quarantine.
    failures: dict[int, tuple[str, bool]] = field(default_factory=dict)
    """By job, the programs that it has failed in a row, and whether each had a GPU's error."""
    good_program: str = ""
    """The program of the worker's last job, if that job ran well."""
    quarantine_count: int = 0

    @property
    def lost(self) -> bool:
        return self.record.lost_at > 0

    @property
    def usable(self) -> bool:
        """Whether the worker would take a job if it were free."""
        trouble = self.unhealthy or self.occupied or self.leaving or self.quarantined_until
        return self.connected and not (self.late or self.drained or trouble)

    @property
    def why_not_upgradable(self) -> str:
        info = self.record.info
        if not info.version:
            return "it cannot be upgraded in place; stop it with SIGTERM, and run the install line"
        if info.approval_timeout_seconds or info.allowed_users:
            return "only the node's owner can upgrade it, by running its install line again"
        return ""

    @property
    def disk_for_jobs(self) -> int:
        return self.readings.disk_free_bytes + self.readings.disk_reclaimable_bytes

    def suits(self, needs: Needs) -> bool:
        """Whether it meets the needs that do not change from moment to moment. A pin is not checked."""
        return needs.met_by(self.shape) and self.name not in needs.rejected_by

    def fits(self, needs: Needs) -> bool:
        """Whether it suits the job, and has enough free disk right now."""
        return self.suits(needs) and self.disk_for_jobs >= needs.disk
