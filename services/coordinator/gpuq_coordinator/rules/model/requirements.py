"""Works out what a job needs of a worker."""

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.limits import holds_credential, holds_login
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.machines.images import full_name
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.v1.job_pb2 import JobSpec
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

UNLUCKY_LOSSES = 3
_ANY_GPU = cuda.Needs()


def needs_of(state: State, job: JobRecord) -> Needs:
    return needs_from(state, job, state.submission(job).record)


def needs_from(state: State, job: JobRecord, record: SubmissionRecord) -> Needs:
    spec = record.spec
    vram = max(spec.vram_bytes, job.homecoming.vram_bytes)
    return Needs(
        max(spec.gpus, 1) if vram else spec.gpus,
        vram,
        max(spec.ram_bytes, job.homecoming.ram_bytes),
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
        _software(record),
        job.lost_rentals >= UNLUCKY_LOSSES,
        # Whole gigabytes keep jobs with small inputs in one lane.
        sum(each.bytes for each in record.inputs.values()) // GIB * GIB if record.inputs else 0,
    )


def _software(record: SubmissionRecord) -> cuda.Needs:
    """The user's --cuda wins over what gpuq has found out."""
    given = record.spec.cuda
    if given == cuda.UNCHECKED or not (given or record.spec.image or record.HasField("gpu_needs")):
        return _ANY_GPU
    shown = cuda.Needs.of(record.gpu_needs)
    found = max(shown.version, cuda.needed_by_image(record.spec.image))
    return shown._replace(version=cuda.version_of(given) or found)


def _has_secrets(spec: JobSpec) -> bool:
    if spec.secrets or (spec.env and any(holds_credential(*each) for each in spec.env.items())):
        return True
    return holds_login(" ".join([spec.setup, spec.requirements, *spec.command[:]]))
