"""An attempt's transfers, and for how long they have been failing."""

import logging
import math
from collections.abc import Callable

from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.v1.worker_service_pb2 import Fence
from gpuq_worker.keeper.clock import now
from gpuq_worker.resources import Resources

log = logging.getLogger(__name__)

# Failures are reported only after this long, since a fail-over or a reconnect is over sooner.
WORTH_TELLING_SECONDS = 5


class StoreTrouble:
    """Has a text for the job's status once uploads have been failing for some seconds."""

    def __init__(self, complaint: str, on_change: Callable[[str], None]) -> None:
        self._complaint = complaint
        self._on_change = on_change
        self._since = math.inf
        self.text = ""

    @property
    def seconds(self) -> float:
        return max(now() - self._since, 0)

    def note_lasting(self, cause: str) -> None:
        """Like note(), for a failure that is known to last."""
        self._since = min(self._since, now() - 2 * WORTH_TELLING_SECONDS)
        self.note(cause)

    def note(self, cause: str) -> None:
        """Call after each step that fails, and with "" after one that succeeds again."""
        self._since = min(self._since, now()) if cause else math.inf
        lasting = self.seconds > WORTH_TELLING_SECONDS
        text = f"{self._complaint}: {cause}" if lasting else ""
        if text != self.text:
            self.text = text
            self._on_change(text)


class Transfers:
    """They wait for the store however long it is away, until they are all called off together."""

    def __init__(self, resources: Resources, fence: Fence) -> None:
        self._resources = resources
        self._fence = fence
        self._remotes: list[Remote] = []

    def open(self, on_trouble: Callable[[str], None] = lambda cause: None) -> Remote:
        self._remotes.append(remote := self._resources.remote(on_trouble))
        return remote

    def trouble(self, complaint: str) -> StoreTrouble:
        return StoreTrouble(complaint, self._tell)

    def stop(self) -> None:
        for remote in self._remotes:
            remote.stop.set()

    def _tell(self, trouble: str) -> None:
        fields = {"job": self._fence.job_id, "attempt": self._fence.generation}
        text = trouble or "the store takes its uploads again"
        log.warning("job %d, attempt %d: %s", *fields.values(), text, extra=fields)
        self._resources.report(urgent=False)
