"""What follows from the verdict on a snapshot."""

from typing import TypeAlias

from gpuq_sdk.v1 import snapshot_service_pb2 as api

Verdict: TypeAlias = "api.Verdict.ValueType"

NEW_SAVE = (api.VERDICT_SAVED, api.VERDICT_REDONE)
"""Such a checkpoint gets a number of its own. Any other takes the place of the newest."""
PROGRESS = (api.VERDICT_SAVED, api.VERDICT_RESULTS)
"""Such a checkpoint resets the job's count of losses."""
