"""The open attempts by job id, with the indexes for reviews, preemption and fair share."""

from collections import Counter
from dataclasses import dataclass, field

from gpuq_coordinator.rules.model.job_table import Submission
from gpuq_coordinator.rules.model.lanes import Lanes
from gpuq_coordinator.rules.model.queue_table import QueueTable
from gpuq_coordinator.rules.model.worker import Hold, Worker
from gpuq_coordinator.rules.model.worker_table import WorkerTable
from gpuq_sdk.v1.job_pb2 import JOB_STATE_PENDING_REVIEW, Snapshot
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import PHASE_UNSPECIFIED, Phase


@dataclass(slots=True)
class Run:
    """What is known of an open attempt beyond its record. A new leader learns it from the worker."""

    workers: list[Worker]
    """The first one runs the job. Any others only lend it their GPUs."""
    phase: Phase.ValueType = PHASE_UNSPECIFIED
    released: bool = False
    """Its processes are gone and its GPUs are free, but its upload goes on."""
    preemptible_at: int | None = None
    """The priority under which it is listed as preemptible, if it is."""
    trouble: str = ""
    """What keeps its saves from being stored."""
    has_saved: bool = False
    borrowed_from: int = 0
    """The job of its --resume-from, until this attempt has restored a checkpoint."""
    borrowed: list[Snapshot] = field(default_factory=list)
    """That job's checkpoints, which must stay in the store for as long."""
    warnings: tuple[str, ...] = ()
    last_output_at: float = 0
    sent_at: float = 0
    """When it was dispatched, until its worker reports that it has started."""


class RunTable(dict[int, Run]):
    """Also keeps the workers' held jobs, and the submissions' counts of running jobs, in step."""

    def __init__(self, lanes: Lanes, workers: WorkerTable, queue: QueueTable) -> None:
        self._lanes, self._workers, self._queue = lanes, workers, queue
        self.in_review: set[int] = set()
        self.preemptible: dict[int, set[int]] = {}
        """The preemptible jobs that have a GPU, by priority."""
        self.gpus_in_use: Counter[str] = Counter()
        """By user."""
        self.moved: set[int] = set()
        """The jobs that have been pinned elsewhere while their open attempt stays where it is."""

    def open(self, job: JobRecord, submission: Submission, team: list[Worker]) -> Run:
        spec = submission.record.spec
        run = self[job.id] = Run(team)
        self._queue.count_running(submission, 1)
        self.gpus_in_use[job.user] += len(team)
        if job.state == JOB_STATE_PENDING_REVIEW:
            self.in_review.add(job.id)
        if spec.preemptible:
            self._list_as_preemptible(job)
        for worker in team:
            self._workers.give_job(worker, job.id, Hold(spec.lost_after_seconds, spec.preemptible))
        self._note_target(job)
        return run

    def approve(self, job: JobRecord) -> None:
        self.in_review.remove(job.id)

    def apply_update(self, job: JobRecord) -> None:
        """Takes over the job's new priority and target."""
        if self._unlist_as_preemptible(job):
            self._list_as_preemptible(job)
            self._lanes.wake_all()
        self._note_target(job)

    def release(self, job: JobRecord, submission: Submission) -> None:
        """Frees the attempt's GPUs. Only its first worker goes on holding it, for the upload."""
        run = self[job.id]
        if run.released:
            return
        run.released = True
        self._queue.count_running(submission, -1)
        self.gpus_in_use[job.user] -= len(run.workers)
        # Preemption waits while a job is stopping on a worker that is out of touch. It can go on now.
        if self._unlist_as_preemptible(job) and not run.workers[0].connected:
            self._lanes.wake_all()
        for worker in run.workers:
            self._workers.free_gpu(worker, job.id)
        for partner in run.workers[1:]:
            self._workers.take_job(partner, job.id)
        del run.workers[1:]

    def close(self, job: JobRecord, submission: Submission) -> Worker:
        """Returns the worker that ran it."""
        self.release(job, submission)
        (worker,) = self.pop(job.id).workers
        self._workers.take_job(worker, job.id)
        self.in_review.discard(job.id)
        if job.id in self.moved:
            self.moved.remove(job.id)
            self._queue.wake_pinned(job.target)
        return worker

    def _note_target(self, job: JobRecord) -> None:
        if job.target not in ("", *(worker.name for worker in self[job.id].workers)):
            self.moved.add(job.id)

    def _list_as_preemptible(self, job: JobRecord) -> None:
        self[job.id].preemptible_at = job.priority
        self.preemptible.setdefault(job.priority, set()).add(job.id)

    def _unlist_as_preemptible(self, job: JobRecord) -> bool:
        """Returns whether it was listed."""
        run = self[job.id]
        if run.preemptible_at is None:
            return False
        peers = self.preemptible[run.preemptible_at]
        peers.remove(job.id)
        if not peers:
            del self.preemptible[run.preemptible_at]
        run.preemptible_at = None
        return True
