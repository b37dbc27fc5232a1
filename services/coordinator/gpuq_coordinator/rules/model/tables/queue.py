"""The queued jobs, as the scheduler needs them.

A queued job is *ready* when it waits for nothing but a worker, or for its turn under --max-parallel.
"""

from collections.abc import Iterator
from heapq import heappop, heappush

from sortedcontainers import SortedList

from gpuq_coordinator.rules.model.lanes import Lanes, Needs
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_coordinator.rules.model.tables.throttle import Throttle
from gpuq_coordinator.rules.model.tables.workers import WorkerTable
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

_GOLDEN_RATIO = 1.618033988749895


class QueueTable:
    """Keeps each ready job in its lane (see lanes.py), unless its --max-parallel holds it back."""

    def __init__(self, lanes: Lanes, workers: WorkerTable) -> None:
        self._lanes = lanes
        self._workers = workers
        self.pinned: dict[str, SortedList[int]] = {}
        """The queued jobs, ready or not, by the worker or node that they are pinned to."""
        self.backoffs: list[tuple[float, int]] = []
        """A heap of the times at which jobs may start again, with their ids."""

    def add(self, job: JobRecord, now: float) -> None:
        """Adds a queued job. It does not count as ready until set_ready() is called."""
        if job.target:
            self.pinned.setdefault(job.target, SortedList()).add(job.id)
        if job.not_before > now:
            heappush(self.backoffs, (job.not_before, job.id))

    def remove(self, job: JobRecord, submission: Submission) -> None:
        """Takes a job out of the queue, if it is there."""
        self.set_unready(job, submission)
        line = self.pinned.get(job.target)
        if line is None or job.id not in line:
            return
        line.remove(job.id)
        if line:
            self.wake_pinned(job.target)
        else:
            del self.pinned[job.target]

    def ready_needs(self, job: JobRecord, submission: Submission) -> Needs | None:
        """Returns the job's needs, or None if the job is not ready."""
        if lane := self._lanes.by_job.get(job.id):
            return lane.needs
        if submission.throttle is None:
            return None
        return submission.throttle.needs.get(job.id)

    def set_ready(self, job: JobRecord, submission: Submission, needs: Needs) -> None:
        record = submission.record
        if record.spec.stop_worst and not job.target:
            self._lanes.turns[job.id] = _spread_turn(record, job.id)
        if record.max_parallel and submission.throttle is None:
            submission.throttle = Throttle(self._lanes.turn_of)
        if submission.throttle is None:
            self._lanes.add(job.id, needs)
        else:
            submission.throttle.add(job.id, needs)
            self._rebalance(submission)

    def set_unready(self, job: JobRecord, submission: Submission) -> None:
        self._leave_lane(job.id)
        if submission.throttle is not None and job.id in submission.throttle.needs:
            submission.throttle.remove(job.id)
            self._rebalance(submission)
        self._lanes.turns.pop(job.id, None)
        self._workers.recall_sent_ahead(job.id)

    def count_running(self, submission: Submission, change: int) -> None:
        submission.running += change
        self._rebalance(submission)

    def take_due_backoffs(self, now: float) -> Iterator[int]:
        """The jobs whose pause is over. Some may have left the queue since."""
        while self.backoffs and self.backoffs[0][0] <= now:
            yield heappop(self.backoffs)[1]

    def wake_pinned(self, target: str) -> None:
        """Wakes the lanes pinned to `target`, since another job may now be first in its line."""
        self._lanes.woken.update(self._lanes.by_target.get(target, {}))

    def _rebalance(self, submission: Submission) -> None:
        if (throttle := submission.throttle) is None:
            return
        leaving, entering = throttle.rebalance(submission.record.max_parallel - submission.running)
        for job_id in leaving:
            self._leave_lane(job_id)
        for job_id in entering:
            self._lanes.add(job_id, throttle.needs[job_id])

    def _leave_lane(self, job_id: int) -> None:
        if (lane := self._lanes.by_job.get(job_id)) is None:
            return
        if lane.first == job_id:  # A reservation is for the lane's first job.
            self._workers.unreserve(lane)
        self._lanes.remove(job_id)


def _spread_turn(record: SubmissionRecord, job_id: int) -> float:
    """Has a sweep's first runs sample all of its grid.

    People list values in rising order. Each run would then beat those before it, and none be stopped.
    """
    return record.id + (job_id - record.id) * _GOLDEN_RATIO % 1 * (record.count - 1)
