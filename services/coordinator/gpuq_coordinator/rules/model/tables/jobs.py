"""The jobs that are in memory, with the indexes of which are unfinished and which wait for which."""

from dataclasses import dataclass, field

from sortedcontainers import SortedList

from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.model.records import Key, Table
from gpuq_coordinator.rules.model.tables.throttle import Throttle
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord


@dataclass(eq=False, slots=True)
class Submission:
    """What the jobs of one submit share. Only `record` is stored in etcd."""

    record: SubmissionRecord
    unfinished: set[int] = field(default_factory=set)
    pending: set[int] = field(default_factory=set)
    """The jobs that its --after, --after-any and inputs name, and that have not ended yet."""
    broken_by: int = 0
    """A job that it needs to succeed, and that has failed or been cancelled."""
    running: int = 0
    """How many of its jobs have a GPU."""
    throttle: Throttle | None = None
    """The submission's ready jobs, if it has a --max-parallel."""
    upload_progress_at: float = 0


class JobTable(dict[int, JobRecord]):
    """Holds the unfinished jobs, the finished ones that they name, and any just read from etcd."""

    def __init__(self, evictable: set[Key]) -> None:
        """Records that may no longer be needed in memory are added to `evictable`."""
        self._evictable = evictable
        self.unfinished: SortedList[int] = SortedList()
        self.dependants: dict[int, set[int]] = {}
        """The submissions with unfinished jobs, by each job that their spec names."""
        self.successors: dict[int, set[int]] = {}
        """The unfinished jobs of --chain and --each, by the job before them."""
        self.awaiting_upload: set[int] = set()
        """The submissions with unfinished jobs whose workdir or inputs have not arrived."""

    def is_needed(self, job_id: int) -> bool:
        """Whether an unfinished job names this job."""
        return job_id in self.dependants or job_id in self.successors

    def mark_unfinished(self, job: JobRecord, submission: Submission) -> None:
        record = submission.record
        if not submission.unfinished:
            for named_id in specs.named_jobs(record.spec):
                self.dependants.setdefault(named_id, set()).add(record.id)
            if record.awaited:
                self.awaiting_upload.add(record.id)
        submission.unfinished.add(job.id)
        self.unfinished.add(job.id)
        if job.previous:
            self.successors.setdefault(job.previous, set()).add(job.id)

    def mark_finished(self, job: JobRecord, submission: Submission) -> None:
        record = submission.record
        self._evictable.add((Table.JOBS, job.id))
        self.unfinished.remove(job.id)
        self._unlink(self.successors, job.previous, job.id)
        submission.unfinished.remove(job.id)
        if not submission.unfinished:
            for named_id in specs.named_jobs(record.spec):
                self._unlink(self.dependants, named_id, record.id)
            self._evictable.add((Table.SUBMISSIONS, record.id))
            self.awaiting_upload.discard(record.id)

    def mark_uploaded(self, submission: Submission) -> None:
        self.awaiting_upload.remove(submission.record.id)

    def _unlink(self, index: dict[int, set[int]], job_id: int, dependant: int) -> None:
        if job_id in index:
            index[job_id].discard(dependant)
            if not index[job_id]:
                del index[job_id]
                self._evictable.add((Table.JOBS, job_id))
