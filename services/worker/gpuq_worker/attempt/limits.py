"""The limits on how long a job may show no sign of life: --silence-limit and --idle-limit."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.v1.job_pb2 import REASON_IDLE_LIMIT, REASON_SILENCE_LIMIT, JobSpec
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.keeper.clock import now

MAX_CHECK_SECONDS = 30

Sign = Callable[[], Awaitable[object]]
"""Returns something that changes as the command works."""


@dataclass(frozen=True)
class Limit:
    """A job on several nodes has passed it only when all that still run have."""

    seconds: float
    signs: Sequence[Sign]
    """The cheapest comes first."""
    ending: Ending
    rounds: Rounds | None
    """None for a command that the other nodes have no part in."""

    async def wait_until_passed(self) -> None:
        seen = [await sign() for sign in self.signs]
        active_at = now()
        try:
            while not self._agree(is_passed=now() - active_at >= self.seconds):
                await asyncio.sleep(min(self.seconds / 10, MAX_CHECK_SECONDS))
                for index, sign in enumerate(self.signs):
                    if (state := await sign()) != seen[index]:
                        seen[index] = state
                        active_at = now()
                        break
        except asyncio.CancelledError:
            self._agree(is_passed=False)
            raise

    def _agree(self, *, is_passed: bool) -> bool:
        if self.rounds is None:
            return is_passed
        return self.rounds.agree(self.ending.reason, is_passed=is_passed)


def of_installer(limits: Sequence[Limit]) -> list[Limit]:
    """A build can be silent for long, but one that does nothing at all has hung."""
    idle = (each for each in limits if each.ending.reason == REASON_IDLE_LIMIT)
    return [replace(each, rounds=None) for each in idle]


def of_job(spec: JobSpec, rounds: Rounds, output: list[Sign], work: list[Sign]) -> list[Limit]:
    """`output` follows what the job prints and writes, and `work` whatever else shows that it is busy."""
    found = []
    if seconds := spec.silence_limit_seconds:
        why = f"neither printed nor saved for {format_duration(seconds)}, which is its --silence-limit"
        found.append(
            Limit(seconds, output, Ending(reason=REASON_SILENCE_LIMIT, message=why), rounds)
        )
    if seconds := spec.idle_limit_seconds:
        why = (
            f"neither used its GPU or a core, printed nor wrote a file for {format_duration(seconds)}; "
            "if it is meant to wait, raise its --idle-limit"
        )
        ending = Ending(reason=REASON_IDLE_LIMIT, message=why)
        found.append(Limit(seconds, [*work, *output], ending, rounds))
    return found
