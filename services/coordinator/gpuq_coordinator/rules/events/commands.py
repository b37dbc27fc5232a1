"""What users do to jobs: cancel, update and remove."""

from collections.abc import Iterable, Sequence

from gpuq_coordinator.rules.lifecycle import (
    accounting,
    attempts,
    checkpoints,
    cost_limits,
    dependencies,
    exports,
    jobs,
)
from gpuq_coordinator.rules.lifecycle.endings import kept, unstored
from gpuq_coordinator.rules.model import requirements, specs
from gpuq_coordinator.rules.model.records import FINAL, Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler.assign import schedule
from gpuq_coordinator.rules.views import describe, reasons, selection
from gpuq_sdk.contract import values
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import JobRecord, TrashRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_CANCEL

_OF_ANY_JOB = {"selector", "dry_run", "share", "fetched", "export"}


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
    return after_change(state, now, chosen)


def is_for_any_job(request: api.UpdateJobsRequest) -> bool:
    """Whether the update changes only what a finished job has too."""
    return {field.name for field, _ in request.ListFields()} <= _OF_ANY_JOB


def on_update(
    state: State,
    now: float,
    caller: Caller,
    request: api.UpdateJobsRequest,
    finished_ids: Sequence[int] = (),
) -> api.UpdateJobsResponse:
    """`finished_ids` are those that the selector matched in etcd, if is_for_any_job()."""
    if {field.name for field, _ in request.ListFields()} <= {"selector", "dry_run"}:
        raise InvalidArgumentError(
            "say what to change: --priority, --time-limit, --max-cost, --class, --worker, --exclude, "
            "--export or --share"
        )
    specs.check_pattern_count(len(request.exclude))
    request.exclude[:] = map(values.parse_excluded, request.exclude[:])
    if request.target and request.classes:
        raise InvalidArgumentError("give either --class or --worker, not both")
    specs.check_placement(request.classes, request.target)
    specs.check_seconds("--time-limit", request.time_limit_seconds)
    specs.check_max_cost(request.max_cost)
    chosen = list(selection.unfinished(state, selection.for_change(caller, request.selector)))
    if is_for_any_job(request):
        chosen += selection.finished_among(state, list(finished_ids), FINAL)
        chosen.sort(key=lambda job: job.id)
    else:
        unfinished = set(pb.JobState.values()) - FINAL
        selection.check_states(state, request.selector, unfinished, "an unfinished job")
    selection.check_owner(caller, chosen)

    for job in () if is_for_any_job(request) else chosen:
        spec = state.spec(job)
        specs.check_pin(spec, request.target)
        specs.check_pattern_count(len({*spec.exclude, *job.exclude, *request.exclude}))

    if request.export:
        exports.check_apart([exports.planned(job, request.export).url for job in chosen])
    warnings = []
    if request.classes and sum(job.target in state.workers for job in chosen) > 1:
        warnings.append("these jobs ran in order on one worker; in a class they run side by side")
    if request.dry_run:
        return api.UpdateJobsResponse(
            jobs=describe.with_reasons(state, now, chosen), warnings=warnings
        )
    for job in chosen:
        _change(state, now, job, request)
    if request.HasField("max_cost"):
        for submission in dict.fromkeys(map(state.submission, chosen)):
            cost_limits.change(state, now, submission, request.max_cost)
    if _moves(request) and chosen:
        unmet = reasons.unmet(state, requirements.needs_of(state, chosen[0]))
        warnings += [unmet[1]] if unmet else []
    return api.UpdateJobsResponse(jobs=after_change(state, now, chosen), warnings=warnings)


def _moves(request: api.UpdateJobsRequest) -> bool:
    return request.HasField("target") or bool(request.classes)


def _change(state: State, now: float, job: JobRecord, request: api.UpdateJobsRequest) -> None:
    if request.HasField("share"):
        job.is_shared = request.share
    if request.HasField("export"):
        exports.change(state, job, request.export)
    if request.fetched:
        unstored.note_fetched(state, job)
    state.save(job)
    if is_for_any_job(request):
        return
    job.exclude[:] = [
        *(each for each in job.exclude if each not in request.exclude),
        *request.exclude,
    ]
    jobs.dequeue(state, job)
    state.queue.wake_pinned(job.target)
    if request.HasField("priority"):
        job.priority = request.priority
    if request.HasField("time_limit_seconds"):
        job.time_limit_seconds = request.time_limit_seconds
    if _moves(request):
        job.target = request.target
        job.classes[:] = sorted({name.lower() for name in request.classes})
        del job.rejected_by[:]
    if job.state == pb.JOB_STATE_QUEUED:
        jobs.enqueue(state, now, job)
    else:
        state.runs.apply_update(job)
        attempts.redispatch(state, job)


def on_remove(
    state: State, now: float, caller: Caller, request: api.RemoveJobsRequest, ids: list[int]
) -> list[pb.Job]:
    """`ids` are the finished jobs that the selector matched when etcd was searched."""
    specs.check_seconds("--older-than", request.older_than_seconds)
    selection.check_states(state, request.selector, FINAL, "a finished job")
    chosen = selection.finished_among(state, ids, FINAL)
    if request.HasField("older_than_seconds"):
        # Age alone removes nothing that is still needed, or that is nowhere else.
        chosen = [
            job for job in chosen if _has_expired(state, now, job, request.older_than_seconds)
        ]
    selection.check_owner(caller, chosen)
    for job in chosen:
        if exports.is_due(job) and not request.checkpoints:
            raise StateError(
                f"the result of job {job.id} has not been exported yet; wait for that, or give it up "
                f"with `gpuqctl update {job.id} --export ''`"
            )
        if state.jobs.is_needed(job.id):
            sweeps = dependencies.submissions_naming(state, job.id)
            needers = [*state.jobs.successors.get(job.id, ()), *(min(s.unfinished) for s in sweeps)]
            raise StateError(
                f"job {job.id} is still needed by unfinished {format_ids(needers)}; "
                "wait for those or cancel them first"
            )
    if not request.dry_run:
        for job in chosen:
            (checkpoints.drop_all if request.checkpoints else _discard)(state, job)
    return [describe.as_stored(job) for job in chosen]


def on_expiry(state: State, now: float, ids: list[int], keep: float) -> None:
    """Removes those of these jobs that ended more than `keep` seconds ago."""
    for job in selection.finished_among(state, ids, FINAL):
        if _has_expired(state, now, job, keep):
            _discard(state, job)


def _has_expired(state: State, now: float, job: JobRecord, keep: float) -> bool:
    is_held = any(map(unstored.holds, unstored.holders(state, job).values()))
    is_needed = state.jobs.is_needed(job.id) or exports.is_due(job)
    return job.finished_at <= now - keep and not (is_held or is_needed)


def _discard(state: State, job: JobRecord) -> None:
    # The job's record goes first. The trash record makes sure that the collector deletes its data.
    kept.end(state, job)
    unstored.give_up(state, job)
    accounting.keep_in_ledger(state, job)
    area = job.area if job.attempts else ""
    state.trash[job.id] = TrashRecord(job_id=job.id, submission_id=job.submission_id, area=area)
    state.delete(Table.JOBS, job.id)
    state.touch(Table.TRASH, job.id)


def after_change(state: State, now: float, records: Iterable[JobRecord]) -> list[pb.Job]:
    """Describes jobs that a rule has just changed, once those that can start have started."""
    schedule(state, now)
    return describe.with_reasons(state, now, records)
