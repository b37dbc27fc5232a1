"""Makes a new submit out of a stored job and the changes that its user asks for."""

from copy import deepcopy

from gpuq_coordinator.rules.events import submit
from gpuq_coordinator.rules.lifecycle import exports
from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import selection
from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_FAILED, JobSpec
from gpuq_sdk.v1.job_service_pb2 import RerunJobRequest, SubmitJobRequest, SubmitJobResponse
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

# When a rerun changes the field named by a key, the fields listed for that key are cleared.
_OUTDATED_BY = {
    "classes": ("target",),
    "target": ("classes",),
    "workdir": ("git_commit", "git_describe"),
    "resume_from": ("resume_checkpoint", "start_over"),
    "on_resume": ("start_over",),
    "start_over": ("resume_from", "resume_checkpoint", "on_resume"),
    "requirements": ("requirements_file", "extras"),
    "requirements_file": ("requirements", "extras"),
}
_MERGED = ("command", "env", "secrets", "inputs", "metrics")
_DECIDE_VERSIONS = {"workdir", "requirements", "requirements_file", "extras", "image"}


def user_of(state: State, now: float, caller: Caller, job_id: int) -> str:
    selection.check_owner(caller, [job := state.job(job_id)])
    return job.user


def on_rerun(
    state: State, now: float, caller: Caller, request: RerunJobRequest, entropy: bytes
) -> SubmitJobResponse:
    job = state.job(request.job_id)
    # The new job gets the old one's secrets and inputs, so it must be the same user's.
    selection.check_owner(caller, [job])
    stored = state.submission(job).record
    changes = request.changes.spec
    changed = {field.name for field, _ in changes.ListFields()} | set(request.cleared)
    if unknown := changed - set(JobSpec.DESCRIPTOR.fields_by_name):
        raise InvalidArgumentError(f"a job's spec has no field {min(unknown)[:40]!r} to clear")

    given = {*changes.env, *changes.secrets, *request.changes.stored_secrets}
    if stored.HasField("sealed") and (lost := {*stored.spec.env, *stored.spec.secrets} - given):
        raise StateError(
            f"the coordinator lacks the key to the variables of job {job.id}; give "
            f"{', '.join(sorted(lost))[:400]} again, with --env and --secret"
        )

    merged = deepcopy(request.changes)
    merged.spec.CopyFrom(_spec_of(state, job, stored))
    _apply(merged.spec, changes, changed, request)
    _keep_place_in_sweep(merged, job, stored)

    replaced = {each.name for each in changes.inputs} | ({WORKDIR} if changes.workdir else set())
    if missing := set(stored.awaited) - replaced:
        name = "workdir" if min(missing) == WORKDIR else f"input {min(missing)}"
        raise StateError(
            f"the {name} of job {job.id} has not arrived; give it again, or wait for it"
        )
    has_no_result = job.state in (JOB_STATE_FAILED, JOB_STATE_CANCELLED)
    origin = submit.Origin(
        user=job.user,
        inputs={name: each for name, each in stored.inputs.items() if name not in replaced},
        versions="" if changed & _DECIDE_VERSIONS else stored.versions,
        pinned_image="" if "image" in changed else stored.pinned_image,
        taken_export="" if "export" in changed or has_no_result else job.export.url,
        asked=request,
    )
    return submit.on_submit(state, now, caller, merged, entropy, origin)


def _spec_of(state: State, job: JobRecord, stored: SubmissionRecord) -> JobSpec:
    """The job's spec with its updates, but with its parameters not yet filled in."""
    state.recall(Table.JOBS, [*stored.spec.after, *stored.spec.after_any])
    spec = deepcopy(stored.spec)
    specs.apply_updates(spec, job)
    if not spec.export or exports.planned(job, spec.export).url != job.export.url:
        spec.export = job.export.url
    for awaited in (spec.after, spec.after_any):
        # A job that has started has already waited, and a removed job cannot be waited for.
        awaited[:] = [] if job.attempts else [i for i in awaited if i in state.jobs]
    return spec


def _apply(spec: JobSpec, changes: JobSpec, changed: set[str], request: RerunJobRequest) -> None:
    for name in changed:
        for outdated in _OUTDATED_BY.get(name, ()):
            spec.ClearField(outdated)  # type: ignore[arg-type]
        if name not in _MERGED or name in request.cleared:
            spec.ClearField(name)  # type: ignore[arg-type]
    stay_secret = set(changes.env) & set(spec.secrets)
    for name in (*changes.env, *changes.secrets, *request.changes.stored_secrets):
        spec.env.pop(name, None)
        spec.secrets.pop(name, None)
    replaced = {each.name for each in changes.inputs}
    for index in reversed(range(len(spec.inputs))):
        if spec.inputs[index].name in replaced:
            del spec.inputs[index]
    spec.MergeFrom(changes)
    for name in stay_secret:
        spec.secrets[name] = spec.env.pop(name)


def _keep_place_in_sweep(
    request: SubmitJobRequest, job: JobRecord, stored: SubmissionRecord
) -> None:
    """Gives the rerun the job's script, parameters and input/previous, unless it has its own."""
    if stored.scripts and not specs.scripts_of(request):
        request.scripts.append(stored.scripts[job.script])
    if request.each:
        return
    given = {param.name for param in request.params}
    for name in sorted(set(job.params) - given):
        request.params.add(name=name, values=[job.params[name]])
    if job.previous:
        request.each.append(job.previous)
