"""The workers by name, with the indexes that the scheduler and the timers search."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from gpuq_coordinator.rules.model.lanes import Lane, Lanes, WorkerShape
from gpuq_coordinator.rules.model.records import Settings
from gpuq_coordinator.rules.model.supplier import Terms
from gpuq_coordinator.rules.model.worker import Hold, Worker
from gpuq_sdk.contract.limits import MIG_PREFIX
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.machines.images import full_name
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.v1.fleet_pb2 import Readings
from gpuq_sdk.v1.records_pb2 import TargetRecord, WorkerRecord

# A worker holds at most this many jobs, so that on a slow link its uploads do not pile up.
MAX_HELD = 4
# RAM is rounded down to this step, so that identical machines which report a few pages more or less
# share one shape.
RAM_STEP = 64 * MIB


class WorkerTable(dict[str, Worker]):
    """Each method that changes a worker also updates the indexes, and wakes the scheduler."""

    def __init__(
        self,
        settings: Settings,
        targets: Mapping[str, TargetRecord],
        lanes: Lanes,
        dispatch: Callable[[str], None],
        terms: Callable[[str], Terms],
    ) -> None:
        """`dispatch` is given the name of a worker that must be sent its assignments again.

        `terms` is given the name of a worker's token.
        """
        self._terms = terms
        self._ttl = settings.worker_ttl
        self._version = settings.version
        self._targets = targets
        self._lanes = lanes
        self._dispatch = dispatch
        self.nodes: dict[str, list[Worker]] = {}
        self.shape_counts: Counter[WorkerShape] = Counter()
        self.present: dict[Worker, None] = {}
        """All workers except those that are lost and have no job or quarantine left."""
        self.idle: dict[WorkerShape, dict[Worker, None]] = {}
        """The idle workers by shape, longest idle first. A shape with no idle worker has no entry."""
        self.woken: dict[Worker, None] = {}
        """The workers that may have something to offer since the scheduler's last pass."""
        self.holders: dict[bytes, set[Worker]] = {}
        """Workers by the digests of the snapshots that they have cached."""
        self.reservations: dict[str, Lane] = {}
        """The nodes whose idle GPUs are kept for a job that needs several."""
        self.sent_ahead: dict[int, Worker] = {}
        """The jobs that are, or have been, some worker's next job. A job is listed until it starts,
        ends, or no longer looks likely to need another worker.
        """
        self.doubted_nodes: dict[str, float] = {}
        """The nodes on which a worker has just fallen silent, and when each is trusted again."""

    def of_target(self, target: str) -> list[Worker]:
        """The worker of this name, or the workers of the node of this name."""
        if target in self:
            return [self[target]]
        return self.nodes.get(target, [])

    def is_idle(self, worker: Worker) -> bool:
        return worker in self.idle.get(worker.shape, ())

    def shape_of(self, record: WorkerRecord) -> WorkerShape:
        info = record.info
        is_member = dict.fromkeys(info.classes, True)
        for name in (info.node, info.name):
            if name in self._targets:
                is_member.update(self._targets[name].classes)
        return WorkerShape(
            cpu_only=not info.HasField("gpu"),
            reviewed=info.approval_timeout_seconds > 0,
            vram=info.gpu.memory_bytes,
            ram=info.ram_bytes // RAM_STEP * RAM_STEP,
            classes=tuple(sorted(name for name in is_member if is_member[name])),
            allowed_users=tuple(sorted(info.allowed_users)),
            is_mig=info.gpu.uuid.startswith(MIG_PREFIX),
            runs_containers=bool(info.container_runtime),
            image=full_name(info.image),
            network=info.network,
            admins_only=info.admins_only,
            cuda_version=cuda.version_of(info.gpu.cuda_version),
            capability=info.gpu.compute_capability,
            # Two significant digits keep nodes with much the same disk in one shape.
            disk=int(float(f"{info.disk_bytes:.2g}")),
            is_outdated=info.version != self._version,
            **self._terms(record.token)._asdict(),
        )

    def add(self, record: WorkerRecord) -> Worker:
        worker = Worker(record, record.info.name, record.info.node, self.shape_of(record))
        self[worker.name] = worker
        self._index(worker)
        return worker

    def remove(self, worker: Worker) -> None:
        self._unindex(worker)
        self.set_cached(worker, frozenset())
        self.present.pop(worker, None)
        del self[worker.name]

    def set_record(self, worker: Worker, record: WorkerRecord) -> None:
        self._unindex(worker)
        before = worker.shape
        worker.record = record
        worker.node = record.info.node
        worker.shape = self.shape_of(record)
        if worker.shape != before:  # Its owner may have withdrawn the consent to its next job.
            self._clear_next_job(worker)
        self._index(worker)

    def apply_targets(self, worker: Worker) -> None:
        """Takes over the drains and rosters that are now stored for the worker and its node."""
        self.set_record(worker, worker.record)

    def set_connected(self, worker: Worker, *, connected: bool) -> None:
        worker.connected = connected
        self._refresh(worker)

    def set_late(self, worker: Worker, now: float) -> None:
        if not worker.late:
            worker.late = True
            self._refresh(worker)
        self.doubted_nodes[worker.node] = now + self._ttl

    def set_heard(self, worker: Worker, now: float) -> None:
        worker.heard_at = now
        worker.grace_until = 0
        if worker.late:
            worker.late = False
            self.doubted_nodes.pop(worker.node, None)
            self._refresh(worker)

    def set_lost(self, worker: Worker) -> None:
        worker.record.lost_at = worker.heard_at
        self.set_connected(worker, connected=False)

    def set_condition(
        self, worker: Worker, *, unhealthy: str, occupied: str, leaving: bool, discarding: bool
    ) -> None:
        worker.unhealthy = unhealthy
        worker.occupied = occupied
        worker.leaving = leaving
        worker.discarding = discarding
        self._refresh(worker)

    def set_quarantine(self, worker: Worker, until: float, reason: str) -> None:
        worker.quarantined_until = until
        worker.quarantine_reason = reason
        self._refresh(worker)

    def set_readings(self, worker: Worker, readings: Readings) -> None:
        before = worker.disk_for_jobs
        worker.readings = readings
        if worker.disk_for_jobs > before and self.is_idle(worker):
            self.woken[worker] = None  # A job with --disk may fit now.

    def set_cached(self, worker: Worker, digests: frozenset[bytes]) -> None:
        for digest in worker.cached - digests:
            self.holders[digest].remove(worker)
            if not self.holders[digest]:
                del self.holders[digest]
        for digest in digests - worker.cached:
            self.holders.setdefault(digest, set()).add(worker)
        worker.cached = digests

    def give_job(self, worker: Worker, job_id: int, hold: Hold) -> None:
        worker.holding[job_id] = hold
        worker.on_gpu.add(job_id)
        self._clear_next_job(worker)
        self._refresh(worker)

    def free_gpu(self, worker: Worker, job_id: int) -> None:
        worker.on_gpu.discard(job_id)
        if not worker.on_gpu:
            self._clear_next_job(worker)
        if (lane := worker.vacated_for) is not None:
            lane.vacating.discard(worker.name)
            self._lanes.woken[lane] = None
            worker.vacated_for = None
        self._refresh(worker)

    def take_job(self, worker: Worker, job_id: int) -> None:
        del worker.holding[job_id]
        self._dispatch(worker.name)
        self._refresh(worker)

    def vacate(self, worker: Worker, lane: Lane) -> None:
        worker.vacated_for = lane
        lane.vacating.add(worker.name)

    def reserve(self, lane: Lane, nodes: Iterable[str]) -> None:
        """A lane that loses one of its nodes to this one gives up all of them, so none waits on another."""
        if lane.reserved_nodes == (wanted := tuple(sorted(nodes))):
            return
        self.unreserve(lane)
        for node in wanted:
            if other := self.reservations.get(node):
                self.unreserve(other)
                self._lanes.woken[other] = None
            self.reservations[node] = lane
        lane.reserved_nodes = wanted

    def unreserve(self, lane: Lane) -> None:
        for node in lane.reserved_nodes:
            del self.reservations[node]
            self.woken.update(dict.fromkeys(self.nodes.get(node, ())))
        lane.reserved_nodes = ()

    def send_ahead(self, worker: Worker, job_id: int) -> None:
        self.sent_ahead[job_id] = worker
        worker.next_job = job_id
        if self.is_idle(worker):  # Other jobs take it last among the workers of its shape.
            self.idle[worker.shape][worker] = self.idle[worker.shape].pop(worker)
        self._dispatch(worker.name)

    def recall_sent_ahead(self, job_id: int) -> None:
        """After this, no worker may prepare the job ahead any more."""
        worker = self.sent_ahead.pop(job_id, None)
        if worker is not None and worker.next_job == job_id:
            self._clear_next_job(worker)

    def _clear_next_job(self, worker: Worker) -> None:
        if worker.next_job:
            worker.next_job = 0
            self._dispatch(worker.name)

    def _refresh(self, worker: Worker) -> None:
        limits = (hold.lost_after for hold in worker.holding.values() if hold.lost_after)
        worker.lost_after = min([self._ttl, *limits])
        if worker.lost and not (worker.holding or worker.quarantined_until):
            self.present.pop(worker, None)
        else:
            self.present[worker] = None

        is_free = not (worker.on_gpu or worker.discarding) and len(worker.holding) < MAX_HELD
        if not (worker.usable and is_free):
            self._leave_idle(worker)
        elif not self.is_idle(worker):
            self.idle.setdefault(worker.shape, {})[worker] = None
            self.woken[worker] = None

        if not worker.usable:
            self._wake_reserving_lane(worker)
        elif any(worker.holding[job_id].preemptible for job_id in worker.on_gpu):
            self.woken[worker] = None
        if not worker.usable:
            self._clear_next_job(worker)

    def _index(self, worker: Worker) -> None:
        targets = (self._targets.get(worker.name), self._targets.get(worker.node))
        worker.drained = any(target is not None and target.drained for target in targets)
        self.nodes.setdefault(worker.node, []).append(worker)
        self.shape_counts[worker.shape] += 1
        self._lanes.add_shape(worker.shape)
        self._refresh(worker)

    def _unindex(self, worker: Worker) -> None:
        self._leave_idle(worker)
        self._wake_reserving_lane(worker)
        self.nodes[worker.node].remove(worker)
        if not self.nodes[worker.node]:
            del self.nodes[worker.node]
        self.shape_counts[worker.shape] -= 1
        if not self.shape_counts[worker.shape]:
            del self.shape_counts[worker.shape]
            self._lanes.remove_shape(worker.shape)

    def _wake_reserving_lane(self, worker: Worker) -> None:
        """Wakes the lane that reserved this node, which may no longer have enough workers for it."""
        if lane := self.reservations.get(worker.node):
            self._lanes.woken[lane] = None

    def _leave_idle(self, worker: Worker) -> None:
        if self.is_idle(worker):
            del self.idle[worker.shape][worker]
            if not self.idle[worker.shape]:
                del self.idle[worker.shape]
