"""Reading snapshots: who may read which, and the pins that keep them in the store meanwhile.

A snapshot is pinned in the same event that finds it, so that no delete can come between the two.
"""

from contextlib import suppress
from copy import deepcopy

from gpuq_coordinator.rules.events.data import uploads
from gpuq_coordinator.rules.lifecycle import fencing
from gpuq_coordinator.rules.lifecycle.endings import unstored
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import FINAL, Caller, Table
from gpuq_coordinator.rules.model.snapshots import Located
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.downloads import Download
from gpuq_coordinator.rules.scheduler import prefetch
from gpuq_coordinator.rules.views import describe, privacy, secrets
from gpuq_sdk.contract.checkpoints import WHAT_IS_KEPT, find_checkpoint, private_to
from gpuq_sdk.contract.limits import AHEAD, MANIFEST
from gpuq_sdk.errors import LimitError, NotFoundError, PermissionDeniedError, StateError
from gpuq_sdk.v1.job_pb2 import Job
from gpuq_sdk.v1.job_service_pb2 import ReceiveOutputRequest
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_sdk.v1.worker_service_pb2 import Fence


def on_get_job_to_read(
    state: State, now: float, caller: Caller, job_id: int, download_id: str
) -> Job:
    """Describes a job, and pins the checkpoints that the description names."""
    job = describe.job_by_id(state, now, job_id, with_spec=True)
    # Only an unfinished job needs a pin. A finished job's snapshots are never replaced, and
    # fetching a large sweep would exceed the limit on pins.
    if job.state not in FINAL and job.checkpoints and privacy.may_read(caller, state.job(job_id)):
        area = snapshots.job_area(state.job(job_id).area)
        state.downloads.pin(download_id, Download(area, [*job.checkpoints]), now)
    return job


def on_sign_download(
    state: State, now: float, caller: Caller, scope: Scope, snapshot_id: str, download_id: str
) -> str:
    """Pins a snapshot that the caller may read, and returns its area."""
    download = state.downloads.get(download_id)
    if download is not None and not download.has(snapshot_id):
        download = None
    is_workers = scope.HasField("fence")
    # A download that has begun goes on after its job's removal, but not once sharing has ended.
    if not is_workers:
        state.recall(Table.JOBS, [scope.job_id])
        if scope.job_id in state.jobs:
            privacy.check_readable(caller, state.jobs[scope.job_id])
    if download is None or is_workers:
        for area, snapshot in _readable(state, now, caller, scope, snapshot_id):
            if snapshot.id == snapshot_id:
                download = Download(area, [deepcopy(snapshot)])
                break
    if download is None and not is_workers:
        # The snapshot may have been replaced since GetJob named and pinned it.
        area = snapshots.job_area(state.job(scope.job_id).area)
        if named := [each for each in state.downloads.pinned_in(area) if each.id == snapshot_id]:
            download = Download(area, named[:1])
    if download is None:
        raise NotFoundError("that snapshot has been replaced or removed; fetch again")
    state.downloads.pin(download_id, download, now)
    return download.area


def on_sign_source(
    state: State, now: float, caller: Caller, fence: Fence, snapshot_id: str
) -> tuple[str, bytes, secrets.Account]:
    """The key and the hash of an input's listing, and what its user may read it with."""
    job = _job_of(state, now, caller, fence)
    for snapshot in state.submission(job).record.inputs.values():
        if snapshot.source and snapshot.id == snapshot_id:
            key = f"{snapshots.user_area(state, job.user)}/{snapshot.id}/{MANIFEST}"
            return key, snapshot.manifest_hash, secrets.account_of(state, now, job.user)
    raise NotFoundError("the job has no such input by URL")


def on_receive_output(
    state: State, now: float, caller: Caller, request: ReceiveOutputRequest, download_id: str
) -> tuple[Download, Job]:
    """Pins the snapshot that the coordinator is about to send as an archive."""
    job = state.job(request.job_id)
    privacy.check_readable(caller, job)
    if request.code:
        _check_own_code(caller, job)
    elif job.result_is_unstored and not request.checkpoint and unstored.holders(state, job):
        raise StateError(
            f"the result of job {job.id} is still on its node; `gpuqctl fetch {job.id}` brings it, "
            "and a retry stores it"
        )
    view = describe.job_by_id(state, now, job.id, with_spec=request.code)
    area, snapshot = (
        snapshots.workdir_of(state, job) if request.code else _output(job, request.checkpoint)
    )
    download = Download(area, [deepcopy(snapshot)])
    state.downloads.pin(download_id, download, now)
    return download, view


def on_download_progress(state: State, now: float, download_id: str, download: Download) -> None:
    """Extends the pin, or makes it again if it has expired while the reader stalled."""
    with suppress(LimitError):
        state.downloads.pin(download_id, download, now)


def on_download_end(state: State, now: float, download_id: str) -> None:
    state.downloads.pop(download_id, None)


def _readable(
    state: State, now: float, caller: Caller, scope: Scope, snapshot_id: str
) -> list[Located]:
    """The snapshots that the caller may read through this scope."""
    if scope.HasField("fence"):
        job = _job_of(state, now, caller, scope.fence)
        return [*snapshots.restores_of(state, job), *snapshots.inputs_of(state, job).values()]
    if scope.input:
        record = uploads.note_progress(state, now, caller, scope).record
        area = snapshots.user_area(state, record.user)
        return [(area, parent) for parent in record.awaited[scope.input].parents]
    job = state.job(scope.job_id)
    area, workdir = snapshots.workdir_of(state, job)
    if workdir.id and workdir.id == snapshot_id:
        _check_own_code(caller, job)
        return [(area, workdir)]
    return [(snapshots.job_area(job.area), each) for each in snapshots.snapshots_of(job)]


def _job_of(state: State, now: float, caller: Caller, fence: Fence) -> JobRecord:
    if fence.generation == AHEAD:
        return prefetch.check_next(state, caller.name, fence.job_id)
    return fencing.check_fence(state, now, caller.name, fence)


def _output(job: JobRecord, checkpoint: int) -> Located:
    area = snapshots.job_area(job.area)
    if checkpoint:
        return area, find_checkpoint(job.id, [*job.checkpoints, *job.spare_results], checkpoint)
    if (snapshot := snapshots.output_of(job)) is None:
        raise NotFoundError(f"job {job.id} has nothing saved; {WHAT_IS_KEPT}")
    return area, snapshot


def _check_own_code(caller: Caller, job: JobRecord) -> None:
    """Sharing a job does not share its code, which can hold keys."""
    if not (caller.admin or caller.name == job.user):
        raise PermissionDeniedError(private_to(job.id, job.user, is_shared=True))
