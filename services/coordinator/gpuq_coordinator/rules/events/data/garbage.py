"""The events of the collector, and of `gpuqctl adopt-store`."""

from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State


def on_adopt_store(state: State, now: float) -> None:
    """Lets a restored cluster delete the stored data that its backup does not list."""
    state.cluster.ClearField("restored_last_job_id")
    state.touch(Table.CLUSTER)


def on_measured(state: State, now: float, job_id: int, ids: frozenset[str], size: int) -> None:
    """These snapshots of the job take `size` bytes in the store."""
    job = state.job(job_id)
    if job.stored_bytes != size and ids == {each.id for each in snapshots.snapshots_of(job)}:
        job.stored_bytes = size
        state.save(job)


def on_trash_emptied(state: State, now: float, job_ids: list[int], unused: list[int]) -> None:
    """The data of these removed jobs is gone. `unused` are their submissions that have no job left."""
    state.recall(Table.SUBMISSIONS, unused)
    for record in [state.submissions[i].record for i in unused if i in state.submissions]:
        for snapshot in record.inputs.values():
            stored = state.inputs.get(snapshot.id)
            if stored is None or record.id not in stored.submission_ids:
                continue
            stored.submission_ids.remove(record.id)
            state.touch(Table.INPUTS, snapshot.id)
            if not stored.submission_ids:
                state.inputs.remove(snapshot.id)
                state.changes.users_to_collect.add(record.user)
        state.delete(Table.SUBMISSIONS, record.id)
        if record.request_key:
            state.delete(Table.REQUESTS, record.request_key)
    for job_id in job_ids:
        state.delete(Table.TRASH, job_id)


def on_forgotten(state: State, now: float, job_ids: list[int], node_keys: list[str]) -> None:
    """Drops what usage has kept of these removed jobs and departed nodes."""
    for job_id in job_ids:
        state.delete(Table.LEDGER, job_id)
    for key in node_keys:
        state.delete(Table.NODES, key)
