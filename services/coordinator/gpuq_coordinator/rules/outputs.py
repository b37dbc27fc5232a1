"""Which stored snapshots belong to a job, and the area of the store that holds each."""

from gpuq_coordinator.rules.specs import PREVIOUS
from gpuq_coordinator.rules.state import FINAL, State
from gpuq_sdk.contract import WORKDIR
from gpuq_sdk.v1.job_pb2 import JOB_STATE_COMPLETED, JobSpec, Snapshot
from gpuq_sdk.v1.records_pb2 import JobRecord

Located = tuple[str, Snapshot]


def job_area(area: str) -> str:
    return f"jobs/{area}/snapshots"


def user_area(state: State, user: str) -> str:
    return f"users/{state.cluster.user_areas.get(user, 'none')}"


def snapshots_of(job: JobRecord) -> list[Snapshot]:
    return [*job.checkpoints, *([job.result] if job.HasField("result") else [])]


def drop_result(state: State, job: JobRecord) -> None:
    if job.HasField("result"):
        job.ClearField("result")
        state.changes.untidy_jobs.add(job.id)
    job.result_is_earlier = False


def resume_points(job: JobRecord) -> list[Snapshot]:
    return [checkpoint for checkpoint in job.checkpoints if not checkpoint.damaged]


def output_of(job: JobRecord) -> Snapshot | None:
    """The result of a finished job, else its newest good checkpoint."""
    if job.state in FINAL and job.HasField("result"):
        return job.result
    return None if job.state == JOB_STATE_COMPLETED else next(iter(resume_points(job)), None)


def resume_source(state: State, job: JobRecord, spec: JobSpec) -> JobRecord:
    """The job whose checkpoints an attempt restores: itself, as soon as it has one."""
    return job if job.checkpoints else state.jobs.get(spec.resume_from, job)


def restores_of(state: State, job: JobRecord) -> list[Located]:
    """What an attempt tries to restore, best first. Damaged ones last: the store may be mended."""
    spec = state.spec(job)
    source = resume_source(state, job, spec)
    run = state.runs.get(job.id)
    if source is not job and run is not None and run.borrowed:
        return [(job_area(source.area), checkpoint) for checkpoint in run.borrowed]
    ordered = sorted(source.checkpoints, key=lambda checkpoint: checkpoint.damaged)
    if source is not job and spec.resume_checkpoint:
        ordered = [each for each in ordered if each.number == spec.resume_checkpoint]
    return [(job_area(source.area), checkpoint) for checkpoint in ordered]


def workdir_of(state: State, job: JobRecord) -> Located:
    """The snapshot has no id if the job has no workdir, or that has not arrived."""
    return user_area(state, job.user), state.submission(job).record.inputs.get(WORKDIR, Snapshot())


def inputs_of(state: State, job: JobRecord) -> dict[str, Located]:
    record = state.submission(job).record
    found = {name: (user_area(state, job.user), each) for name, each in record.inputs.items()}
    sources = {each.name: each.job_id for each in record.spec.inputs if each.job_id}
    if job.previous:
        sources[PREVIOUS] = job.previous
    for name, job_id in sources.items():
        source = state.jobs[job_id]
        found[name] = job_area(source.area), source.result
    return found
