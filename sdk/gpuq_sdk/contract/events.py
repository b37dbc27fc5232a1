"""The events that a receiver of notifications can ask for."""

from collections.abc import Iterable

from gpuq_sdk.errors import InvalidArgumentError

ENDED = "ended"
FAILED = "failed"
STARTED_OVER = "started-over"
IDLE = "idle"
UNSTORED = "unstored"
BUDGET = "budget"
POOL_STOPPED = "pool-stopped"
UNDESTROYED = "undestroyed"
EVENTS = (ENDED, FAILED, STARTED_OVER, IDLE, UNSTORED, BUDGET, POOL_STOPPED, UNDESTROYED)


def parse_events(given: Iterable[str]) -> list[str]:
    """Each item may be several, between commas."""
    names = {name for text in given for name in text.lower().replace(",", " ").split()}
    if unknown := names - {*EVENTS}:
        raise InvalidArgumentError(
            f"there is no event {min(unknown)[:40]!r}; there are {', '.join(EVENTS)}"
        )
    return [name for name in EVENTS if name in names]


def is_wanted(event: str, wanted: Iterable[str]) -> bool:
    """A failure is an ending too."""
    names = set(wanted)
    return not names or event in names or (event == FAILED and ENDED in names)
