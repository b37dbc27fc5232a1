"""What users do to jobs: cancel, update, retry and remove."""

from collections.abc import Container

from gpuq_coordinator.rules import (
    attempts,
    checkpoints,
    jobs,
    outputs,
    reasons,
    selection,
    specs,
    views,
)
from gpuq_coordinator.rules.state import FINAL, Caller, State, Table
from gpuq_sdk.checkpoints import find_checkpoint
from gpuq_sdk.contract import MAX_REQUEST_ID
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.units import format_ids
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import JobRecord, TrashRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL

RETRIABLE = frozenset({pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED})


def cancel(
    state: State, now: float, caller: Caller, request: api.CancelJobsRequest
) -> list[pb.Job]:
    chosen = list(selection.unfinished(state, selection.for_change(caller, request.selector)))
    selection.check_owner(caller, chosen)
    why = f"cancelled by {caller.name}"
    # Dependants first, so that they end as cancelled rather than as failed by their dependency.
    for job in () if request.dry_run else reversed(chosen):
        if job.state == pb.JOB_STATE_QUEUED:
            jobs.finish(state, now, job, pb.JOB_STATE_CANCELLED, message=why)
        elif job.state not in FINAL:
            attempts.request_stop(state, now, job, STOP_CANCEL, why)
    return views.after_change(state, now, chosen)


def update(
    state: State, now: float, caller: Caller, request: api.UpdateJobsRequest
) -> api.UpdateJobsResponse:
    specs.refuse_unknown_fields(request)
    moves = request.HasField("target") or bool(request.classes)
    if not (moves or request.HasField("priority") or request.HasField("time_limit_seconds")):
        raise InvalidArgumentError(
            "say what to change: --priority, --time-limit, --class or --worker"
        )
    if request.target and request.classes:
        raise InvalidArgumentError("give either --class or --worker, not both")
    specs.check_placement(request.classes, request.target)
    specs.check_seconds("--time-limit", request.time_limit_seconds)
    chosen = list(selection.unfinished(state, selection.for_change(caller, request.selector)))
    _check_states(state, request.selector, set(pb.JobState.values()) - FINAL, "an unfinished job")
    selection.check_owner(caller, chosen)

    warnings = []
    if request.classes and sum(job.target in state.workers for job in chosen) > 1:
        warnings.append("these jobs ran in order on one worker; in a class they run side by side")
    for job in () if request.dry_run else chosen:
        _change(state, now, job, request, moves)
    if moves and chosen and not request.dry_run:
        warnings += filter(None, [reasons.unmet(state, jobs.needs_of(state, chosen[0]))])
    return api.UpdateJobsResponse(jobs=views.after_change(state, now, chosen), warnings=warnings)


def _change(
    state: State, now: float, job: JobRecord, request: api.UpdateJobsRequest, moves: bool
) -> None:
    jobs.dequeue(state, job)
    jobs.wake_line(state, job.target)
    preemptible = attempts.spare_from_preemption(state, job)
    if request.HasField("priority"):
        job.priority = request.priority
    if request.HasField("time_limit_seconds"):
        job.time_limit_seconds = request.time_limit_seconds
    if moves:
        job.target = request.target
        job.classes[:] = sorted({name.lower() for name in request.classes})
        del job.rejected_by[:]
    state.save(job)
    if preemptible:
        state.preemptible.setdefault(job.priority, set()).add(job.id)
        state.lanes.woken.update(dict.fromkeys(state.lanes.by_needs.values()))
    if job.state == pb.JOB_STATE_QUEUED:
        jobs.enqueue(state, now, job)
    else:
        attempts.note_move(state, job)
        attempts.redispatch(state, job)


def retry(
    state: State, now: float, caller: Caller, request: api.RetryJobsRequest, ids: list[int]
) -> list[pb.Job]:
    """`ids` are the finished jobs that the selector matched when etcd was searched."""
    specs.refuse_unknown_fields(request)
    if retried := _retried_by(state, request, ids):
        return views.after_change(state, now, retried)
    _check_states(state, request.selector, RETRIABLE, "a failed or cancelled job")
    named = _finished(state, ids, RETRIABLE)
    selection.check_owner(caller, named)
    if request.checkpoint:
        _check_chosen_checkpoint(named, request)
    chosen = _with_dependants(state, named)
    state.recall(Table.SUBMISSIONS, (job.submission_id for job in chosen.values()))
    sources = {job.submission_id: jobs.named_jobs(state.spec(job)) for job in chosen.values()}
    state.recall(Table.JOBS, (i for named_ids in sources.values() for i in named_ids))
    state.recall(Table.JOBS, (job.previous for job in chosen.values() if job.previous))
    for job in named:
        _check_retriable(state, job, chosen)
    # A dependant that cannot run again stays failed, and must not hold back its cause.
    able = (job for _, job in sorted(chosen.items()) if not _lacks_uploads(state, job))
    revived = [job for job in able if not _missing_source(state, job)]
    for job in revived if request.fresh else ():
        for other in (state.submissions[i] for i in state.dependants.get(job.id, ())):
            if other.record.spec.resume_from == job.id:
                raise StateError(
                    f"job {min(other.unfinished)} resumes from job {job.id}, whose checkpoints "
                    "--fresh would drop; wait for it or cancel it first"
                )
    if not request.dry_run:
        if request.checkpoint:
            checkpoints.put_first(named[0], request.checkpoint)
        for job in revived:
            job.retry_request_id = request.request_id[:MAX_REQUEST_ID]
            _reset(state, job, fresh=request.fresh)
        for job in revived:
            jobs.track(state, now, job)
        jobs.regate(state, now, revived)
        for job in revived:
            if job.state == pb.JOB_STATE_QUEUED:
                jobs.enqueue(state, now, job)
    return views.after_change(state, now, revived)


