"""What the core knows of whatever adds nodes while jobs wait, and takes them away again."""

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_sdk.v1.records_pb2 import JobRecord, WorkerRecord


class Supplier:
    """The rules call it from inside their events. This one supplies no node."""

    def owns(self, node: str) -> bool:
        """Whether it has added this node, and so decides when the node departs."""
        return False

    def untrusted_class(self, token: str) -> str:
        """The class that a job with secrets must ask for to run on this token's workers, if any."""
        return ""

    def seconds_left(self, now: float, node: str) -> float | None:
        """How long the node may stay at most, if that has a limit."""
        return None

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

    def begin_term(self, now: float) -> None:
        """The stored records have been loaded."""

    def review(self, now: float) -> None:
        """Called once a second."""
