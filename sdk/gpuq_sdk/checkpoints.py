"""What the client and the coordinator both say about a job's checkpoints."""

from collections.abc import Sequence

from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1.job_pb2 import Snapshot

WHAT_IS_KEPT = (
    "gpuq keeps output/, the model files that a job writes, and the paths given to --save"
)


def find_checkpoint(job_id: int, checkpoints: Sequence[Snapshot], number: int) -> Snapshot:
    for checkpoint in checkpoints:
        if checkpoint.number == number:
            return checkpoint
    kept = ", ".join(map(str, sorted(each.number for each in checkpoints))) or "none"
    raise NotFoundError(f"job {job_id} has no checkpoint {number}; it has: {kept}")
