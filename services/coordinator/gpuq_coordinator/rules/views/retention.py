"""What the store must keep. The collector deletes whatever else it finds in an area."""

from dataclasses import dataclass, field
from itertools import islice

from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.records_pb2 import TrashRecord, UploadRecord

Owner = int | str
"""Whose area it is: a job's id, or a user's name."""


@dataclass
class Live:
    """What is needed in one area."""

    snapshots: dict[str, bytes] = field(default_factory=dict)
    """The manifests' hashes, by snapshot id. Every chunk that such a manifest names is needed."""
    uploads: set[str] = field(default_factory=set)
    """The ids of the uploads whose objects are all needed."""
    own: frozenset[str] = frozenset()
    """The ids of the job's checkpoints and its result."""
    deletable_prefix: str = ""
    """Only the uploads whose ids begin with this may be deleted."""
    has_passing_pins: bool = False
    """Whether some snapshot is needed only until a download has ended."""

    def add(self, needed: list[Snapshot], open_uploads: list[UploadRecord]) -> None:
        for upload in open_uploads:
            self.uploads.update([upload.id, *upload.donors])
            needed = [*needed, *upload.parents]
        self.snapshots.update((each.id, each.manifest_hash) for each in needed)


def _is_inherited(state: State, owner: Owner) -> bool:
    """The area came from a backup, and `adopt-store` has not been run."""
    is_later = isinstance(owner, int) and owner > state.cluster.restored_last_job_id
    return state.is_restored and not is_later


def area_of(state: State, now: float, owner: Owner) -> str:
    if isinstance(owner, int):
        return snapshots.job_area(state.job(owner).area)
    return snapshots.user_area(state, owner)


def live_in(state: State, now: float, owner: Owner) -> Live:
    live = Live()
    if isinstance(owner, int):
        job = state.job(owner)
        borrowers = [run for run in state.runs.values() if run.borrowed_from == job.id]
        lent = [snapshot for run in borrowers for snapshot in run.borrowed]
        live.own = frozenset(each.id for each in snapshots.snapshots_of(job))
        own = [*snapshots.snapshots_of(job), *snapshots.parts_of(job)]
        live.add([*own, *lent], snapshots.open_uploads(job))
    else:
        stored = [each.snapshot for each in state.inputs.values() if each.user == owner]
        live.add(stored, snapshots.open_inputs(state, owner))
    if _is_inherited(state, owner):
        live.deletable_prefix = snapshots.upload_mark(state)
    pinned = state.downloads.pinned_in(area_of(state, now, owner))
    live.has_passing_pins = any(snapshot.id not in live.snapshots for snapshot in pinned)
    live.add(pinned, [])
    return live


def next_trash(state: State, now: float, most: int) -> tuple[list[TrashRecord], list[range]]:
    """Removed jobs whose data may be deleted now, and the job ids of each of their submissions."""
    being_read = {download.area for download in state.downloads.values()}
    own = (each for each in state.trash.values() if not _is_inherited(state, each.job_id))
    unread = (each for each in own if snapshots.job_area(each.area) not in being_read)
    batch = list(islice(unread, most))
    ids = sorted({each.submission_id for each in batch})
    state.recall(Table.SUBMISSIONS, ids)
    records = [state.submissions[i].record for i in ids if i in state.submissions]
    return batch, [range(record.id, record.id + record.count) for record in records]
