"""Makes all attempts of a submit run the same packages, in the same image."""

from gpuq_coordinator.rules.lifecycle import fencing
from gpuq_coordinator.rules.lifecycle.endings import second_chances
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.units import KIB
from gpuq_sdk.v1.job_pb2 import GpuNeeds
from gpuq_sdk.v1.worker_service_pb2 import AgreeEnvironmentRequest, AgreeEnvironmentResponse

MAX_VERSIONS = 64 * KIB
MAX_PINNED_IMAGE = 4 * KIB


def on_offer(
    state: State, now: float, token: str, offer: AgreeEnvironmentRequest
) -> AgreeEnvironmentResponse:
    job = fencing.check_fence(state, now, token, offer.fence)
    record = state.submission(job).record
    if not record.versions and 0 < len(offer.versions.encode()) <= MAX_VERSIONS:
        record.versions = offer.versions
        state.touch(Table.SUBMISSIONS, record.id)
        if needed := cuda.format_version(cuda.needed_by_packages(offer.versions)):
            second_chances.learn(state, now, job, GpuNeeds(cuda_version=needed))
    if not record.pinned_image and 0 < len(offer.pinned_image.encode()) <= MAX_PINNED_IMAGE:
        record.pinned_image = offer.pinned_image
        state.touch(Table.SUBMISSIONS, record.id)
    return AgreeEnvironmentResponse(versions=record.versions, pinned_image=record.pinned_image)
