"""Guards that can be taken out of the product, to show that the checker then fails."""

from typing import NamedTuple


class Guard(NamedTuple):
    program: str
    patch: str
    lane: str
    """The lane of faults that the guard exists for."""
    violation: str | tuple[str, ...]
    """How the checker's complaint must start, or each way that it may."""


# Without the first change a stale copy is told to end, and only by luck writes before it hears.
_NO_GENERATION_CHECK = """
from gpuq_coordinator.rules.lifecycle import fencing
from gpuq_coordinator.rules.views import dispatch

def assignments(state, now, worker, followed, current=dispatch.assignments):
    message = current(state, now, worker, followed)
    for job_id, generation in worker.reported:
        if job_id in state.runs and job_id not in worker.holding:
            message.assignments.add(fence={"job_id": job_id, "generation": generation})
    return message

dispatch.assignments = assignments
fencing.is_open = lambda state, fence, worker: fence.job_id in state.runs
"""
_EVERY_ENDING_IS_WHOLE = """
from gpuq_worker.checkpoint.capturer import Capturer
async def is_resumable(self, exit):
    return True
Capturer.is_resumable = is_resumable
"""
_OLDER_CHECKPOINTS_ARE_GARBAGE = """
from gpuq_coordinator.rules.views import retention
def add(self, snapshots, uploads, real=retention.Live.add):
    return real(self, [*snapshots[:1], *snapshots[-1:]], uploads)
retention.Live.add = add
"""
_NO_CONFIRMATION = """
from gpuq_worker.checkpoint.capturer import Capturer
Capturer._is_unchanged = lambda self, held: True
"""
_NO_PATIENCE = """
from gpuq_sdk.transport import retry
from gpuq_sdk.errors import UnavailableError
"""

GUARDS = {
    "generation-check": Guard("gpuq_coordinator", _NO_GENERATION_CHECK, "zombies", "promise 2"),
    "whole-saves": Guard("gpuq_worker", _EVERY_ENDING_IS_WHOLE, "zombies", "promise 5"),
    "confirmation": Guard("gpuq_worker", _NO_CONFIRMATION, "stalls", "promise 5: a checkpoint"),
    "live-snapshots": Guard(
        "gpuq_coordinator", _OLDER_CHECKPOINTS_ARE_GARBAGE, "zombies", "promise 8"
    ),
    "patience-with-refusals": Guard(
        "gpuq_worker",
        _NO_PATIENCE + "retry.on_stream = lambda error, *_: type(error) is UnavailableError",
        "refusals",
        "promise 4: node",
    ),
    "patience-with-the-store": Guard(
        "gpuq_worker",
        _NO_PATIENCE + "retry.in_transfer = lambda error: False",
        "store",
        ("promise 4: attempt", "promise 4: job"),
    ),
}


def variables_without(name, folder):
    """The variables under which the guard's program patches itself as it starts."""
    guard = GUARDS[name]
    folder.mkdir(parents=True)
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif {guard.program!r} in sys.orig_argv:\n    exec({guard.patch!r})\n"
    )
    return {"PYTHONPATH": str(folder)}
