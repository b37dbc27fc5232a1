"""Gives each busy worker the job that is likely to follow, so that it can fetch that job's files.

It is only a guess, and changes no order: the job still goes to the first worker that is free.
"""

from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import islice

from sortedcontainers import SortedList

from gpuq_coordinator.rules.model import requirements, snapshots
from gpuq_coordinator.rules.model.lanes import Lane, WorkerShape
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler import placement
from gpuq_coordinator.rules.scheduler.assign import rank
from gpuq_sdk.errors import FencedError
from gpuq_sdk.v1.records_pb2 import JobRecord

JOBS_PER_SHAPE = 32


def plan(state: State) -> None:
    """Pairs the queue's first jobs with the workers whose jobs began first, and so may end first."""
    by_shape = state.lanes.by_shape
    by_target = state.lanes.by_target
    queues: dict[WorkerShape, Iterator[int]] = {}
    paired: set[int] = set()
    if len(state.jobs.unfinished) == len(state.runs):
        return
    for running_id, member in ((i, each) for i, run in state.runs.items() for each in run.members):
        worker = member.lead
        if member.released or worker.next_job or worker.shape.reviewed or not worker.usable:
            continue
        if worker.shape not in queues:
            queues[worker.shape] = islice(
                _upcoming(state, by_shape[worker.shape], paired), JOBS_PER_SHAPE
            )
        pinned = [*by_target.get(worker.name, ()), *by_target.get(worker.node, ())]
        first_pinned = next(_upcoming(state, pinned, paired), 0) if pinned else 0
        job_id = (
            first_pinned
            or next(queues[worker.shape], 0)
            or _next_in_sweep(state, running_id, worker)
        )
        paired.add(job_id)
        if job_id and _is_worth_sending(state, job_id, worker):
            state.workers.send_ahead(worker, job_id)


def check_next(state: State, token: str, job_id: int) -> JobRecord:
    """Returns the job if it is the next of one of this token's workers."""
    worker = state.workers.sent_ahead.get(job_id)
    given = worker is not None and (worker.next_job, worker.record.token) == (job_id, token)
    if worker is None or not (
        given and worker.fits(requirements.needs_of(state, state.jobs[job_id]))
    ):
        raise FencedError(f"job {job_id} is not the next of a worker of this token")
    return state.jobs[job_id]


def _upcoming(state: State, lanes: Iterable[Lane], paired: set[int]) -> Iterator[int]:
    """The first jobs of these lanes. A job is sent ahead only once, so a wrong guess costs one download."""
    for lane in nsmallest(JOBS_PER_SHAPE, lanes, key=lambda lane: rank(state, lane)):
        for job_id in islice(lane.jobs, len(state.workers)):
            if job_id not in state.workers.sent_ahead and job_id not in paired:
                yield job_id


def _next_in_sweep(state: State, running_id: int, worker: Worker) -> int:
    """The job that --max-parallel holds back until this one has ended, or 0."""
    throttle = state.submission(state.jobs[running_id]).throttle
    job_id = throttle.next_held_back() if throttle else 0
    if not job_id or job_id in state.workers.sent_ahead:
        return 0
    return job_id if state.jobs[job_id].target in ("", worker.name, worker.node) else 0


def _is_worth_sending(state: State, job_id: int, worker: Worker) -> bool:
    wanted = snapshots.to_fetch(state, state.jobs[job_id])
    needs = requirements.needs_of(state, state.jobs[job_id])
    may_lack_image = needs.image not in ("", worker.shape.image)
    lacking = may_lack_image or any(each.digest not in worker.cached for each in wanted)
    lane = state.lanes.by_job.get(job_id) or Lane(needs, SortedList([job_id]), job_id)
    return (
        lacking and bool(placement.candidates(state, lane, worker.node)) and worker.fits(lane.needs)
    )
