"""The open attempts by job id, with the indexes for reviews, preemption and fair share."""

from collections import Counter
from dataclasses import dataclass, field

from gpuq_coordinator.rules.model.lanes import Lanes
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_coordinator.rules.model.tables.queue import QueueTable
from gpuq_coordinator.rules.model.tables.workers import WorkerTable
from gpuq_coordinator.rules.model.worker import Hold, Worker
from gpuq_sdk.v1.job_pb2 import JOB_STATE_PENDING_REVIEW, Resume, Snapshot
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import PHASE_UNSPECIFIED, Ending, Group, MemberReport, Phase


@dataclass(slots=True, eq=False)
class Member:
    """An open attempt's share of one node. A job on one node has one member."""

    rank: int
    lead: Worker
    """The worker that runs the job there."""
    workers: list[Worker]
    """The workers that hold the job: the lead, and those that lend it their GPUs while it needs them."""
    phase: Phase.ValueType = PHASE_UNSPECIFIED
    released: bool = False
    """Whether its processes are gone and its GPUs free, while its upload goes on."""
    trouble: str = ""
    """The worker's explanation of why the job's saves or log are not being stored, if they are not."""
    warnings: tuple[str, ...] = ()
    progress: str = ""
    said: MemberReport = field(default_factory=MemberReport)
    resume: Resume | None = None
    ending: Ending | None = None
    """Set once it has stored all that it has."""
    ended_at: float = 0
    """When its processes ended."""
    released_at: float = 0
    peak_ram: int = 0
    peak_vram: int = 0


@dataclass(slots=True)
class Run:
    """What is known of an open attempt beyond its record. A new leader learns it from the workers."""

    members: list[Member]
    """By rank."""
    group: Group | None = None
    """What the members are told of each other, if the job has --nodes."""
    listed_priority: int | None = None
    """The priority under which it is listed as preemptible, if it is."""
    has_saved: bool = False
    ignored_checkpoint: int = 0
    """The number of the checkpoint that the attempt has started over without, or 0."""
    borrowed_from: int = 0
    """The job that --resume-from names, while this attempt still needs its checkpoints, or else 0."""
    borrowed: list[Snapshot] = field(default_factory=list)
    """That job's checkpoints. The collector must keep them until this attempt has been prepared."""
    warmed_for: object = None
    """What scheduler/successors.py last chose a successor for."""
    successor_due_at: float = 0
    """After no successor was found, none is looked for until this time."""
    last_output_at: float = 0
    program_started_at: float = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The last values that the worker has sent, which may be newer than the record's."""
    readings: dict[str, float] = field(default_factory=dict)
    troubled_since: float = 0
    has_settled_metrics: bool = False
    """The last values of earlier attempts have been checked against the joined series."""
    steps: int = 0
    """For --stop-worst, how many steps its series spans."""
    metrics_recorded_at: float = 0
    sent_at: float = 0
    """When the attempt was dispatched. It is reset to 0 once the attempt has started."""

    @property
    def workers(self) -> list[Worker]:
        return [worker for member in self.members for worker in member.workers]

    @property
    def unfinished(self) -> list[Member]:
        """The members that the attempt still waits for."""
        return [member for member in self.members if member.ending is None]

    @property
    def released(self) -> bool:
        return all(member.released for member in self.members)

    @property
    def is_out_of_touch(self) -> bool:
        return any(not member.lead.connected for member in self.unfinished)

    @property
    def trouble(self) -> str:
        return next((member.trouble for member in self.members if member.trouble), "")

    def member_on(self, worker: Worker) -> Member:
        """The worker must hold the job."""
        return next(member for member in self.members if worker in member.workers)


class RunTable(dict[int, Run]):
    """Maps a job's id to its open attempt. It also updates the jobs that each worker holds, and how
    many jobs of each submission are running.
    """

    def __init__(self, lanes: Lanes, workers: WorkerTable, queue: QueueTable) -> None:
        self._lanes = lanes
        self._workers = workers
        self._queue = queue
        self.stopping: set[int] = set()
        """The jobs whose attempts have been asked to end."""
        self.in_review: set[int] = set()
        self.preemptible: dict[int, set[int]] = {}
        """The preemptible jobs that have a GPU, by priority."""
        self.gpus_in_use: Counter[str] = Counter()
        """How many GPUs each user's jobs have."""
        self.moved: set[int] = set()
        """The jobs whose --worker names another place than their open attempt's, as after an update."""

    def open(self, job: JobRecord, submission: Submission, teams: list[list[Worker]]) -> Run:
        """`teams` are each rank's workers. The first of a team runs the job."""
        spec = submission.record.spec
        run = self[job.id] = Run([Member(i, team[0], list(team)) for i, team in enumerate(teams)])
        if spec.nodes:
            run.group = Group(addresses=[team[0].record.info.peer_address for team in teams])
        self._queue.count_running(submission, 1)
        self.gpus_in_use[job.user] += len(run.workers)
        if job.state == JOB_STATE_PENDING_REVIEW:
            self.in_review.add(job.id)
        if job.stop:
            self.stopping.add(job.id)
        if spec.preemptible:
            self._list_as_preemptible(job)
        for worker in run.workers:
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

    def release(self, job: JobRecord, submission: Submission, member: Member) -> None:
        """Frees a member's GPUs. Only its lead goes on holding the job, for the upload."""
        if member.released:
            return
        member.released = True
        self.gpus_in_use[job.user] -= len(member.workers)
        if self[job.id].released:
            self._queue.count_running(submission, -1)
            # Preemption pauses while a preemptible job is being stopped on a disconnected worker. This
            # job may have caused such a pause, so the scheduler must look at every lane again.
            is_away = any(not each.lead.connected for each in self[job.id].members)
            if self._unlist_as_preemptible(job) and is_away:
                self._lanes.wake_all()
        for worker in member.workers:
            self._workers.free_gpu(worker, job.id)
        for partner in member.workers[1:]:
            self._workers.take_job(partner, job.id)
        del member.workers[1:]

    def dismiss(self, job: JobRecord, submission: Submission, member: Member) -> None:
        """Frees a member's workers altogether."""
        self.release(job, submission, member)
        while member.workers:
            self._workers.take_job(member.workers.pop(), job.id)

    def close(self, job: JobRecord, submission: Submission) -> None:
        """Removes the attempt, and frees its workers."""
        for member in self[job.id].members:
            self.dismiss(job, submission, member)
        del self[job.id]
        self.in_review.discard(job.id)
        self.stopping.discard(job.id)
        if job.id in self.moved:
            self.moved.remove(job.id)
            self._queue.wake_pinned(job.target)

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
