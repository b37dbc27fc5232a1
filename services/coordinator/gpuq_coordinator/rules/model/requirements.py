"""Works out what a job needs of a worker."""

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.images import full_name
from gpuq_sdk.contract.limits import holds_credential, holds_login
from gpuq_sdk.v1.job_pb2 import JobSpec
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord


def needs_of(state: State, job: JobRecord) -> Needs:
    return needs_from(state, job, state.submission(job).record)


def needs_from(state: State, job: JobRecord, record: SubmissionRecord) -> Needs:
    spec = record.spec
    return Needs(
        max(spec.gpus, 1) if spec.vram_bytes else spec.gpus,
        spec.vram_bytes,
        spec.ram_bytes,
        spec.disk_bytes,
        tuple(job.classes[:]),
        job.target,
        job.user,
        job.priority,
        tuple(job.rejected_by[:]),
        spec.image and full_name(spec.image),
        max(spec.nodes, 1),
        state.is_admin(job.user),
        _has_secrets(spec),
    )


def _has_secrets(spec: JobSpec) -> bool:
    if spec.secrets or (spec.env and any(holds_credential(*each) for each in spec.env.items())):
        return True
    return holds_login(" ".join([spec.setup, spec.requirements, *spec.command[:]]))
