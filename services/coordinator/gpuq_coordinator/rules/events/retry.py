"""Queues failed or cancelled jobs again, together with the jobs that failed because of them."""

from gpuq_coordinator.rules.events import commands
from gpuq_coordinator.rules.lifecycle import attempts, checkpoints, dependencies, jobs
from gpuq_coordinator.rules.lifecycle.endings import kept, resumes, unstored
from gpuq_coordinator.rules.model import snapshots, specs
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe, privacy, selection
from gpuq_coordinator.rules.views.selection import RETRIABLE
from gpuq_sdk.contract.checkpoints import find_checkpoint
from gpuq_sdk.contract.limits import MAX_REQUEST_ID
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import JobRecord


def on_retry(
    state: State, now: float, caller: Caller, request: api.RetryJobsRequest, ids: list[int]
) -> list[pb.Job]:
    """`ids` are the finished jobs that the selector matched when etcd was searched."""
    if retried := _retried_by(state, request, ids):
        return commands.after_change(state, now, retried)
    selection.check_states(state, request.selector, RETRIABLE, "a failed or cancelled job")
    named = selection.finished_among(state, ids, RETRIABLE)
    selection.check_owner(caller, named)
    if request.checkpoint:
        _check_chosen_checkpoint(named, request)
    chosen = _with_dependants(state, named)
    state.recall(Table.SUBMISSIONS, (job.submission_id for job in chosen.values()))
    sources = {job.submission_id: specs.named_jobs(state.spec(job)) for job in chosen.values()}
    state.recall(Table.JOBS, (i for named_ids in sources.values() for i in named_ids))
    state.recall(Table.JOBS, (job.previous for job in chosen.values() if job.previous))
    to_store = [job for job in named if _is_to_be_stored(state, job, request)]
    for job in named:
        _check_retriable(state, job, chosen)
        for source_id in (job.previous, *specs.read_jobs(state.spec(job))):
            if source_id:
                privacy.check_readable(caller, state.jobs[source_id])
    # A dependant that cannot run again stays failed, and does not block the other jobs' retry.
    able = (job for _, job in sorted(chosen.items()) if not _lacks_uploads(state, job))
    revived = [job for job in able if not _missing_source(state, job)]
    if request.fresh:
        for job in revived:
            _check_that_none_resumes_from(state, job)
    if not request.dry_run:
        if request.checkpoint:
            checkpoints.put_first(named[0], request.checkpoint)
        for job in revived:
            job.retry_request_id = request.request_id[:MAX_REQUEST_ID]
            _reset(state, job, fresh=request.fresh)
        for job in revived:
            jobs.track(state, now, job)
        jobs.make_dependants_wait(state, now, revived)
        for job in revived:
            if job in to_store:
                attempts.reopen_to_store(state, job)
            elif job.state == pb.JOB_STATE_QUEUED:
                jobs.enqueue(state, now, job)
    return commands.after_change(state, now, revived)


def _is_to_be_stored(state: State, job: JobRecord, request: api.RetryJobsRequest) -> bool:
    """Whether the retry only stores the result that the job has left on its nodes."""
    holders = unstored.holders(state, job)
    if request.fresh or request.checkpoint or not (job.result_is_unstored and holders):
        return False
    away = [worker.name for worker in holders.values() if not worker.connected]
    away += (
        each.worker for each in members_of(job.attempts[-1]) if each.worker not in state.workers
    )
    if away:
        raise StateError(
            f"the result of job {job.id} cannot be stored while {away[0]} is away; fetch it or try "
            "again later, or give it up and run the job again with --checkpoint N or --fresh"
        )
    return True


def _retried_by(state: State, request: api.RetryJobsRequest, ids: list[int]) -> list[JobRecord]:
    """The jobs that this same request has retried already, if its answer was lost."""
    if not request.request_id:
        return []
    selection.id_ranges(state, request.selector)
    state.recall(Table.JOBS, ids)
    named = (state.jobs.get(i) for i in sorted({*ids, *selection.singled_out(request.selector)}))
    request_id = request.request_id[:MAX_REQUEST_ID]
    return [job for job in named if job is not None and job.retry_request_id == request_id]


