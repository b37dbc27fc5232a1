"""Turns a submit request into jobs."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field

from gpuq_coordinator.rules.events import commands
from gpuq_coordinator.rules.lifecycle import exports, jobs
from gpuq_coordinator.rules.model import requirements, snapshots, specs
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_coordinator.rules.views import describe, mistakes, privacy, reasons, secrets
from gpuq_sdk.contract.checkpoints import find_checkpoint
from gpuq_sdk.contract.limits import MAX_SPEC, WORKDIR
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.units import MIB, format_size
from gpuq_sdk.errors import AlreadyExistsError, LimitError, NotFoundError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.job_service_pb2 import RerunJobRequest, SubmitJobRequest, SubmitJobResponse
from gpuq_sdk.v1.records_pb2 import JobRecord, RequestRecord, SubmissionRecord

MAX_JOBS_PER_SUBMIT = 100_000
MAX_UNFINISHED = 1_000_000
MAX_PARAM_BYTES = 32 * MIB


@dataclass(frozen=True)
class Origin:
    """Whose jobs these are, and what a rerun takes over from the job before."""

    user: str
    inputs: Mapping[str, pb.Snapshot] = field(default_factory=dict)
    versions: str = ""
    pinned_image: str = ""
    taken_export: str = ""
    """Where the old job's result goes, unless the rerun names its own place."""
    asked: RerunJobRequest | None = None
    """The rerun as it was asked for. A repeat is compared with this, since the old job may have changed."""


def on_submit(
    state: State,
    now: float,
    caller: Caller,
    request: SubmitJobRequest,
    entropy: bytes,
    origin: Origin | None = None,
) -> SubmitJobResponse:
    """`entropy` is random, and keeps the jobs' keys in the store from being guessed."""
    specs.check_request(request)
    origin = origin or Origin(caller.name)
    key = _request_key(caller, request)
    if is_repeat(state, now, caller, request):
        return _repeat(state, now, request, origin, state.requests[key])

    _check_count(state, request)
    _check_references(state, Caller(origin.user, caller.admin), request)
    record, warnings = _submission(state, origin, request)
    made = list(_expand(state, now, request, record, entropy))
    record.count = len(made)
    exports.check_apart(
        [url for url in (origin.taken_export, *(job.export.url for job in made)) if url]
    )
    record.rehearser = made[0].id if request.spec.rehearse else 0
    warnings += _order_warnings(request) + list(mistakes.find(record, made[0]))
    if unmet := reasons.unmet(state, requirements.needs_from(state, made[0], record)):
        warnings.append(
            f"{unmet[1]}; it waits until a worker that fits joins{state.supplier.outlook()}"
        )
    if request.dry_run:
        previews = [describe.preview(job, record) for job in made]
        return SubmitJobResponse(jobs=previews, warnings=warnings)

    state.submissions[record.id] = Submission(record)
    state.touch(Table.SUBMISSIONS, record.id)
    for snapshot in record.inputs.values():
        if record.id not in state.inputs[snapshot.id].submission_ids:
            state.inputs[snapshot.id].submission_ids.append(record.id)
            state.touch(Table.INPUTS, snapshot.id)
    state.cluster.last_job_id = made[-1].id
    state.touch(Table.CLUSTER)
    if request.request_id:
        state.requests[key] = RequestRecord(
            fingerprint=_fingerprint(request, origin), submission_id=record.id
        )
        # No client can repeat a random id later, so its record is deleted with the jobs.
        if request.request_id_is_random:
            record.request_key = key
        state.touch(Table.REQUESTS, key)
        state.evictable.add((Table.REQUESTS, key))
    for job in made:
        state.jobs[job.id] = job
        state.save(job)
        jobs.track(state, now, job)
    for job in made:
        if job.state == pb.JOB_STATE_QUEUED:
            jobs.enqueue(state, now, job)
    if made[0].state == pb.JOB_STATE_FAILED:
        warnings.append(f"job {made[0].id} has failed: it {made[0].message}")
    return _response(state, now, record, made, warnings)


def is_repeat(state: State, now: float, caller: Caller, request: SubmitJobRequest) -> bool:
    if not request.request_id or request.dry_run:
        return False
    key = _request_key(caller, request)
    state.recall(Table.REQUESTS, [key])
    return key in state.requests


