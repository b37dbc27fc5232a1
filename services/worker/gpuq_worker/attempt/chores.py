"""The tasks that run beside a job, such as sending its log. Their failure must not end the job."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from gpuq_sdk.errors import FencedError, GpuqError
from gpuq_sdk.snapshot.remote import StoppedError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
LAST_SECONDS = 1.0
# A chore that has run again for this long without failing is taken to have recovered.
RECOVERY_SECONDS = 30.0


class Chores:
    """Restarts an attempt's chores when they fail, and keeps the reasons for the job's status."""

    def __init__(
        self, attempt: str, on_change: Callable[[], None], on_fenced: Callable[[], None]
    ) -> None:
        self._attempt = attempt
        self._on_change = on_change
        self._on_fenced = on_fenced
        self.group = asyncio.TaskGroup()
        """All of the attempt's tasks belong to it."""
        self._job_has_ended = False
        self.failures: dict[str, str] = {}
        """For the job's status: a sentence about each chore that is failing."""

    def stop_retrying(self) -> None:
        """Once the job has ended, a chore that cannot succeed must not hold back the ending."""
        self._job_has_ended = True

    def start(self, complaint: str, chore: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Starts a chore that outlasts the job's command."""

        async def run() -> None:
            try:
                await self.run(complaint, chore)
            except FencedError:
                # Drop the attempt now: its other tasks may be waiting for transfers to stop.
                self._on_fenced()

        return self.group.create_task(run())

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


async def wait_for(chore: asyncio.Task[None] | None, gives_up: Callable[[], bool]) -> None:
    """Waits for a chore's last work, for a moment at least, and until `gives_up` says so."""
    if chore is not None:
        while (await asyncio.wait([chore], timeout=LAST_SECONDS))[1] and not gives_up():
            pass
        chore.cancel()