def _check_that_none_resumes_from(state: State, job: JobRecord) -> None:
    for other in dependencies.submissions_naming(state, job.id):
        if other.record.spec.resume_from == job.id:
            raise StateError(
                f"job {min(other.unfinished)} resumes from job {job.id}, whose checkpoints "
                "--fresh would drop; wait for it or cancel it first"
            )


def _check_chosen_checkpoint(named: list[JobRecord], request: api.RetryJobsRequest) -> None:
    if request.fresh:
        raise InvalidArgumentError("--fresh contradicts --checkpoint; leave one out")
    if len(named) != 1:
        raise InvalidArgumentError(
            "each job numbers its own checkpoints; give --checkpoint one job"
        )
    find_checkpoint(named[0].id, named[0].checkpoints, request.checkpoint)


def _with_dependants(state: State, named: list[JobRecord]) -> dict[int, JobRecord]:
    chosen = {job.id: job for job in named}
    front = named
    while front:
        ids = {i for job in front for i in job.dependants_failed} - chosen.keys()
        failed = selection.finished_among(state, sorted(ids), RETRIABLE)
        front = [job for job in failed if job.reason == pb.REASON_DEPENDENCY_FAILED]
        chosen.update((job.id, job) for job in front)
    return chosen


def _lacks_uploads(state: State, job: JobRecord) -> bool:
    submission = state.submission(job)
    return bool(submission.record.awaited) and not submission.unfinished


def _missing_source(state: State, job: JobRecord) -> int:
    """Returns the id of a removed job that this job needs, or 0."""
    spec = state.spec(job)
    data = [job.previous, spec.resume_from, *(each.job_id for each in spec.inputs)]
    order = [] if job.attempts else spec.after
    return next((i for i in (*data, *order) if i and i not in state.jobs), 0)


def _check_retriable(state: State, job: JobRecord, chosen: dict[int, JobRecord]) -> None:
    if missing := _missing_source(state, job):
        raise StateError(f"job {job.id} needs job {missing}, which has been removed; submit again")
    submission = state.submission(job)
    if _lacks_uploads(state, job):
        raise StateError(f"the inputs of job {job.id} never arrived; submit it again")
    spec = submission.record.spec
    if spec.resume_checkpoint and not job.checkpoints:
        source_checkpoints = state.jobs[spec.resume_from].checkpoints
        find_checkpoint(spec.resume_from, source_checkpoints, spec.resume_checkpoint)
    for source_id in (job.previous, *specs.must_succeed(submission.record.spec)):
        source = state.jobs.get(source_id)
        is_needed = source_id == job.previous or dependencies.breaks(state, spec, source_id)
        if (
            source is not None
            and source.state in RETRIABLE
            and is_needed
            and source_id not in chosen
        ):
            raise StateError(
                f"job {job.id} depends on job {source_id}, which is {describe.state_name(source)}; "
                f"run `gpuqctl retry {source_id} {job.id}`"
            )


def _reset(state: State, job: JobRecord, *, fresh: bool) -> None:
    job.state = pb.JOB_STATE_QUEUED
    job.reason = pb.REASON_UNSPECIFIED
    job.message = ""
    job.finished_at = job.not_before = 0
    job.failures = job.losses = job.lost_rentals = 0
    job.has_blamed_worker = False
    kept.end(state, job)
    resumes.reset(job, fresh=fresh)
    del job.dependants_failed[:], job.rejected_by[:]
    if fresh and job.attempts:
        del job.checkpoints[:], job.spare_results[:]
        snapshots.drop_result(state, job)
        job.failed_resumes = 0
        job.void_attempts = len(job.attempts)
        job.metrics.clear()
        job.readings.clear()
        job.starts_clean = False
        state.changes.jobs_to_collect.add(job.id)
    state.save(job)
