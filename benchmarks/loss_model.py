"""A model of the useful time of a job that loses its node once a day, made from measured parts.

The whole state changes between two saves, and the successor is idle but has nothing cached.
"""

from dataclasses import dataclass

from benchmarks.bench import show

DAY, SAVE_EVERY = 86400, 600
QUIET, TTL = 10, 15
WARMING_AFTER = 3
"""On average, how long after a freeze its worker counts as late."""


@dataclass(frozen=True)
class Parts:
    start: float
    """The seconds from a resumed program's first line to its first step."""
    up: float
    """The share of the link that an upload fills."""
    down: float


def seconds_lost(parts: Parts, size: float, rate: float) -> float:
    upload, download = size / (rate * parts.up), size / (rate * parts.down)
    # A checkpoint counts once it is stored, and the next one cannot be sent before that.
    interval = max(SAVE_EVERY, upload)
    done_again = interval / 2 + QUIET + upload
    wait = min(max(interval / 2 / 10, TTL), 5 * TTL)
    return done_again + max(wait, WARMING_AFTER + download) + parts.start


def show_table(parts: Parts) -> None:
    shares = f"{parts.up:.0%} of the link up and {parts.down:.0%} down"
    print(f"The model, with a start of {parts.start:.1f} s, {shares}, a save each {SAVE_EVERY} s")
    for megabits in (200, 1000):
        for gigabytes in (1, 10, 100):
            lost = seconds_lost(parts, gigabytes * 1e9, megabits * 1e6 / 8)
            title = f"{gigabytes} GB at {megabits} Mbit/s"
            show(title, f"{lost:.0f} s for each loss", 100 * (1 - lost / DAY), least=99)
