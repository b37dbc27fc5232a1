"""What happens because time has passed: losses, the grace after an outage, and time-outs."""

from heapq import heappop

from gpuq_coordinator.rules import attempts, jobs, lookahead, suspects, workers
from gpuq_coordinator.rules.state import State, Worker, seconds_of
from gpuq_sdk.contract import BEATS_PER_TTL
from gpuq_sdk.units import format_duration
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL, Ending

TICK_SECONDS = 0.2
# Beats that arrived during a short stall are still in the socket; this is time to read them.
HICCUP_SECONDS = 0.6


def tick(state: State, now: float) -> None:
    """Runs only while the coordinator leads and reaches etcd, so a gap is an outage of its own."""
    gap, state.ticked_at = now - state.ticked_at, now
    ttl = state.settings.worker_ttl
    if gap > max(ttl / 3, HICCUP_SECONDS):
        begin_grace(state, now, 2 * ttl)
    elif gap > HICCUP_SECONDS:
        begin_grace(state, now, HICCUP_SECONDS)

    for worker in list(state.present):
        if 0 < worker.aside_until <= now:
            suspects.restore(state, worker)
        if now - worker.heard_at >= worker.patience and now >= worker.spared_until:
            _judge_silence(state, now, worker)
    while state.pauses and state.pauses[0][0] <= now:
        if job := state.jobs.get(heappop(state.pauses)[1]):
            jobs.admit(state, now, job)
    _expire_reviews(state, now)
    _expire_uploads(state, now)
    if int(now) != int(now - gap):
        lookahead.plan(state)


def begin_grace(state: State, now: float, seconds: float) -> None:
    """Nobody could reach the coordinator, so nobody's silence counts. A beat ends it for one."""
    for worker in state.present:
        worker.spared_until = max(worker.spared_until, now + seconds)
    if seconds > HICCUP_SECONDS:
        for submission_id in state.awaiting_upload:
            state.submissions[submission_id].upload_progress_at = now


def lease_expired(state: State, now: float, name: str) -> None:
    if worker := state.workers.get(name):
        worker.lease_alive = False


def _judge_silence(state: State, now: float, worker: Worker) -> None:
    if worker.lost and not worker.holding:
        return
    silence, ttl = now - worker.heard_at, state.settings.worker_ttl
    expired = not worker.lease_alive and silence >= ttl
    overdue = []
    for job_id in sorted(worker.holding):
        limit = attempts.lost_after(state, state.jobs[job_id], worker)
        limit = min(limit, ttl) if state.jobs[job_id].stop == STOP_CANCEL else limit
        if silence >= limit and (expired or worker.lost or limit < ttl):
            overdue.append(state.jobs[job_id])
    if not (expired or overdue):
        return
    if not worker.lost and _begins_blackout(state, now, worker):
        return
    workers.mark_lost(state, worker)
    for job in overdue:
        lead = state.runs[job.id].workers[0]
        if now - lead.heard_at >= silence / 2:
            workers.mark_lost(state, lead)
        why = f"{worker.name} was silent for {format_duration(silence)}"
        attempts.lose(state, now, job, worker, why, silent=True)


def _begins_blackout(state: State, now: float, worker: Worker) -> bool:
    """When most remote nodes fall silent together, it is likelier our own link than theirs."""
    if worker.spared_until or workers.is_local(state, worker):
        return False
    remote = silent = 0
    long_enough = max((now - worker.heard_at) / 2, 2 * state.settings.worker_ttl / BEATS_PER_TTL)
    for peers in state.nodes.values():
        heard = [w.heard_at for w in peers if not w.lost and not workers.is_local(state, w)]
        remote += bool(heard)
        silent += bool(heard) and now - max(heard) >= long_enough
    if silent < 2 or silent * 2 <= remote:
        return False
    state.blackout = True
    for other in state.workers.values():
        if not workers.is_local(state, other):
            other.spared_until = now + 2 * state.settings.worker_ttl
    return True


def _expire_reviews(state: State, now: float) -> None:
    for job_id in sorted(state.in_review):
        job, worker = state.jobs[job_id], state.runs[job_id].workers[0]
        limit = worker.record.info.approval_timeout_seconds
        if worker.connected and now - seconds_of(job.attempts[-1].started_at) >= limit:
            why = f"nobody approved it on {worker.name} within {format_duration(limit)}"
            attempts.close(state, now, job, Ending(outcome=pb.OUTCOME_REJECTED, message=why))


def _expire_uploads(state: State, now: float) -> None:
    limit = state.settings.upload_timeout
    for submission_id in sorted(state.awaiting_upload):
        submission = state.submissions[submission_id]
        if now - submission.upload_progress_at < limit:
            continue
        names = ", ".join(
            n if n != "." else "the workdir" for n in sorted(submission.record.awaited)
        )
        why = f"the upload of {names} made no progress for {format_duration(limit)}; submit again"
        for job_id in sorted(submission.unfinished):
            if job_id in submission.unfinished:
                job = state.jobs[job_id]
                jobs.finish(state, now, job, pb.JOB_STATE_FAILED, pb.REASON_UPLOAD_TIMEOUT, why)
