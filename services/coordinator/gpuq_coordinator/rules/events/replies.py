"""What an event answers its caller."""

from collections.abc import Iterable

from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler.assign import schedule
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord


def after_change(state: State, now: float, records: Iterable[JobRecord]) -> list[pb.Job]:
    """Describes jobs that a rule has just changed, once those that can start have started."""
    schedule(state, now)
    return describe.with_reasons(state, now, records)
