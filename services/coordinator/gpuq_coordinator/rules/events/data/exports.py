"""The beginning and the end of one try at an export."""

from copy import deepcopy
from dataclasses import dataclass

from gpuq_coordinator.rules.lifecycle import exports, notices
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract import events
from gpuq_sdk.v1 import job_pb2 as pb

MAX_MESSAGE = 500


@dataclass(frozen=True)
class Order:
    """What to copy. The job cannot be removed meanwhile."""

    job_id: int
    user: str
    url: str
    area: str
    result: pb.Snapshot


def on_begin(state: State, now: float, job_id: int) -> Order | None:
    """A mark is dropped here, in a later commit than the end of its export, so none is lost."""
    state.recall(Table.JOBS, [job_id])
    job = state.jobs.get(job_id)
    if job is None or not exports.is_due(job):
        state.delete(Table.EXPORTS, str(job_id))
        return None
    area = snapshots.job_area(job.area)
    return Order(job_id, job.user, job.export.url, area, deepcopy(job.result))


def on_end(state: State, now: float, order: Order, message: str, *, has_failed: bool) -> None:
    state.recall(Table.JOBS, [order.job_id])
    job = state.jobs.get(order.job_id)
    if job is None or job.export.url != order.url:
        return
    if has_failed:
        notices.once(state, now, job, events.UNSTORED, "cannot be exported", message, "export")
    outcome = pb.EXPORT_STATE_FAILING if has_failed else pb.EXPORT_STATE_DONE
    export = pb.Export(url=order.url, state=outcome, message=message[:MAX_MESSAGE])
    if export != job.export:
        job.export.CopyFrom(export)
        state.save(job)
