"""The workdirs and inputs that are in the store, by their snapshots' ids."""

from collections.abc import Iterable

from gpuq_sdk.v1.records_pb2 import InputRecord

MAX_HINTS_KEPT = 16


class InputTable(dict[str, InputRecord]):
    """Finds an input by its id, or by a *hint*.

    A hint is a hash of where an input came from, or of its files' names and sizes. An upload builds
    on the last input that had one of its hints, which probably holds the same bytes.
    """

    def __init__(self) -> None:
        self.by_hint: dict[tuple[str, bytes], dict[str, None]] = {}
        """Ids by user and hint. The input that was sent last is at the end."""

    def load(self, records: Iterable[InputRecord]) -> None:
        for record in sorted(records, key=lambda each: each.submission_ids[-1]):
            self.put(record, [])

    def put(self, record: InputRecord, new_hints: Iterable[bytes]) -> None:
        if record.snapshot.id in self:
            self.remove(record.snapshot.id)
        record.hints[:] = list(dict.fromkeys([*new_hints, *record.hints]))[:MAX_HINTS_KEPT]
        self[record.snapshot.id] = record
        for hint in record.hints:
            self.by_hint.setdefault((record.user, hint), {})[record.snapshot.id] = None

    def remove(self, snapshot_id: str) -> None:
        record = self.pop(snapshot_id)
        for hint in record.hints:
            del self.by_hint[record.user, hint][snapshot_id]
            if not self.by_hint[record.user, hint]:
                del self.by_hint[record.user, hint]

    def last_with(self, user: str, hint: bytes) -> InputRecord | None:
        ids = self.by_hint.get((user, hint))
        return self[next(reversed(ids))] if ids else None
