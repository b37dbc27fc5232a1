"""Reading snapshots: who may read which, and the pins that keep them in the store meanwhile.

A snapshot is pinned in the same event that finds it, so that no delete can come between the two.
"""

from contextlib import suppress

from gpuq_coordinator.rules.events import uploads
from gpuq_coordinator.rules.lifecycle import fencing
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.download_table import Download
from gpuq_coordinator.rules.model.records import FINAL, Caller
from gpuq_coordinator.rules.model.snapshots import Located
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler import prefetch
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.checkpoints import WHAT_IS_KEPT, find_checkpoint
from gpuq_sdk.contract import AHEAD
from gpuq_sdk.errors import LimitError, NotFoundError, PermissionDeniedError
from gpuq_sdk.v1.job_pb2 import Job
from gpuq_sdk.v1.job_service_pb2 import ReceiveOutputRequest
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.snapshot_service_pb2 import Scope


def on_get_job_to_read(state: State, now: float, job_id: int, download_id: str) -> Job:
    """Describes a job, and pins the checkpoints that the description names."""
    job = describe.job_by_id(state, now, job_id, with_spec=True)
    # Only an unfinished job needs a pin. A finished job's snapshots are never replaced, and
    # fetching a large sweep would exceed the limit on pins.
    if job.state not in FINAL and job.checkpoints:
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
    # A worker's fence is checked each time. A user's right to read stands once it has been checked.
    if download is None or is_workers:
        for area, snapshot in _readable(state, now, caller, scope, snapshot_id):
            if snapshot.id == snapshot_id:
                download = Download(area, [snapshots.copy_of(snapshot)])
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


def on_receive_output(
    state: State, now: float, caller: Caller, request: ReceiveOutputRequest, download_id: str
) -> tuple[Download, Job]:
    """Pins the snapshot that the coordinator is about to send as an archive."""
    job = state.job(request.job_id)
    view = describe.job_by_id(state, now, job.id, with_spec=request.code)
    area, snapshot = (
        _workdir(state, caller, job) if request.code else _output(job, request.checkpoint)
    )
    download = Download(area, [snapshots.copy_of(snapshot)])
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
    if scope.HasField("fence") and scope.fence.generation == AHEAD:
        job = prefetch.check_next(state, caller.name, scope.fence.job_id)
        return [*snapshots.restores_of(state, job), *snapshots.inputs_of(state, job).values()]
    if scope.HasField("fence"):
        job = fencing.check_fence(state, now, caller.name, scope.fence)
        return [*snapshots.restores_of(state, job), *snapshots.inputs_of(state, job).values()]
    if scope.input:
        record = uploads.note_progress(state, now, caller, scope).record
        area = snapshots.user_area(state, record.user)
        return [(area, parent) for parent in record.awaited[scope.input].parents]
    job = state.job(scope.job_id)
    _, workdir = snapshots.workdir_of(state, job)
    if workdir.id and workdir.id == snapshot_id:
        return [_workdir(state, caller, job)]
    return [(snapshots.job_area(job.area), each) for each in snapshots.snapshots_of(job)]


def _output(job: JobRecord, checkpoint: int) -> Located:
    area = snapshots.job_area(job.area)
    if checkpoint:
        return area, find_checkpoint(job.id, job.checkpoints, checkpoint)
    if (snapshot := snapshots.output_of(job)) is None:
        raise NotFoundError(f"job {job.id} has nothing saved; {WHAT_IS_KEPT}")
    return area, snapshot


def _workdir(state: State, caller: Caller, job: JobRecord) -> Located:
    """Returns the job's workdir. Only its owner or an admin may read it, as code can hold keys."""
    area, snapshot = snapshots.workdir_of(state, job)
    if snapshot.id and not (caller.admin or caller.name == job.user):
        raise PermissionDeniedError(
            f"job {job.id} belongs to {job.user}; only they or an admin can fetch its workdir"
        )
    return area, snapshot
