"""The clock that a worker and its keeper share."""

import time


def now() -> float:
    """Seconds since boot. It goes on while the machine is suspended, so a deadline passes then too."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
