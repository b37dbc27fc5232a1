"""Decides whether a job runs again after an attempt that did not complete.

A failure spends one of the job's --retries, and a lost worker one of its ten losses. An interruption
or a rejection spends nothing.
"""

from typing import NamedTuple

from gpuq_sdk.contract.members import worker_of
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

MAX_LOSSES = 10
MAX_BACKOFF = 300
# This keeps a job's record within the size that etcd takes. An attempt counts once for each node.
MAX_ATTEMPTS = 2000


class Failure(NamedTuple):
    """Why a job does not run again."""

    reason: pb.Reason.ValueType
    message: str


def spend(
    now: float, job: JobRecord, spec: pb.JobSpec, ending: Ending, *, is_free: bool
) -> Failure | None:
    """Charges the last attempt to the job. Returns None if the job runs again."""
    attempt = job.attempts[-1]
    if attempt.number * (len(attempt.peers) + 1) >= MAX_ATTEMPTS:
        message = f"has had {attempt.number:,} attempts; go on with --resume-from"
        return Failure(pb.REASON_NOT_REQUEUED, message)
    if is_free:
        return None
    if ending.outcome in (pb.OUTCOME_FAILED, pb.OUTCOME_TIMED_OUT):
        return _spend_retry(now, job, spec, ending)
    if ending.outcome == pb.OUTCOME_REJECTED:
        job.rejected_by.append(worker_of(attempt, attempt.first_rank))
        return None
    if spec.no_requeue and ending.started:
        return Failure(pb.REASON_NOT_REQUEUED, f"{attempt.message}, and the job has --no-requeue")
    if ending.outcome == pb.OUTCOME_LOST:
        return _spend_loss(now, job, ending)
    return None


def _spend_retry(now: float, job: JobRecord, spec: pb.JobSpec, ending: Ending) -> Failure | None:
    is_futile = ending.reason == pb.REASON_RESTORE_FAILED or job.result_is_unstored
    if job.failures >= spec.retries or is_futile:
        failure = _describe_failure(job, ending)
        last = job.attempts[-1]
        if not last.HasField("first_rank"):
            return failure
        who = f"rank {last.first_rank}, on {worker_of(last, last.first_rank)}, went first"
        return Failure(failure.reason, f"{who}: {failure.message}")
    job.not_before = now + min(2.0**job.failures, MAX_BACKOFF)
    job.failures += 1
    return None


def _spend_loss(now: float, job: JobRecord, ending: Ending) -> Failure | None:
    job.losses += 1
    if ending.node_fault:
        # The job may have caused the fault, as by filling the disk, so it waits while other jobs
        # run.
        job.not_before = max(job.not_before, now + min(2.0 ** (job.losses + 1), MAX_BACKOFF))
    if job.losses < MAX_LOSSES:
        return None
    message = f"lost {job.losses} workers in a row with no progress saved"
    return Failure(pb.REASON_TOO_MANY_LOSSES, f"{message}; the last: {job.attempts[-1].message}")


def _describe_failure(job: JobRecord, ending: Ending) -> Failure:
    message = job.attempts[-1].message
    if ending.reason:
        return Failure(ending.reason, message)
    if ending.outcome == pb.OUTCOME_TIMED_OUT:
        limit = format_duration(job.time_limit_seconds)
        return Failure(pb.REASON_TIME_LIMIT, f"ran past its time limit of {limit}")
    if ending.signal:
        return Failure(pb.REASON_EXIT_CODE, message or f"died of signal {ending.signal}")
    cause = f": {message}" if ending.message else ""
    return Failure(pb.REASON_EXIT_CODE, f"exited with code {ending.exit_code}{cause}")
