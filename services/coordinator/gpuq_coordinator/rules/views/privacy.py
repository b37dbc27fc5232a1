"""What one user may see of another's job.

A job's files, log, command, script and variables are for its user and admins. Sharing it opens its
files and its log. Only the fields that are listed here are shown, so a new field is private.
"""

from collections.abc import Iterable, Set

from google.protobuf.message import Message

from gpuq_coordinator.rules.model.records import Caller
from gpuq_sdk.contract.checkpoints import private_to
from gpuq_sdk.errors import PermissionDeniedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord

_JOB = {
    *("id", "name", "user", "params", "state", "reason", "attempts", "submitted_at", "finished_at"),
    *("spec", "metrics", "readings", "shared", "stored_bytes"),
}
_SHARED_JOB = _JOB | {"message", "notes", "checkpoints", "result", "spare_results"}
_NEEDS = {
    *("name", "gpus", "nodes", "vram_bytes", "ram_bytes", "disk_bytes", "classes", "target"),
    *("priority", "preemptible", "time_limit_seconds", "after", "after_any", "share"),
}


def may_read(caller: Caller, job: JobRecord) -> bool:
    return caller.admin or job.user == caller.name or job.is_shared


def check_readable(caller: Caller, job: JobRecord) -> None:
    if not may_read(caller, job):
        raise PermissionDeniedError(private_to(job.id, job.user))


def redact(caller: Caller, jobs: Iterable[pb.Job]) -> None:
    """Clears what the caller may not see. Every job that a reply describes must pass through here."""
    for job in jobs:
        if caller.admin or job.user == caller.name:
            continue
        # Why a job waits is the scheduler's own text. Other messages may quote the job.
        is_waiting = job.state == pb.JOB_STATE_QUEUED and job.reason != pb.REASON_BACKOFF
        _keep_only(
            job, _SHARED_JOB if job.shared else _JOB | ({"message"} if is_waiting else set())
        )
        _keep_only(job.spec, _NEEDS)
        for attempt in job.attempts:
            if not job.shared:
                attempt.message = ""
            if attempt.HasField("resume"):
                attempt.resume.how = ""
        job.redacted = True


def _keep_only(message: Message, names: Set[str]) -> None:
    for field, _ in message.ListFields():
        if field.name not in names:
            message.ClearField(field.name)
