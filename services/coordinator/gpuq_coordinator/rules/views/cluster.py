"""The cluster as a whole."""

from collections.abc import Iterator

from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe
from gpuq_sdk import features
from gpuq_sdk.errors import StateError
from gpuq_sdk.units import format_ids
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER, Token


def check_empty(state: State, now: float) -> None:
    if state.cluster.last_job_id:
        raise StateError(
            "this cluster has had jobs, which a restore would overwrite; restore onto an empty etcd"
        )


def saving_findings(state: State) -> Iterator[api.Finding]:
    troubled = sorted(job_id for job_id, run in state.runs.items() if run.trouble)
    if troubled:
        detail, _, remedy = state.runs[troubled[0]].trouble.partition("; ")
        yield api.Finding(
            subject=f"the saves of {format_ids(troubled)}",
            detail=detail,
            remedy=remedy or f"see `gpuqctl status {troubled[0]}`",
        )


def summary(state: State, now: float, caller: Token) -> api.GetClusterResponse:
    """Describes the cluster. The job counts are left out for a worker's token."""
    response = api.GetClusterResponse(
        cluster_id=state.cluster.id,
        version=state.settings.version,
        features=sorted(features.ALL),
        caller=caller,
        worker_ttl_seconds=state.settings.worker_ttl,
    )
    if caller.role != ROLE_WORKER:
        counts = describe.job_counts(state, now)
        response.queued_jobs, response.running_jobs = counts["QUEUED"], counts["RUNNING"]
        response.jobs_in_review = counts["PENDING_REVIEW"]
    return response
