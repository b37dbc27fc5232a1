"""Rebuilds the queue and the open attempts from the stored records, when a coordinator takes the lead."""

from gpuq_coordinator.rules.lifecycle import attempts, jobs, liveness
from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.model.records import FINAL, OPEN, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.members import members_of, teams_of, workers_of
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.fleet_pb2 import WorkerInfo
from gpuq_sdk.v1.records_pb2 import WorkerRecord


def on_new_term(state: State, now: float, workers: list[WorkerRecord]) -> None:
    """The state must already hold every stored record except the workers and the finished jobs."""
    unfinished = [job for _, job in sorted(state.jobs.items()) if job.state not in FINAL]
    submissions = {job.submission_id for job in unfinished}
    state.recall(Table.SUBMISSIONS, sorted(submissions))
    named = [i for s in submissions for i in specs.named_jobs(state.submissions[s].record.spec)]
    state.recall(Table.JOBS, [*named, *(job.previous for job in unfinished if job.previous)])

    state.supplier.begin_term(now)
    for record in workers:
        state.workers.add(record).heard_at = record.lost_at or now
    for job in unfinished:
        jobs.track(state, now, job)
    for job in unfinished:
        if job.state in OPEN:
            # A commit of several transactions may have been cut off before a new worker's record.
            for name in set(workers_of(job.attempts[-1])) - state.workers.keys():
                stranger = WorkerRecord(info=WorkerInfo(name=name, node=name))
                state.workers.add(stranger).heard_at = now
            teams = teams_of(job.attempts[-1])
            attempts.occupy(state, job, [[state.workers[name] for name in team] for team in teams])
        elif job.state == pb.JOB_STATE_QUEUED:
            jobs.enqueue(state, now, job)
            for member in members_of(job.attempts[-1]) if job.reopenable else ():
                if member.worker in state.workers:
                    state.workers[member.worker].reopenable_jobs.add(job.id)
    state.ticked_at = now
    liveness.begin_grace(state, now, 2 * state.settings.worker_ttl)
