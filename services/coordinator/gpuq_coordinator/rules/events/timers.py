"""What happens because time has passed: losses, the grace after an outage, and time-outs."""

from gpuq_coordinator.rules.lifecycle import attempts, cost_limits, jobs, liveness, nodes, notices
from gpuq_coordinator.rules.lifecycle.endings import quarantine
from gpuq_coordinator.rules.lifecycle.liveness import STALL_SECONDS
from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler import prefetch, successors
from gpuq_coordinator.rules.views import access, reasons
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.worker_service_pb2 import Ending

TICK_SECONDS = 0.2


def on_tick(state: State, now: float) -> None:
    """Ticks come only while the coordinator leads and reaches etcd, so a gap between two is an outage."""
    gap, state.ticked_at = now - state.ticked_at, now
    ttl = state.settings.worker_ttl
    if gap > max(ttl / 3, STALL_SECONDS):
        liveness.begin_grace(state, now, 2 * ttl)
    elif gap > STALL_SECONDS:
        liveness.begin_grace(state, now, STALL_SECONDS)

    for worker in list(state.workers.present):
        if 0 < worker.quarantined_until <= now:
            quarantine.lift(state, worker)
        liveness.note_lateness(state, now, worker)
        if now - worker.heard_at >= worker.lost_after and now >= worker.grace_until:
            liveness.judge_silence(state, now, worker)
    for job_id in state.queue.take_due_backoffs(now):
        if job := state.jobs.get(job_id):
            jobs.update_readiness(state, now, job)
    _expire_reviews(state, now)
    _expire_uploads(state, now)
    successors.plan(state, now)
    is_new_second = int(now) != int(now - gap)
    if is_new_second:
        state.downloads.expire(now)
        prefetch.plan(state)
        for node in [node for node, until in state.workers.doubted_nodes.items() if until <= now]:
            del state.workers.doubted_nodes[node]
        state.supplier.review(now)
        cost_limits.review(state, now)
        notices.review(state, now)
    if now // 60 != (now - gap) // 60:
        nodes.depart_long_lost(state, now)


def on_lease_expired(state: State, now: float, name: str) -> None:
    if worker := state.workers.get(name):
        worker.lease_alive = False


def _expire_reviews(state: State, now: float) -> None:
    for job_id in sorted(state.runs.in_review):
        job = state.jobs[job_id]
        waited = now - seconds_of(job.attempts[-1].started_at)
        for member in access.undecided(state, job):
            worker = member.lead
            limit = member.lead.record.info.approval_timeout_seconds
            if worker.connected and waited >= limit:
                why = f"nobody approved it on {worker.name} within {format_duration(limit)}"
                attempts.close(
                    state, now, job, Ending(outcome=pb.OUTCOME_REJECTED, message=why), member
                )
                break


def _expire_uploads(state: State, now: float) -> None:
    limit = state.settings.upload_timeout
    for submission_id in sorted(state.jobs.awaiting_upload):
        submission = state.submissions[submission_id]
        if now - submission.upload_progress_at < limit:
            continue
        names = ", ".join(reasons.awaited_uploads(submission.record))
        why = f"the upload of {names} made no progress for {format_duration(limit)}; submit again"
        for job_id in sorted(submission.unfinished):
            # The job may have just failed along with a job that it depends on.
            if job_id in submission.unfinished:
                job = state.jobs[job_id]
                jobs.finish(state, now, job, pb.JOB_STATE_FAILED, pb.REASON_UPLOAD_TIMEOUT, why)
