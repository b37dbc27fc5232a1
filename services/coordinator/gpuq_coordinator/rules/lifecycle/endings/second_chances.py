"""The failures that are more likely due to where a job ran than to the job. They spend no retry."""

from collections import Counter

from gpuq_coordinator.rules.lifecycle import jobs
from gpuq_coordinator.rules.model import requirements
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

MAX_CAPABILITY = 100


def grant(state: State, job: JobRecord, worker: Worker, ending: Ending, *, is_blamed: bool) -> bool:
    """Whether the attempt that has just been closed is free. `is_blamed` is the quarantine's verdict."""
    if ending.outcome != pb.OUTCOME_FAILED or job.result_is_unstored:
        return False
    if state.spec(job).no_requeue and ending.started:
        return False
    node = [each.name for each in state.workers.nodes[worker.node]]
    attempt = job.attempts[-1]
    home = job.homecoming
    has_just_come_home = 0 < home.attempt < attempt.number and not any(
        each.saves for each in job.attempts[home.attempt :]
    )
    can_be_replaced = worker.shape.is_rented and not job.target
    if has_just_come_home and not worker.shape.is_rented:
        home.has_failed = True
        job.rejected_by.extend(node)
        why = f"it failed on {worker.name} when it had been moved there to save rent"
    elif ending.lacks_environment and _fits_another(state, job, node):
        job.rejected_by.extend(node)
        why = f"{worker.node} cannot have the environment of the submit's first attempt"
    elif is_blamed and not job.has_blamed_worker:
        if not (can_be_replaced or _fits_another(state, job, [worker.name])):
            return False
        job.has_blamed_worker = True
        job.rejected_by.append(worker.name)
        why = f"its failure is put down to {worker.name}"
    else:
        return False
    jobs.add_note(state, job, f"{why}, so attempt {attempt.number} spends no retry")
    return True


def _fits_another(state: State, job: JobRecord, left_out: list[str]) -> bool:
    needs = requirements.needs_of(state, job)._replace(rejected_by=(*job.rejected_by, *left_out))
    able = Counter(each.node for each in state.workers.present if each.usable and each.suits(needs))
    nodes = sum(count >= needs.team_size for count in able.values())
    return nodes >= needs.nodes and not needs.target


def learn(state: State, now: float, job: JobRecord, shown: pb.GpuNeeds) -> None:
    """An attempt has shown what its software needs, so all jobs of its submit ask for that."""
    submission = state.submission(job)
    known = submission.record.gpu_needs
    before = cuda.Needs.of(known)
    new = cuda.Needs.of(shown)
    if new.version > before.version:
        known.cuda_version = cuda.format_version(new.version)
    if 0 < new.least_capability < MAX_CAPABILITY and 0 <= new.most_capability < MAX_CAPABILITY:
        known.least_capability = new.least_capability
        known.most_capability = new.most_capability
    if cuda.Needs.of(known) != before:
        state.touch(Table.SUBMISSIONS, submission.record.id)
        jobs.update_needs(state, now, submission.unfinished)
