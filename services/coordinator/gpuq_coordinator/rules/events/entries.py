"""Who may get inside which attempt, and for how long."""

from typing import NamedTuple

from gpuq_coordinator.rules.lifecycle.endings import kept, unstored
from gpuq_coordinator.rules.model.records import FINAL, Caller
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.views import describe, reasons
from gpuq_sdk.errors import PermissionDeniedError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord


class Entry(NamedTuple):
    """Where a tunnel leads."""

    job_id: int
    generation: int
    is_kept: bool
    """It leads to a failed attempt's folder, and not to a running attempt."""
    worker: str
    token: str
    """The name of the worker's token."""
    is_for_files: bool = False
    """It leads to the files that could not be stored, and not to an SSH server."""


def on_enter(state: State, now: float, caller: Caller, job_id: int, rank: int | None) -> Entry:
    """Checks that the caller may enter the job now, and notes the entry on the attempt."""
    job = state.job(job_id)
    _check_own(caller, job)
    worker = _worker_to_enter(state, now, job, rank)
    if worker.record.info.refuses_exec:
        raise PermissionDeniedError(
            f"the owner of {worker.node} lets nobody inside its jobs; read `gpuqctl logs {job.id}`, "
            "or run the job on another node"
        )
    if not worker.connected:
        raise StateError(f"{worker.name} is out of touch; try again when it is back")
    job.attempts[-1].entered_by[caller.name] += 1
    state.save(job)
    return Entry(job.id, len(job.attempts), job.state in FINAL, worker.name, worker.record.token)


def on_read_files(state: State, now: float, caller: Caller, job_id: int, rank: int | None) -> Entry:
    """Checks that the caller may fetch the files that could not be stored, and finds their worker."""
    job = state.job(job_id)
    _check_own(caller, job)
    worker = unstored.holders(state, job).get(rank or 0) if job.state in FINAL else None
    if worker is None:
        raise StateError(f"job {job.id} has no files on its node any more; fetch again")
    if not worker.connected:
        raise StateError(
            f"the files of job {job.id} are on {worker.name}, which is out of touch; try again when "
            "it is back, or fetch a checkpoint with --checkpoint N"
        )
    return Entry(
        job.id, len(job.attempts), True, worker.name, worker.record.token, is_for_files=True
    )


def _check_own(caller: Caller, job: JobRecord) -> None:
    if not caller.admin and job.user != caller.name:
        raise PermissionDeniedError(
            f"job {job.id} belongs to {job.user}; only they or an admin can get inside it"
        )


def check_still_open(state: State, now: float, entry: Entry) -> None:
    job = state.job(entry.job_id)
    if entry.is_kept:
        is_there = kept.until(state, now, job) or unstored.holders(state, job)
        if len(job.attempts) != entry.generation or job.state not in FINAL or not is_there:
            raise StateError(f"the folder of job {job.id} is no longer kept")
    elif len(job.attempts) != entry.generation or job.id not in state.runs:
        raise StateError(f"attempt {entry.generation} of job {job.id} has ended")


def on_tunnel_waiting(state: State, now: float, worker: str) -> None:
    state.dispatch(worker)


def _worker_to_enter(state: State, now: float, job: JobRecord, rank: int | None) -> Worker:
    describe.check_rank(state, job, rank or 0)
    if job.state == pb.JOB_STATE_RUNNING:
        member = state.runs[job.id].members[rank or 0]
        if not member.workers:
            raise StateError(f"rank {member.rank} of job {job.id} has ended; give another --rank")
        return member.lead
    if job.state not in FINAL:
        _, why = reasons.explain(state, now, job, reasons.Memo())
        raise StateError(f"job {job.id} is not running ({why}); try again once it has started")
    if holders := unstored.holders(state, job):
        return holders.get(rank or 0) or next(iter(holders.values()))
    if kept.until(state, now, job):
        if rank not in (None, first := job.attempts[-1].first_rank):
            raise StateError(f"only the folder of rank {first}, which failed first, is kept")
        return state.workers[kept.holder_of(job)]
    raise StateError(
        f"job {job.id} is {describe.state_name(job)}, and no folder of it is kept; "
        f"`gpuqctl fetch {job.id}` brings what it saved"
    )
