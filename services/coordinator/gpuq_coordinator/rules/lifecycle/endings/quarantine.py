"""Quarantines a worker that fails job after job, so that it does not fail the whole queue.

A user's typo also fails every job, so a worker is blamed only if another runs the same program well.
A rented one is blamed for a GPU's error in any case, since its pool can get another.
"""

from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

STRIKES = 2
# Another worker runs a program well once it has run it this many times as long as the failures took.
OUTLASTED = 1.5
FIRST_PAUSE_AFTER_FAULT = 2
FIRST_PAUSE_AFTER_STRIKES = 30
MAX_PAUSE = 1800


def judge(state: State, now: float, worker: Worker, job: JobRecord, ending: Ending) -> bool:
    """Weighs an attempt that has just ended on this worker. Returns whether the worker is to blame."""
    if ending.node_fault:
        _begin(state, now, worker, FIRST_PAUSE_AFTER_FAULT, ending.message)
        return False
    if ending.outcome not in (pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED) or ending.lacks_environment:
        return False
    program = _program(state, job)
    if ending.outcome == pb.OUTCOME_COMPLETED:
        worker.failures.clear()
        worker.good_program = program
        worker.quarantine_count = 0
        return False
    worker.good_program = ""
    failure = worker.failures[job.id] = program, ending.has_gpu_error
    while len(worker.failures) > STRIKES:
        del worker.failures[next(iter(worker.failures))]
    peers = [peer for peer in state.workers.present if peer is not worker]
    # A program that fails in the same way on several workers is the likelier cause.
    if others := [peer for peer in peers if failure in peer.failures.values()]:
        for peer in others:
            if peer.quarantined_until:
                lift(state, peer)
        return False
    if len(worker.failures) < STRIKES and not ending.has_gpu_error:
        return False
    began_by = now - OUTLASTED * (now - seconds_of(job.attempts[-1].started_at))
    if ending.has_gpu_error:
        # The first failure counts, when no other job can have run for longer yet.
        began_by = now
    else:
        peers = [peer for peer in peers if not peer.failures]
    why = f"failed {format_ids(list(worker.failures))}"
    if witness := next(
        (each for each in peers if _runs_well(state, each, program, began_by)), None
    ):
        why += f", while {witness.name} runs their like"
    elif ending.has_gpu_error and worker.shape.is_rented:
        why += " with a GPU's error"
    else:
        return False
    _begin(state, now, worker, FIRST_PAUSE_AFTER_STRIKES, why)
    return True


def lift(state: State, worker: Worker) -> None:
    state.workers.set_quarantine(worker, until=0, reason="")


def _begin(state: State, now: float, worker: Worker, first_pause: float, why: str) -> None:
    """Each quarantine in a row lasts twice as long as the one before."""
    pause = min(first_pause * 2 ** min(worker.quarantine_count, 16), MAX_PAUSE)
    worker.quarantine_count += 1
    state.workers.set_quarantine(worker, until=now + pause, reason=why)


def _runs_well(state: State, peer: Worker, program: str, began_by: float) -> bool:
    if not peer.usable:
        return False
    running = (state.jobs[job_id] for job_id in peer.on_gpu)
    lasting = (job for job in running if seconds_of(job.attempts[-1].started_at) <= began_by)
    return peer.good_program == program or any(_program(state, job) == program for job in lasting)


def _program(state: State, job: JobRecord) -> str:
    """Returns a key that is equal for one user's jobs with the same script or command start."""
    record = state.submission(job).record
    if record.scripts:
        return f"{job.user} {hash(record.scripts[job.script].content)}"
    return f"{job.user} {hash(tuple(record.spec.command[:3]))}"
