"""The tasks that run beside a job, such as sending its log. Their failure must not end the job."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from gpuq_sdk.errors import FencedError, GpuqError
from gpuq_sdk.snapshot.remote import StoppedError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
# A chore that has run again for this long without failing is taken to have recovered.
RECOVERY_SECONDS = 30.0


class Chores:
    """Restarts an attempt's chores when they fail, and keeps the reasons for the job's status."""

    def __init__(self, attempt: str, on_change: Callable[[], None]) -> None:
        self._attempt, self._on_change = attempt, on_change
        self._job_has_ended = False
        self.failures: dict[str, str] = {}
        """For the job's status: a sentence about each chore that is failing."""

    def stop_retrying(self) -> None:
        """Once the job has ended, a chore that cannot succeed must not hold back the ending."""
        self._job_has_ended = True

    async def run(self, complaint: str, chore: Callable[[], Awaitable[None]]) -> None:
        """Runs a chore until it returns, and retries it after a failure while the job runs.

        FencedError and StoppedError are raised to the caller instead.
        """
        loop = asyncio.get_running_loop()
        while True:
            recovery = loop.call_later(RECOVERY_SECONDS, self._note_recovery, complaint)
            try:
                return await chore()
            except (FencedError, StoppedError):
                raise
            except Exception as error:
                self._note_failure(complaint, error)
            finally:
                recovery.cancel()
            if self._job_has_ended:
                return None
            await asyncio.sleep(RETRY_SECONDS)

    def _note_failure(self, complaint: str, error: Exception) -> None:
        if complaint not in self.failures:
            is_bug = not isinstance(error, OSError | GpuqError)
            log.warning("%s: %s: %s", self._attempt, complaint, error, exc_info=is_bug)
            self.failures[complaint] = f"{complaint}: {error}"
            self._on_change()

    def _note_recovery(self, complaint: str) -> None:
        if self.failures.pop(complaint, None):
            self._on_change()
