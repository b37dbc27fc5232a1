"""Attempts' series in the store. The coordinator keeps none in memory.

Each version has a key of its own, so a PUT that timed out and lands late cannot replace a newer one.
"""

from gpuq_coordinator.store.bucket import Store
from gpuq_coordinator.store.logs import LogId
from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.series_pb2 import AttemptSeries

READ_TRIES = 3


def key_of(job: JobRecord, attempt: int, sequence: int) -> str:
    return f"{_prefix(job)}{LogId.of(job, attempt).attempt}/{sequence:020}"


def read(store: Store, job: JobRecord) -> dict[int, AttemptSeries]:
    """The newest version of each attempt's series, by the attempt's number. It blocks."""
    counted = range(job.void_attempts + 1, len(job.attempts) + 1)
    numbers = {LogId.of(job, number).attempt: number for number in counted}
    if not numbers:
        return {}
    for _ in range(READ_TRIES):
        newest = {key.partition("/")[0]: key for key in sorted(store.sizes(_prefix(job)))}
        found = {
            numbers[n]: store.get(_prefix(job) + key) for n, key in newest.items() if n in numbers
        }
        if None not in found.values():
            return {number: AttemptSeries.FromString(data or b"") for number, data in found.items()}
    raise UnavailableError("the series changed while they were being read; try again")


def _prefix(job: JobRecord) -> str:
    return f"jobs/{job.area}/series/"
