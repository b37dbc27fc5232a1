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
    """Whether the attempt's processes are gone and its GPUs free, while its upload goes on."""
    listed_priority: int | None = None
    """The priority under which it is listed as preemptible, if it is."""
    trouble: str = ""
    """The worker's explanation of why the job's saves or log are not being stored, if they are not."""
    has_saved: bool = False
    borrowed_from: int = 0
    """The job that --resume-from names, while this attempt still needs its checkpoints, or else 0."""
    borrowed: list[Snapshot] = field(default_factory=list)
    """That job's checkpoints. The collector must keep them until this attempt has been prepared."""
    warmed_for: object = None
    """What scheduler/successors.py last chose a successor for."""
    successor_due_at: float = 0
    """After no successor was found, none is looked for until this time."""
    warnings: tuple[str, ...] = ()
    last_output_at: float = 0
    sent_at: float = 0
    """When the attempt was dispatched. It is reset to 0 once the attempt has started."""


class RunTable(dict[int, Run]):
    """Maps a job's id to its open attempt. It also updates the jobs that each worker holds, and how
    many jobs of each submission are running.
    """

    def __init__(self, lanes: Lanes, workers: WorkerTable, queue: QueueTable) -> None:
        self._lanes, self._workers, self._queue = lanes, workers, queue
        self.in_review: set[int] = set()
        self.preemptible: dict[int, set[int]] = {}
        """The preemptible jobs that have a GPU, by priority."""
        self.gpus_in_use: Counter[str] = Counter()
        """How many GPUs each user's jobs have."""
        self.moved: set[int] = set()
        """The jobs whose --worker names another place than their open attempt's, as after an update."""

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
        """Updates the indexes after the job's priority or target has changed."""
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
        # Preemption pauses while a preemptible job is being stopped on a disconnected worker. This job
        # may have caused such a pause, so the scheduler must look at every lane again.
        if self._unlist_as_preemptible(job) and not run.workers[0].connected:
            self._lanes.wake_all()
        for worker in run.workers:
            self._workers.free_gpu(worker, job.id)
        for partner in run.workers[1:]:
            self._workers.take_job(partner, job.id)
        del run.workers[1:]

    def close(self, job: JobRecord, submission: Submission) -> Worker:
        """Removes the attempt, frees its workers, and returns the worker that ran it."""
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
        self[job.id].listed_priority = job.priority
        self.preemptible.setdefault(job.priority, set()).add(job.id)

    def _unlist_as_preemptible(self, job: JobRecord) -> bool:
        """Returns whether it was listed."""
        run = self[job.id]
        if run.listed_priority is None:
            return False
        peers = self.preemptible[run.listed_priority]
        peers.remove(job.id)
        if not peers:
            del self.preemptible[run.listed_priority]
        run.listed_priority = None
        return True