def _retried_by(state: State, request: api.RetryJobsRequest, ids: list[int]) -> list[JobRecord]:
    """The jobs that this same request has retried already, if its answer was lost."""
    if not request.request_id:
        return []
    selection.id_ranges(state, request.selector)
    state.recall(Table.JOBS, ids)
    named = (state.jobs.get(i) for i in sorted({*ids, *selection.singled_out(request.selector)}))
    request_id = request.request_id[:MAX_REQUEST_ID]
    return [job for job in named if job is not None and job.retry_request_id == request_id]


def removed_already(state: State, now: float, selector: api.Selector) -> list[int]:
    """Those of the jobs that a selector names one by one which have existed, and are gone."""
    ids = [i for i in selection.singled_out(selector) if 0 < i <= state.cluster.last_job_id]
    state.recall(Table.JOBS, ids)
    return [job_id for job_id in ids if job_id not in state.jobs]


def _check_chosen_checkpoint(named: list[JobRecord], request: api.RetryJobsRequest) -> None:
    if request.fresh:
        raise InvalidArgumentError("--fresh contradicts --checkpoint; leave one out")
    if len(named) != 1:
        raise InvalidArgumentError(
            "each job numbers its own checkpoints; give --checkpoint one job"
        )
    find_checkpoint(named[0].id, named[0].checkpoints, request.checkpoint)


def _with_dependants(state: State, named: list[JobRecord]) -> dict[int, JobRecord]:
    chosen, front = {job.id: job for job in named}, named
    while front:
        ids = {i for job in front for i in job.dependants_failed} - chosen.keys()
        failed = _finished(state, sorted(ids), RETRIABLE)
        front = [job for job in failed if job.reason == pb.REASON_DEPENDENCY_FAILED]
        chosen.update((job.id, job) for job in front)
    return chosen


def _lacks_uploads(state: State, job: JobRecord) -> bool:
    submission = state.submission(job)
    return bool(submission.record.awaited) and not submission.unfinished


def _missing_source(state: State, job: JobRecord) -> int:
    """A removed job that this one cannot do without."""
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
    for source_id in (job.previous, *jobs.must_succeed(submission.record.spec)):
        source = state.jobs.get(source_id)
        if source is not None and source.state in RETRIABLE and source_id not in chosen:
            raise StateError(
                f"job {job.id} depends on job {source_id}, which is {views.state_name(source)}; "
                f"run `gpuqctl retry {source_id} {job.id}`"
            )


def _reset(state: State, job: JobRecord, fresh: bool) -> None:
    job.state, job.reason, job.message = pb.JOB_STATE_QUEUED, pb.REASON_UNSPECIFIED, ""
    job.finished_at = job.not_before = 0
    job.failures = job.losses = 0
    del job.dependants_failed[:], job.rejected_by[:]
    if fresh and job.attempts:
        del job.checkpoints[:]
        outputs.drop_result(state, job)
        job.failed_resumes = 0
        state.changes.untidy_jobs.add(job.id)
    state.save(job)


def remove(
    state: State, now: float, caller: Caller, request: api.RemoveJobsRequest, ids: list[int]
) -> list[pb.Job]:
    _check_states(state, request.selector, FINAL, "a finished job")
    chosen = _finished(state, ids, FINAL)
    selection.check_owner(caller, chosen)
    for job in chosen:
        if state.needed(job.id):
            sweeps = (state.submissions[i] for i in state.dependants.get(job.id, ()))
            needers = [*state.successors.get(job.id, ()), *(min(s.unfinished) for s in sweeps)]
            raise StateError(
                f"job {job.id} is still needed by unfinished {format_ids(needers)}; "
                "wait for those or cancel them first"
            )
    for job in () if request.dry_run else chosen:
        _discard(state, job)
    return [views.as_stored(job) for job in chosen]


def expire(state: State, now: float, ids: list[int], keep: float) -> None:
    """Removes those of these jobs that ended more than `keep` seconds ago."""
    for job in _finished(state, ids, FINAL):
        if job.finished_at <= now - keep and not state.needed(job.id):
            _discard(state, job)


def _discard(state: State, job: JobRecord) -> None:
    # The pointer goes first; the trash record makes sure that the data follows.
    area = job.area if job.attempts else ""
    state.trash[job.id] = TrashRecord(job_id=job.id, submission_id=job.submission_id, area=area)
    state.delete(Table.JOBS, job.id)
    state.touch(Table.TRASH, job.id)


def _finished(state: State, ids: list[int], states: frozenset[int]) -> list[JobRecord]:
    state.recall(Table.JOBS, ids)
    return [job for i in ids if (job := state.jobs.get(i)) is not None and job.state in states]


def _check_states(state: State, selector: api.Selector, allowed: Container[int], what: str) -> None:
    selection.id_ranges(state, selector)
    for job_id in () if selector.states else selection.singled_out(selector):
        job = state.jobs[job_id]
        if job.state not in allowed:
            remedy = "; cancel it or wait for it first" if job.state not in FINAL else ""
            if job.state == pb.JOB_STATE_COMPLETED and allowed is RETRIABLE:
                remedy = f"; `gpuqctl rerun {job_id}` runs it again as a new job"
            raise StateError(
                f"job {job_id} is {views.state_name(job)}, and this needs {what}{remedy}"
            )
