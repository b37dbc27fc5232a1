"""The time, as the coordinator's rules and leases use it."""

import time

_OFFSET = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def now() -> float:
    """Seconds since 1970. The value never jumps, so setting the system clock expires nothing."""
    return _OFFSET + time.clock_gettime(time.CLOCK_BOOTTIME)