def _request_key(caller: Caller, request: SubmitJobRequest) -> str:
    return hashlib.sha256(f"{caller.name}/{request.request_id}".encode()).hexdigest()[:32]


def refreshed(state: State, now: float, response: SubmitJobResponse) -> SubmitJobResponse:
    """The answer to a submit, once its URLs have been pinned."""
    if not (ids := [job.id for job in response.jobs if job.id]):
        return response
    state.recall(Table.JOBS, ids)
    made = describe.with_reasons(state, now, map(state.job, ids))
    warnings = list(response.warnings)
    if made[0].reason == pb.REASON_NO_MATCHING_WORKER and not warnings:
        warnings.append(f"{made[0].message}; it waits until a worker that fits joins")
    return SubmitJobResponse(jobs=made, warnings=warnings, awaited_inputs=response.awaited_inputs)


def _response(
    state: State, now: float, record: SubmissionRecord, made: list[JobRecord], warnings: list[str]
) -> SubmitJobResponse:
    awaited = sorted(record.awaited) if record.id in state.jobs.awaiting_upload else []
    return SubmitJobResponse(
        jobs=commands.after_change(state, now, made), warnings=warnings, awaited_inputs=awaited
    )


def _fingerprint(request: SubmitJobRequest, origin: Origin) -> bytes:
    """Hashes a request without its git commit, which may change before the request is repeated."""
    asked = origin.asked
    rerun_of = f"{asked.job_id} {sorted(asked.cleared)}".encode() if asked else b""
    essence = deepcopy(asked.changes if asked else request)
    essence.spec.git_commit = essence.spec.git_describe = ""
    return hashlib.sha256(rerun_of + essence.SerializeToString(deterministic=True)).digest()[:16]


def _repeat(
    state: State, now: float, request: SubmitJobRequest, origin: Origin, earlier: RequestRecord
) -> SubmitJobResponse:
    """Answers a repeated request with the jobs that the first one made."""
    first = earlier.submission_id
    if earlier.fingerprint != _fingerprint(request, origin):
        raise AlreadyExistsError(
            f"request id {request.request_id!r} made job {first}, from a different spec; "
            "use a new --request-id"
        )
    state.recall(Table.SUBMISSIONS, [first])
    record = state.submissions[first].record if first in state.submissions else SubmissionRecord()
    ids = range(first, first + record.count)
    state.recall(Table.JOBS, ids)
    if not (made := [state.jobs[i] for i in ids if i in state.jobs]):
        raise NotFoundError(
            f"request id {request.request_id!r} made job {first}, which has been removed; "
            "use a new --request-id"
        )
    return _response(state, now, record, made, [])


def count_of(request: SubmitJobRequest) -> int:
    grid = math.prod(len(param.values) for param in request.params)
    return grid * max(len(request.scripts), 1) * max(len(request.each), 1)


def _check_count(state: State, request: SubmitJobRequest) -> None:
    count = count_of(request)
    if count > MAX_JOBS_PER_SUBMIT:
        raise LimitError(
            f"this would make {min(count, 10**18):,} jobs, and the limit is "
            f"{MAX_JOBS_PER_SUBMIT:,} a submit; use a smaller grid, or several submits"
        )
    # Each job holds its own values in memory and in etcd.
    each = sum(
        len(p.name) + sum(map(len, p.values)) / max(len(p.values), 1) for p in request.params
    )
    if count * each > MAX_PARAM_BYTES:
        raise LimitError(
            f"the parameters of these {count:,} jobs take {format_size(int(count * each))}, and the "
            f"limit is {format_size(MAX_PARAM_BYTES)}; give a long value with --env or --input"
        )
    if len(state.jobs.unfinished) + count > MAX_UNFINISHED:
        raise LimitError(
            f"the queue holds {len(state.jobs.unfinished):,} unfinished jobs, and the limit is "
            f"{MAX_UNFINISHED:,}; wait for some or cancel them"
        )


