"""Reads the events that the hook appends to a file. The job can write anything there."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gpuq_sdk.contract.units import KIB

MAX_LINE = 256 * KIB
MAX_LINES = 500
Name = Annotated[str, msgspec.Meta(max_length=100)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Capability = Annotated[float, msgspec.Meta(ge=0, lt=100)]
Parts = Annotated[
    list[Literal["weights", "optimizer", "learning rate"]], msgspec.Meta(max_length=3)
]


class Event(msgspec.Struct):
    """Each kind of event sets only some of the fields; see evidence.py."""

    event: str
    pid: int
    at: Count
    """Nanoseconds since 1970."""
    id: Name = ""
    series: Name = ""
    data: dict[str, Any] = msgspec.field(default_factory=dict)
    way: Name = ""
    how: str = ""
    why: str = ""
    text: str = ""
    verdict: Literal["whole", "partial", "started_over", "unchecked"] = "unchecked"
    step: Count | None = None
    missing: Parts = msgspec.field(default_factory=list)
    matched: Parts = msgspec.field(default_factory=list)
    fingerprint: Name = ""
    owner: Name = ""
    settings: Name = ""
    cuda_version: Name = ""
    least_capability: Capability = 0
    most_capability: Capability = 0
    needs_step: bool = False
    is_final: bool = False
    is_on: bool = False
    is_warning: bool = False


_decoder = msgspec.json.Decoder(Event)


class EventFile:
    """It is opened before the job starts, so the job cannot put another file in its place."""

    def __init__(self, path: Path) -> None:
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        self._descriptor = os.open(path, flags, 0o600)
        self._offset = 0
        self.has_more = False
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            self.close()
            raise OSError(f"{path} is no file")

    def read(self) -> Iterator[Event]:
        """Yields the next events, up to a bounded amount. A line that makes no sense is passed over."""
        data = os.pread(self._descriptor, MAX_LINE, self._offset)
        *lines, rest = data.split(b"\n", MAX_LINES)
        self.has_more = len(data) == MAX_LINE or len(lines) == MAX_LINES
        self._offset += len(data) - (len(rest) if len(rest) < MAX_LINE else 0)
        for line in lines:
            with suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
                yield _decoder.decode(line)

    def close(self) -> None:
        os.close(self._descriptor)
