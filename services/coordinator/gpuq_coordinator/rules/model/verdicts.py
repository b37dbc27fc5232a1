"""What follows from the verdict on a snapshot."""

from typing import TypeAlias

from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import PartRecord

Verdict: TypeAlias = "api.Verdict.ValueType"

NEW_SAVE = (api.VERDICT_SAVED, api.VERDICT_REDONE)
"""Such a checkpoint gets a number of its own. Any other takes the place of the newest."""
PROGRESS = (api.VERDICT_SAVED, api.VERDICT_RESULTS)
"""Such a checkpoint resets the job's count of losses."""


def of(message: api.CommitUploadRequest | PartRecord) -> Verdict:
    """A job that was running when its cluster was upgraded gives two flags instead."""
    if message.verdict:
        return message.verdict
    return api.VERDICT_LOGS if message.logs_only or message.no_progress else api.VERDICT_SAVED
