"""Remembers for how long an attempt's uploads have been failing, and why."""

import math
from collections.abc import Callable

from gpuq_worker.keeper.clock import now

# Failures are reported only after this long, since a fail-over or a reconnect is over sooner.
WORTH_TELLING_SECONDS = 5


class StoreTrouble:
    """Has a text for the job's status once uploads have been failing for some seconds."""

    def __init__(self, complaint: str, on_change: Callable[["StoreTrouble"], None]) -> None:
        self.complaint, self._on_change = complaint, on_change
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
        text = f"{self.complaint}: {cause}" if lasting else ""
        if text != self.text:
            self.text = text
            self._on_change(self)
