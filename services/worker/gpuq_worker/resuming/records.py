"""Keeps the hook's records of a job's saves, and chooses those that go into a checkpoint."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.v1.manifest_pb2 import HookRecord

# A file's time may be a clock tick earlier than that of the record which was made before it.
TICK_NS = 20 * 10**6
NEAR_EACH_SAVE = 3
MAX_IN_SERIES = 500
MAX_SERIES = 1024
MAX_HELD_BYTES = 32 * MIB
MAX_STORED_BYTES = 4 * MIB


class Records:
    """Only the event loop adds to it, while a thread may call kept_with()."""

    def __init__(self) -> None:
        self._series: dict[str, dict[str, HookRecord]] = {}
        """The one that was added to last comes last."""
        self._size = 0

    def add(self, record: HookRecord) -> None:
        """A record that is sent again keeps its first time, which is that of its save."""
        series = self._series[record.series] = self._series.pop(record.series, {})
        if earlier := series.get(record.id):
            record.at_ns, record.run_seconds = earlier.at_ns, earlier.run_seconds
            self._size -= len(earlier.data)
        series[record.id] = record
        self._size += len(record.data)
        while len(series) > MAX_IN_SERIES or (self._size > MAX_HELD_BYTES and len(series) > 1):
            self._size -= len(series.pop(next(iter(series))).data)
        while len(self._series) > MAX_SERIES or self._size > 2 * MAX_HELD_BYTES:
            oldest = self._series.pop(next(iter(self._series)))
            self._size -= sum(len(each.data) for each in oldest.values())

    def find(self, record_id: str) -> HookRecord | None:
        return next((each[record_id] for each in self._series.values() if record_id in each), None)

    def kept_with(self, saved_at: Sequence[int]) -> list[HookRecord]:
        """The last few of each series, and the few before each of these times of files."""
        kept: list[HookRecord] = []
        size = 0
        for series in reversed(list(self._series.values())):
            records = list(series.values())
            ends = {len(records)}
            for moment in saved_at:
                before = (i + 1 for i, each in enumerate(records) if each.at_ns <= moment + TICK_NS)
                ends.add(max(before, default=0))
            chosen = {i for end in ends for i in range(max(end - NEAR_EACH_SAVE, 0), end)}
            size += sum(len(records[i].data) for i in chosen)
            if size > MAX_STORED_BYTES:
                break
            kept[:0] = (records[i] for i in sorted(chosen))
        return sorted(kept, key=lambda record: record.at_ns)

    def __bool__(self) -> bool:
        return bool(self._series)


def for_hook(record: HookRecord) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(record.data)
    return data | {"is_borrowed": not record.attempt}


def is_fingerprint(record: HookRecord) -> bool:
    return record.series.startswith("fingerprint")


class Writers:
    """Tells from a file's time which fingerprint was taken for the save that wrote it."""

    def __init__(self, records: Iterable[HookRecord]) -> None:
        fingerprints = sorted(filter(is_fingerprint, records), key=lambda each: each.at_ns)
        self._times = [each.at_ns for each in fingerprints]
        self._parsed = [for_hook(each) for each in fingerprints]

    def at(self, mtime_ns: int) -> dict[str, Any]:
        index = bisect_right(self._times, mtime_ns + TICK_NS)
        return self._parsed[index - 1] if index else {}


def step_at(records: Iterable[HookRecord], mtime_ns: int) -> int | None:
    step = Writers(records).at(mtime_ns).get("step")
    return step if isinstance(step, int) else None