def _check_references(state: State, reader: Caller, request: SubmitJobRequest) -> None:
    named = [*specs.named_jobs(request.spec), *request.each]
    state.recall(Table.JOBS, (i for i in named if 0 < i <= state.cluster.last_job_id))
    for job_id in named:
        state.job(job_id)
    for job_id in (*specs.read_jobs(request.spec), *request.each):
        privacy.check_readable(reader, state.jobs[job_id])
    source = request.spec.resume_from
    if source and not snapshots.resume_points(state.jobs[source]):
        remedy = "wait for its first one, or leave out --resume-from"
        if state.jobs[source].finished_at:
            remedy = f"take its result with --input NAME=job:{source}, or leave out --resume-from"
        raise StateError(f"job {source} has no good checkpoint to resume from; {remedy}")
    if number := request.spec.resume_checkpoint:
        find_checkpoint(source, state.jobs[source].checkpoints, number)


def _submission(
    state: State, origin: Origin, request: SubmitJobRequest
) -> tuple[SubmissionRecord, list[str]]:
    record = SubmissionRecord(
        id=state.cluster.last_job_id + 1,
        user=origin.user,
        spec=request.spec,
        max_parallel=request.max_parallel,
        inputs=origin.inputs,
        versions=origin.versions,
        pinned_image=origin.pinned_image,
    )
    record.spec.ClearField("script")
    if request.spec.resume_from:
        source = state.submission(state.jobs[request.spec.resume_from]).record
        record.has_foreign_saves = source.user != origin.user or source.has_foreign_saves
    specs.normalize(record.spec)
    if needed := cuda.needed_by_packages(origin.versions):
        record.gpu_needs.cuda_version = cuda.format_version(needed)
    for name in request.stored_secrets:
        record.spec.secrets[name] = secrets.value_of(state, origin.user, name)
    if record.spec.secrets:
        secrets.check_key(state)
    if record.spec.ByteSize() > MAX_SPEC:
        raise LimitError(
            f"with its stored secrets, the job's spec is over {format_size(MAX_SPEC)}; name fewer"
        )
    notes = []
    for script in specs.scripts_of(request):
        normalized, changes = specs.normalize_script(script)
        record.scripts.append(normalized)
        notes += changes
    if record.ByteSize() > specs.MAX_SCRIPTS + MAX_SPEC:
        raise LimitError(
            "the scripts are over 1 MiB together in UTF-8; submit them in several goes"
        )
    uploads = [each.name for each in request.spec.inputs if not each.job_id]
    if request.spec.workdir:
        uploads.append(WORKDIR)
    for name in uploads:
        if name not in origin.inputs:
            record.awaited.get_or_create(name)
    return record, notes


def _expand(
    state: State, now: float, request: SubmitJobRequest, record: SubmissionRecord, entropy: bytes
) -> Iterator[JobRecord]:
    """Makes one job for each combination of an --each job, the parameters and a script."""
    spec = record.spec
    keys = [param.name for param in request.params]
    grid = list(itertools.product(*(param.values for param in request.params)))
    names = [spec.name or specs.default_name(spec, s) for s in record.scripts or [None]]
    template = JobRecord(
        submission_id=record.id,
        user=record.user,
        state=pb.JOB_STATE_QUEUED,
        priority=spec.priority,
        time_limit_seconds=spec.time_limit_seconds,
        classes=spec.classes,
        target=spec.target,
        submitted_at=now,
        is_shared=spec.share,
    )
    ids = itertools.count(record.id)
    for upstream, values in itertools.product(request.each or [0], grid):
        params = dict(state.jobs[upstream].params) if upstream else {}
        params.update(zip(keys, values, strict=True))
        previous = upstream
        for index, name in enumerate(names):
            job = JobRecord()
            job.CopyFrom(template)
            job.id = next(ids)
            job.script = index
            job.previous = previous
            job.name = specs.check_job_name(specs.fill(name, params))
            job.area = hashlib.blake2b(b"%d" % job.id, key=entropy, digest_size=16).hexdigest()
            for key, value in params.items():
                job.params[key] = value
            specs.check_saved_paths(spec, job)
            if spec.export:
                job.export.CopyFrom(exports.planned(job, spec.export))
            yield job
            if request.chain:
                previous = job.id


def _order_warnings(request: SubmitJobRequest) -> list[str]:
    ordered = request.chain or request.spec.target or request.max_parallel == 1
    if len(request.scripts) > 1 and not ordered:
        return ["these scripts will run side by side; --chain or --worker runs them in order"]
    return []
