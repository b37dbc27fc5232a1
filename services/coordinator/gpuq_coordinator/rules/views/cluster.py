"""The cluster as a whole."""

from collections.abc import Iterator

from gpuq_coordinator.rules.model.records import Caller
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe, privacy
from gpuq_coordinator.rules.views.secrets import KEY_REMEDY, NO_KEY, NO_KEY_REMEDY
from gpuq_sdk.contract.limits import SECRET_KEY_FINDING
from gpuq_sdk.contract.units import format_ids, plural
from gpuq_sdk.errors import StateError
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER, Token


def check_empty(state: State, now: float) -> None:
    if state.cluster.last_job_id:
        raise StateError(
            "this cluster has had jobs, which a restore would overwrite; restore onto an empty etcd"
        )


def describe_missing_key(job_ids: list[int], stored_secrets: int) -> str:
    """Says what cannot be opened, or returns "" if that is nothing."""
    locked = [f"the variables and secrets of {format_ids(job_ids)}"] if job_ids else []
    locked += [plural(stored_secrets, "stored secret")] if stored_secrets else []
    return f"the coordinator lacks the key to {', and to '.join(locked)}" if locked else ""


def missing_key(state: State) -> str:
    locked = (each for each in state.submissions.values() if each.record.HasField("sealed"))
    stored = sum(each.HasField("sealed") for each in state.secrets.values())
    return describe_missing_key([i for each in locked for i in each.unfinished], stored)


def secret_findings(state: State) -> Iterator[api.Finding]:
    if detail := missing_key(state):
        yield api.Finding(subject=SECRET_KEY_FINDING, detail=detail, remedy=KEY_REMEDY)
    elif not state.settings.has_secret_key:
        yield api.Finding(subject=SECRET_KEY_FINDING, detail=NO_KEY, remedy=NO_KEY_REMEDY)


def saving_findings(state: State, caller: Caller) -> Iterator[api.Finding]:
    """Only the jobs that the caller may read count, since the trouble may name their files."""
    runs = state.runs.items()
    troubled = sorted(
        i for i, run in runs if run.trouble and privacy.may_read(caller, state.jobs[i])
    )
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
        caller=caller,
        worker_ttl_seconds=state.settings.worker_ttl,
    )
    if caller.role != ROLE_WORKER:
        counts = describe.job_counts(state, now)
        response.queued_jobs = counts["QUEUED"]
        response.running_jobs = counts["RUNNING"]
        response.jobs_in_review = counts["PENDING_REVIEW"]
    return response
