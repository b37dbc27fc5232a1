"""What the store must keep, and the end of a removed job's records."""

from dataclasses import dataclass, field

from gpuq_coordinator.rules import outputs, uploads
from gpuq_coordinator.rules.state import State, Table
from gpuq_sdk import features
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.records_pb2 import UploadRecord


@dataclass
class Live:
    """In one area: the snapshots that something points to, and uploads to spare whole."""

    snapshots: dict[str, bytes] = field(default_factory=dict)
    """Manifest hashes by snapshot id."""
    uploads: set[str] = field(default_factory=set)
    own_uploads: str = ""
    """Only the uploads whose ids begin with this may be deleted."""

    def add(self, snapshots: list[Snapshot], open_uploads: list[UploadRecord]) -> "Live":
        for upload in open_uploads:
            self.uploads.update([upload.id, *upload.donors])
            snapshots = [*snapshots, *upload.parents]
        self.snapshots.update((each.id, each.manifest_hash) for each in snapshots)
        return self


def is_inherited(state: State, job_id: int = 0) -> bool:
    """The job, or by default the users' inputs, came from a backup whose store is not yet adopted."""
    cluster = state.cluster
    return cluster.HasField("restored_last_job_id") and job_id <= cluster.restored_last_job_id


def adopt_store(state: State, now: float) -> None:
    state.cluster.ClearField("restored_last_job_id")
    state.cluster.features[:] = sorted(set(state.cluster.features) - {features.SAFE_RESTORE})
    state.touch(Table.CLUSTER)


def _own_uploads(state: State, job_id: int = 0) -> str:
    return uploads.mark_of(state) if is_inherited(state, job_id) else ""


def live_in_job(state: State, now: float, job_id: int) -> Live:
    job = state.job(job_id)
    lent = [s for run in state.runs.values() if run.borrowed_from == job_id for s in run.borrowed]
    return Live(own_uploads=_own_uploads(state, job_id)).add(
        [*outputs.snapshots_of(job), *lent], [job.upload] if job.HasField("upload") else []
    )


def live_for_user(state: State, now: float, user: str) -> Live:
    stored = [each.snapshot for each in state.inputs.values() if each.user == user]
    return Live(own_uploads=_own_uploads(state)).add(stored, uploads.open_inputs(state, user))


def empty_trash(state: State, now: float, job_ids: list[int], unused: list[int]) -> None:
    """These jobs' data is gone. `unused` are submissions of theirs that have no job left."""
    state.recall(Table.SUBMISSIONS, unused)
    for record in [state.submissions[i].record for i in unused if i in state.submissions]:
        for snapshot in record.inputs.values():
            stored = state.inputs.get(snapshot.id)
            if stored is None or record.id not in stored.submission_ids:
                continue
            stored.submission_ids.remove(record.id)
            state.touch(Table.INPUTS, snapshot.id)
            if not stored.submission_ids:
                state.unindex_input(state.inputs.pop(snapshot.id))
                state.changes.untidy_users.add(record.user)
        state.delete(Table.SUBMISSIONS, record.id)
        if record.request_key:
            state.delete(Table.REQUESTS, record.request_key)
    for job_id in job_ids:
        state.delete(Table.TRASH, job_id)
