"""Rebuilds the indexes from the stored records, when a coordinator takes the lead."""

from gpuq_coordinator.rules import attempts, fleet, jobs, timers
from gpuq_coordinator.rules.state import FINAL, OPEN, State, Table
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.fleet_pb2 import WorkerInfo
from gpuq_sdk.v1.records_pb2 import WorkerRecord


def rebuild(state: State, now: float, workers: list[WorkerRecord]) -> None:
    """The state holds every table but the workers, and of the jobs only the unfinished."""
    unfinished = [job for _, job in sorted(state.jobs.items()) if job.state not in FINAL]
    submissions = {job.submission_id for job in unfinished}
    state.recall(Table.SUBMISSIONS, sorted(submissions))
    named = [i for s in submissions for i in jobs.named_jobs(state.submissions[s].record.spec)]
    state.recall(Table.JOBS, [*named, *(job.previous for job in unfinished if job.previous)])

    state.token_by_hash = {record.hash: record for record in state.tokens.values()}
    for stored in sorted(state.inputs.values(), key=lambda each: each.submission_ids[-1]):
        state.index_input(stored)
    for record in workers:
        fleet.add_worker(state, record).heard_at = record.lost_at or now
    for job in unfinished:
        jobs.track(state, now, job)
    for job in unfinished:
        if job.state in OPEN:
            names = [job.attempts[-1].worker, *job.attempts[-1].partners]
            # A commit of several transactions may have been cut off before a new worker's record.
            for name in set(names) - state.workers.keys():
                stranger = WorkerRecord(info=WorkerInfo(name=name, node=name))
                fleet.add_worker(state, stranger).heard_at = now
            attempts.occupy(state, job, [state.workers[name] for name in names])
        elif job.state == pb.JOB_STATE_QUEUED:
            jobs.enqueue(state, now, job)
            if job.reopenable and job.attempts[-1].worker in state.workers:
                state.workers[job.attempts[-1].worker].orphans.add(job.id)
    state.ticked_at = now
    timers.begin_grace(state, now, 2 * state.settings.worker_ttl)
