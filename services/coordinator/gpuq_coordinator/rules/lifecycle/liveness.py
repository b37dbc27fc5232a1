"""Decides when a silent worker is lost, and when the silence is more likely the coordinator's fault."""

from gpuq_coordinator.rules.lifecycle import attempts, jobs
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.limits import BEATS_PER_TTL
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL

# After a short stall, the coordinator gets this long to read the beats waiting in its sockets.
STALL_SECONDS = 0.6
LATE_SECONDS = 1.5


def note_lateness(state: State, now: float, worker: Worker) -> None:
    """Marks a worker whose heartbeat is overdue, long before it would count as lost."""
    is_overdue = now - worker.heard_at >= worker.lost_after / BEATS_PER_TTL + LATE_SECONDS
    if is_overdue and now >= worker.grace_until and (worker.holding or not worker.lost):
        state.workers.set_late(worker, now)


def begin_grace(state: State, now: float, seconds: float) -> None:
    """Stops counting the workers' silence for `seconds`, after the coordinator was unreachable."""
    for worker in state.workers.present:
        worker.grace_until = max(worker.grace_until, now + seconds)
    if seconds > STALL_SECONDS:
        for submission_id in state.jobs.awaiting_upload:
            state.submissions[submission_id].upload_progress_at = now


def judge_silence(state: State, now: float, worker: Worker) -> None:
    """The worker is lost once its lease has expired. Each of its jobs waits for its --lost-after."""
    if worker.lost and not worker.holding:
        return
    silence = now - worker.heard_at
    ttl = state.settings.worker_ttl
    has_expired = not worker.lease_alive and silence >= ttl
    overdue = []
    for job in (state.jobs[job_id] for job_id in sorted(worker.holding)):
        limit = attempts.lost_after(state, job, worker)
        if job.stop == STOP_CANCEL:
            limit = min(limit, ttl)
        # A --lost-after that is shorter than the TTL does not wait for the lease.
        if silence >= limit and (has_expired or worker.lost or limit < ttl):
            overdue.append(job)
    if not (has_expired or overdue):
        return
    if not worker.lost and _looks_like_blackout(state, now, worker):
        _begin_blackout(state, now)
        return
    mark_lost(state, worker)
    for job in overdue:
        # If the workers that run the job are silent too, their whole nodes have gone.
        for lead in (member.lead for member in state.runs[job.id].unfinished):
            if now - lead.heard_at >= silence / 2:
                mark_lost(state, lead)
        why = f"{worker.name} was silent for {format_duration(silence)}"
        attempts.lose(state, now, job, worker, why, silent=True)


def mark_lost(state: State, worker: Worker) -> None:
    """Closes the worker's stream without sending it assignments.

    An empty set of assignments would make it kill an attempt that it can still get back.
    """
    if not worker.lost:
        state.workers.set_lost(worker)
        state.touch(Table.WORKERS, worker.name)
        state.changes.hang_up.add(worker.name)


def evict(state: State, now: float, worker: Worker, why: str) -> None:
    """Loses a worker and its jobs at once."""
    mark_lost(state, worker)
    for job_id in sorted(worker.holding):
        attempts.lose(state, now, state.jobs[job_id], worker, why)


def end_blackout(state: State, now: float, first: Worker) -> None:
    """Ends a blackout when the first remote worker returns, and gives the others a TTL to follow.

    Otherwise the first worker would take the jobs that the others still run.
    """
    if not state.blackout or _is_local(state, first):
        return
    state.blackout = False
    until = now + state.settings.worker_ttl
    for worker in state.workers.values():
        worker.grace_until = max(worker.grace_until, until)
        for job_id in worker.reopenable_jobs:
            job = state.jobs.get(job_id)
            if job is not None and job.reopenable:
                jobs.dequeue(state, job)
                job.not_before = max(job.not_before, until)
                state.save(job)
                jobs.enqueue(state, now, job)


def _looks_like_blackout(state: State, now: float, worker: Worker) -> bool:
    """When most remote nodes fall silent together, the coordinator's own link has probably failed."""
    has_had_grace = worker.grace_until > 0
    if has_had_grace or _is_local(state, worker):
        return False
    silences = []
    for peers in state.workers.nodes.values():
        if heard := [w.heard_at for w in peers if not (w.lost or _is_local(state, w))]:
            silences.append(now - max(heard))
    two_beats = 2 * state.settings.worker_ttl / BEATS_PER_TTL
    long_enough = max((now - worker.heard_at) / 2, two_beats)
    silent_nodes = len([silence for silence in silences if silence >= long_enough])
    return silent_nodes >= 2 and silent_nodes > len(silences) / 2


def _begin_blackout(state: State, now: float) -> None:
    state.blackout = True
    for worker in state.workers.present:
        if not _is_local(state, worker):
            worker.grace_until = now + 2 * state.settings.worker_ttl


def _is_local(state: State, worker: Worker) -> bool:
    """Whether the worker was started beside the coordinator, with the token from its settings."""
    token = state.tokens.get(worker.record.token)
    return token is not None and token.configured
