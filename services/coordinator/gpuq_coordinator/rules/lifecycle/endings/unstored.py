"""Files that could not be stored. They hold their node until they are fetched, stored or given up.

Each worker's record lists such folders, so the list outlasts a fail-over and the worker's silence. A
folder leaves the list only once its worker no longer has it.
"""

import math

from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Fence, KeptFolder


def begin(state: State, job: JobRecord, worker: Worker) -> None:
    """Call when the worker has reported that it has such files of the job's last attempt."""
    if (folder := _folder_on(worker, job)) is None:
        fence = Fence(job_id=job.id, generation=len(job.attempts))
        folder = worker.record.unstored.add(fence=fence)
    folder.seconds = math.inf
    folder.keeps_node = folder.is_only_copy = True
    _note_change(state, worker)


def holders(state: State, job: JobRecord) -> dict[int, Worker]:
    """The workers that still have such files of the job's last attempt, by rank."""
    members = members_of(job.attempts[-1]) if job.attempts else []
    workers = {rank: state.workers.get(each.worker) for rank, each in enumerate(members)}
    return {
        rank: worker
        for rank, worker in workers.items()
        if worker is not None and (folder := _folder_on(worker, job)) and folder.seconds
    }


def note_fetched(state: State, job: JobRecord) -> None:
    """The folders no longer hold their nodes, and stay only until the disk is needed."""
    for worker in holders(state, job).values():
        release(state, job, worker, seconds=math.inf)


def give_up(state: State, job: JobRecord) -> None:
    job.result_is_unstored = False
    for worker in holders(state, job).values():
        release(state, job, worker, seconds=0)


def release(state: State, job: JobRecord, worker: Worker, *, seconds: float) -> None:
    """The job's folder on this worker, if it has one, is no longer the only copy."""
    if (folder := _folder_on(worker, job)) is not None:
        folder.seconds = seconds
        folder.keeps_node = folder.is_only_copy = False
        _note_change(state, worker)


def holds(worker: Worker) -> bool:
    return any(folder.is_only_copy for folder in worker.record.unstored)


def forget_deleted(state: State, worker: Worker, present: set[tuple[int, int]]) -> None:
    for folder in list(worker.record.unstored):
        if (folder.fence.job_id, folder.fence.generation) not in present:
            worker.record.unstored.remove(folder)
            _note_change(state, worker)


def _folder_on(worker: Worker, job: JobRecord) -> KeptFolder | None:
    key = job.id, len(job.attempts)
    folders = worker.record.unstored
    return next((f for f in folders if (f.fence.job_id, f.fence.generation) == key), None)


def _note_change(state: State, worker: Worker) -> None:
    state.touch(Table.WORKERS, worker.name)
    state.dispatch(worker.name)
