"""Which stored snapshots belong to a job, and the area of the store that holds each."""

import hashlib

from gpuq_coordinator.rules.model.records import FINAL
from gpuq_coordinator.rules.model.specs import PREVIOUS
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.v1.job_pb2 import JOB_STATE_COMPLETED, JobSpec, Snapshot
from gpuq_sdk.v1.records_pb2 import JobRecord, UploadRecord

Located = tuple[str, Snapshot]
"""A snapshot, with the area of the store that holds it."""


def job_area(area: str) -> str:
    """The key prefix of a job's checkpoints and result."""
    return f"jobs/{area}/snapshots"


def user_area(state: State, user: str) -> str:
    """The key prefix of a user's workdirs and inputs."""
    return f"users/{state.cluster.user_areas.get(user, 'none')}"


def snapshots_of(job: JobRecord) -> list[Snapshot]:
    return [*job.checkpoints, *job.spare_results, *([job.result] if job.HasField("result") else [])]


def parts_of(job: JobRecord) -> list[Snapshot]:
    """What the nodes of an attempt have stored, each for itself: parts, and bulk."""
    parts = (part.snapshot for each in job.members for part in (each.checkpoint, each.result))
    return [each for each in (*parts, *(bulk.snapshot for bulk in job.bulk.values())) if each.id]


def open_uploads(job: JobRecord) -> list[UploadRecord]:
    of_nodes = [*(each.upload for each in job.members), *(e.upload for e in job.bulk.values())]
    return [upload for upload in (job.upload, *of_nodes) if upload.id]


def drop_uploads(state: State, job: JobRecord) -> None:
    """Lets go of what the last attempt has stored without making it a checkpoint or a result."""
    if not job.attempts:
        return
    if open_uploads(job) or parts_of(job):
        state.changes.jobs_to_collect.add(job.id)
    job.ClearField("upload")
    job.bulk.clear()
    if job.result_is_unstored:  # The parts wait for the one that is missing.
        for member in job.members:
            member.ClearField("upload")
    else:
        del job.members[:]


def drop_result(state: State, job: JobRecord) -> None:
    if job.HasField("result"):
        job.ClearField("result")
        state.changes.jobs_to_collect.add(job.id)
    job.result_is_earlier = False


def resume_points(job: JobRecord) -> list[Snapshot]:
    return [checkpoint for checkpoint in job.checkpoints if not checkpoint.damaged]


def output_of(job: JobRecord) -> Snapshot | None:
    """The result of a finished job, else its newest good checkpoint."""
    if job.state in FINAL and job.HasField("result"):
        return job.result
    return None if job.state == JOB_STATE_COMPLETED else next(iter(resume_points(job)), None)


def resume_source(state: State, job: JobRecord, spec: JobSpec) -> JobRecord:
    """Returns the job whose checkpoints an attempt restores.

    That is the --resume-from job, if there is one, until this job has a checkpoint of its own.
    """
    return job if job.checkpoints else state.jobs.get(spec.resume_from, job)


def restores_of(state: State, job: JobRecord) -> list[Located]:
    """Returns the checkpoints to try, best first.

    Damaged ones are included, last, since the store may have been repaired.
    """
    spec = state.spec(job)
    if spec.start_over:
        return []
    source = resume_source(state, job, spec)
    run = state.runs.get(job.id)
    if source is not job and run is not None and run.borrowed:
        return [(job_area(source.area), checkpoint) for checkpoint in run.borrowed]
    ordered = sorted(source.checkpoints, key=lambda checkpoint: checkpoint.damaged)
    if source is not job and spec.resume_checkpoint:
        ordered = [each for each in ordered if each.number == spec.resume_checkpoint]
    return [(job_area(source.area), checkpoint) for checkpoint in ordered]


def workdir_of(state: State, job: JobRecord) -> Located:
    """Returns the job's workdir. Its snapshot has no id if there is none, or none has arrived."""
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


def to_fetch(state: State, job: JobRecord) -> list[Snapshot]:
    """What the job's next attempt would download: its best checkpoint, its workdir and its inputs."""
    located = [*restores_of(state, job)[:1], *inputs_of(state, job).values()]
    return [snapshot for _, snapshot in located if snapshot.id]


MARK_LENGTH = 6


def upload_mark(state: State) -> str:
    """Returns the prefix of this cluster's upload ids, which a restored cluster needs to spot them."""
    return hashlib.sha256(state.cluster.id.encode()).hexdigest()[:MARK_LENGTH]


def open_inputs(state: State, user: str) -> list[UploadRecord]:
    """The user's uploads of inputs that are under way, newest first."""
    records = (
        state.submissions[i].record for i in sorted(state.jobs.awaiting_upload, reverse=True)
    )
    return [u for record in records if record.user == user for u in record.awaited.values() if u.id]
