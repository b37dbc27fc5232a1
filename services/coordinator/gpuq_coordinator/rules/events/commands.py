"""What users do to jobs: cancel, update and remove."""

from gpuq_coordinator.rules.events import replies
from gpuq_coordinator.rules.lifecycle import accounting, attempts, dependencies, jobs, kept, queue
from gpuq_coordinator.rules.model import requirements, specs
from gpuq_coordinator.rules.model.records import FINAL, Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe, reasons, selection
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.units import format_ids
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import JobRecord, TrashRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL


def on_cancel(
    state: State, now: float, caller: Caller, request: api.CancelJobsRequest
) -> list[pb.Job]:
    chosen = list(selection.unfinished(state, selection.for_change(caller, request.selector)))
    selection.check_owner(caller, chosen)
    why = f"cancelled by {caller.name}"
    if request.dry_run:
        return describe.with_reasons(state, now, chosen)
    # Dependants go first, so that they end as cancelled and not as failed by their dependency.
    for job in reversed(chosen):
        if job.state == pb.JOB_STATE_QUEUED:
            jobs.finish(state, now, job, pb.JOB_STATE_CANCELLED, message=why)
        elif job.state not in FINAL:
            attempts.request_stop(state, now, job, STOP_CANCEL, why)
    return replies.after_change(state, now, chosen)


def on_update(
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
    selection.check_states(
        state, request.selector, set(pb.JobState.values()) - FINAL, "an unfinished job"
    )
    selection.check_owner(caller, chosen)

    for job in chosen:
        specs.check_pin(state.spec(job), request.target)

    warnings = []
    if request.classes and sum(job.target in state.workers for job in chosen) > 1:
        warnings.append("these jobs ran in order on one worker; in a class they run side by side")
    if request.dry_run:
        return api.UpdateJobsResponse(
            jobs=describe.with_reasons(state, now, chosen), warnings=warnings
        )
    for job in chosen:
        _change(state, now, job, request, moves)
    if moves and chosen:
        warnings += filter(None, [reasons.unmet(state, requirements.needs_of(state, chosen[0]))])
    return api.UpdateJobsResponse(jobs=replies.after_change(state, now, chosen), warnings=warnings)


def _change(
    state: State, now: float, job: JobRecord, request: api.UpdateJobsRequest, moves: bool
) -> None:
    queue.dequeue(state, job)
    state.queue.wake_pinned(job.target)
    if request.HasField("priority"):
        job.priority = request.priority
    if request.HasField("time_limit_seconds"):
        job.time_limit_seconds = request.time_limit_seconds
    if moves:
        job.target = request.target
        job.classes[:] = sorted({name.lower() for name in request.classes})
        del job.rejected_by[:]
    state.save(job)
    if job.state == pb.JOB_STATE_QUEUED:
        jobs.enqueue(state, now, job)
    else:
        state.runs.apply_update(job)
        attempts.redispatch(state, job)


def on_remove(
    state: State, now: float, caller: Caller, request: api.RemoveJobsRequest, ids: list[int]
) -> list[pb.Job]:
    """`ids` are the finished jobs that the selector matched when etcd was searched."""
    selection.check_states(state, request.selector, FINAL, "a finished job")
    chosen = selection.finished_among(state, ids, FINAL)
    selection.check_owner(caller, chosen)
    for job in chosen:
        if state.jobs.is_needed(job.id):
            sweeps = dependencies.submissions_naming(state, job.id)
            needers = [*state.jobs.successors.get(job.id, ()), *(min(s.unfinished) for s in sweeps)]
            raise StateError(
                f"job {job.id} is still needed by unfinished {format_ids(needers)}; "
                "wait for those or cancel them first"
            )
    if not request.dry_run:
        for job in chosen:
            _discard(state, job)
    return [describe.as_stored(job) for job in chosen]


def on_expiry(state: State, now: float, ids: list[int], keep: float) -> None:
    """Removes those of these jobs that ended more than `keep` seconds ago."""
    for job in selection.finished_among(state, ids, FINAL):
        if job.finished_at <= now - keep and not state.jobs.is_needed(job.id):
            _discard(state, job)


def _discard(state: State, job: JobRecord) -> None:
    # The job's record goes first. The trash record makes sure that the collector deletes its data.
    kept.end(state, job)
    accounting.keep_in_ledger(state, job)
    area = job.area if job.attempts else ""
    state.trash[job.id] = TrashRecord(job_id=job.id, submission_id=job.submission_id, area=area)
    state.delete(Table.JOBS, job.id)
    state.touch(Table.TRASH, job.id)
