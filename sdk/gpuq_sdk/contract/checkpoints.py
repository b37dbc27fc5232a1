"""What the client and the coordinator both say about a job's checkpoints."""

from collections.abc import Sequence

from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1.job_pb2 import Snapshot

WHAT_IS_KEPT = "gpuq keeps the files that a job writes in its own folder"


def find_checkpoint(job_id: int, checkpoints: Sequence[Snapshot], number: int) -> Snapshot:
    for checkpoint in checkpoints:
        if checkpoint.number == number:
            return checkpoint
    kept = ", ".join(map(str, sorted(each.number for each in checkpoints))) or "none"
    raise NotFoundError(f"job {job_id} has no checkpoint {number}; it has: {kept}")


def private_to(job_id: int, user: str, is_shared: bool = False) -> str:
    if is_shared:
        return f"job {job_id} belongs to {user}; only they or an admin can fetch its code"
    return (
        f"job {job_id} is private to {user}; they or an admin can share it with "
        f"`gpuqctl update {job_id} --share`"
    )


def holds_save(checkpoint: Snapshot) -> bool:
    """A checkpoint that does not say is taken to."""
    return checkpoint.holds_save or not checkpoint.HasField("holds_save")
