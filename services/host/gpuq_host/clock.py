"""The time, as the coordinator's rules and leases use it."""

import time

_OFFSET = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def now() -> float:
    """Seconds since 1970, but steady: setting the system clock must not expire anything."""
    return _OFFSET + time.clock_gettime(time.CLOCK_BOOTTIME)
