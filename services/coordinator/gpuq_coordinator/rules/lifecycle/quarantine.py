"""Keeps jobs away, for a while, from a worker that breaks every job.

A broken program also fails at once, so a worker is blamed only if another runs the same program
well.
"""

from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

QUICK_SECONDS = 10
STRIKES = 3
FIRST_PAUSE_AFTER_FAULT = 2
FIRST_PAUSE_AFTER_STRIKES = 30
MAX_PAUSE = 1800


def judge(state: State, now: float, worker: Worker, job: JobRecord, ending: Ending) -> None:
    """Weighs an attempt that has just ended on this worker."""
    if ending.node_fault:
        _begin(state, now, worker, FIRST_PAUSE_AFTER_FAULT, ending.message)
        return
    if ending.outcome not in (pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED):
        return
    program = _program(state, job)
    quick = now - seconds_of(job.attempts[-1].started_at) < QUICK_SECONDS
    if ending.outcome == pb.OUTCOME_COMPLETED or not quick:
        worker.quick_failures.clear()
        worker.good_program = program
        worker.quarantine_count = 0
        return
    worker.good_program = ""
    worker.quick_failures[job.id] = program
    while len(worker.quick_failures) > STRIKES:
        del worker.quick_failures[next(iter(worker.quick_failures))]

    peers = [peer for peer in state.workers.present if peer is not worker]
    others = [peer for peer in peers if program in peer.quick_failures.values()]
    if others:
        # The program fails on several workers, so it is the likelier cause.
        for peer in others:
            if peer.quarantined_until:
                lift(state, peer)
    elif len(worker.quick_failures) == STRIKES:
        programs = set(worker.quick_failures.values())
        witness = next((peer for peer in peers if _runs_well(state, peer, programs)), None)
        if witness is not None:
            failed = format_ids(list(worker.quick_failures))
            why = f"failed {failed} within seconds, while {witness.name} runs their like"
            _begin(state, now, worker, FIRST_PAUSE_AFTER_STRIKES, why)


def lift(state: State, worker: Worker) -> None:
    state.workers.set_quarantine(worker, until=0, reason="")


def _begin(state: State, now: float, worker: Worker, first_pause: float, why: str) -> None:
    """Each quarantine in a row lasts twice as long as the one before."""
    pause = min(first_pause * 2 ** min(worker.quarantine_count, 16), MAX_PAUSE)
    worker.quarantine_count += 1
    state.workers.set_quarantine(worker, until=now + pause, reason=why)


def _runs_well(state: State, peer: Worker, programs: set[str]) -> bool:
    if peer.quick_failures or not peer.usable:
        return False
    running = (_program(state, state.jobs[job_id]) for job_id in peer.on_gpu)
    return peer.good_program in programs or not programs.isdisjoint(running)


def _program(state: State, job: JobRecord) -> str:
    """Returns a key that is equal for one user's jobs with the same script or command start."""
    record = state.submission(job).record
    if record.scripts:
        return f"{job.user} {hash(record.scripts[job.script].content)}"
    return f"{job.user} {hash(tuple(record.spec.command[:3]))}"
