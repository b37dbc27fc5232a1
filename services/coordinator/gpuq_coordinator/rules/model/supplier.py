"""What the core knows of whatever adds nodes while jobs wait, and takes them away again."""

from typing import NamedTuple

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_sdk.v1.fleet_pb2 import Traffic
from gpuq_sdk.v1.records_pb2 import JobRecord, WorkerRecord


class Terms(NamedTuple):
    """The fields of a WorkerShape that follow from where its node has come from."""

    is_rented: bool = False
    untrusted_class: str = ""
    refuses_unlucky: bool = False
    required_class: str = ""


class Supplier:
    """The rules call it from inside their events. This one supplies no node."""

    def owns(self, node: str) -> bool:
        """Whether it has added this node, and so decides when the node departs."""
        return False

    def terms(self, token: str) -> Terms:
        """Those of this token's workers."""
        return Terms()

    def seconds_left(self, now: float, node: str) -> float | None:
        """How long the node may stay at most, if that has a limit."""
        return None

    def checkpoint_cost(self, job: JobRecord) -> float:
        """What the traffic of the running job's next checkpoint is likely to cost."""
        return 0

    def checkpoint_seconds(self, job: JobRecord) -> float:
        """The interval at which the running job's checkpoints pay best, or 0 if they are free."""
        return 0

    def explain(self, now: float, needs: Needs) -> list[str]:
        """What it is doing for a waiting job, in sentences."""
        return []

    def outlook(self) -> str:
        """Ends the sentence that a job waits until a worker that fits joins."""
        return ""

    def check_hello(self, token: str, node: str) -> None:
        """Raises if a worker may not join with this token under this node's name."""

    def note_hello(self, now: float, record: WorkerRecord) -> None:
        """A worker is joining. Its record may still be amended."""

    def note_start(self, now: float, job: JobRecord, node: str) -> None:
        """The job has been assigned to this node."""

    def note_traffic(self, now: float, node: str, traffic: Traffic) -> None:
        """A worker has sent its node's counters."""

    def note_upload(self, now: float, job: JobRecord, rank: int, size: int) -> None:
        """One node of a job has stored so many bytes."""

    def note_work(self, node: str, *, is_lost: bool) -> None:
        """A job has saved progress or come to an end there, or else has been lost."""

    def begin_term(self, now: float) -> None:
        """The stored records have been loaded."""

    def review(self, now: float) -> None:
        """Called once a second."""
