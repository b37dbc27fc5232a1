"""Reads the scalars in a TensorBoard event file while the job writes it.

A record is its length in 8 bytes, a checksum in 4, an event, and another checksum in 4. TensorBoard's
own reader would bring NumPy and a web server to every node, and computes the checksums in Python over
every image. So this reads the framing itself, checks no checksum, and leaves the events to protobuf.
"""

import os
import re
import struct
import time
from collections.abc import Container

from google.protobuf.message import DecodeError

from gpuq_sdk.contract.units import KIB, MIB
from gpuq_sdk.snapshot.tree import IsAllowed, check_source, is_any, open_file
from gpuq_sdk.v1.event_file_pb2 import BoardEvent, BoardValue
from gpuq_worker.metrics.curves import Curve, Curves

LARGEST_EVENT = 256 * KIB
"""A larger one is an image or a graph, and is not read."""
SAMPLED_RECORDS = 200
# A file that was begun longer than this before the job's start came with its workdir or checkpoint.
CLOCK_SLACK_SECONDS = 2
_HEADER, _FOOTER = struct.Struct("<Q4x"), 4
_PACKED = {(1, 4): struct.Struct("<f"), (2, 8): struct.Struct("<d")}
_SPLIT = re.compile(r"train(ing)?|val(id|idation)?|eval|test")


class EventReader:
    """Reads on from where it stopped. A record that is cut off is read once it is whole."""

    def __init__(
        self,
        root: bytes,
        path: bytes,
        curves: Curves,
        started_at: float,
        taken: Container[str],
        is_own: IsAllowed = is_any,
    ) -> None:
        """`path` is relative to `root`. Tags with a name in `taken` are passed over."""
        self._path, self._curves = os.path.join(root, path), curves
        self._started_at, self._taken = started_at, taken
        self._home = os.path.dirname(path) or b"."
        self._folder = os.path.basename(self._home).decode(errors="replace")
        self._is_own = is_own
        self._known: dict[str, Curve] = {}
        self._offset = 0
        self._is_old: bool | None = None

    def read(self, deadline: float, last_deadline: float) -> bool:
        """Returns whether it found a value. Past `deadline` it only samples, and past the last it stops."""
        if self._is_old or os.lstat(self._path).st_size <= self._offset:
            return False
        found = False
        with open_file(self._path) as file:
            check_source(file, self._is_own)
            while (
                time.thread_time() < last_deadline
                and (records := self._records(file.fileno())) is not None
            ):
                if self._is_old is None and records:
                    self._is_old = (
                        _parse(records[0]).wall_time < self._started_at - CLOCK_SLACK_SECONDS
                    )
                if self._is_old:
                    break
                is_late = time.thread_time() > deadline
                for record in records[-SAMPLED_RECORDS:] if is_late else records:
                    found |= self._add(_parse(record), is_late)
        return found

    def _records(self, file: int) -> list[bytes] | None:
        """The next whole records, or None at the end."""
        size, at, records = os.fstat(file).st_size, 0, []
        data = os.pread(file, MIB, self._offset)
        while at + _HEADER.size <= len(data):
            (length,) = _HEADER.unpack_from(data, at)
            end = at + _HEADER.size + length + _FOOTER
            if self._offset + end > size or (length <= LARGEST_EVENT and end > len(data)):
                break
            if length <= LARGEST_EVENT:
                records.append(data[at + _HEADER.size : end - _FOOTER])
            at = end
        self._offset += at
        return records if at else None

    def _add(self, event: BoardEvent, is_sample: bool) -> bool:
        found = False
        for each in event.summary.values:
            if (value := _scalar(each)) is not None and (curve := self._curve_of(each.tag)):
                curve.add_event(event.step, value, event.wall_time - self._started_at, self)
                curve.is_thinned |= is_sample
                found = True
        return found

    def _curve_of(self, tag: str) -> Curve | None:
        """A name belongs to the first folder that uses it. A later one puts its own name in front."""
        if tag in self._known:
            return self._known[tag]
        name = "".join(filter(str.isprintable, self._name(tag)))
        if not name or name in self._taken:
            return None
        folders = self._home.decode(errors="replace").split("/")
        for count in range(len(folders) + 1):
            curve = self._curves.named("/".join([*folders[len(folders) - count :], name]))
            if curve is None or curve.folder in (b"", self._home):
                break
        if curve is not None:
            curve.folder, self._known[tag] = curve.folder or self._home, curve
        return curve

    def _name(self, tag: str) -> str:
        """The tag, with the folder's name where that is all that tells two curves apart."""
        if _SPLIT.fullmatch(self._folder) and not tag.startswith(self._folder):
            return f"{self._folder}/{tag}"  # Keras writes the same tags to train/ and validation/.
        start = tag.replace("/", "_") + "_"
        if self._folder.startswith(start):
            return f"{tag}/{self._folder.removeprefix(start)}"  # add_scalars() makes a folder for each.
        return tag


def _parse(record: bytes) -> BoardEvent:
    try:
        return BoardEvent.FromString(record)
    except DecodeError:
        return BoardEvent()


def _scalar(value: BoardValue) -> float | None:
    if value.HasField("simple_value"):
        return _shortest(value.simple_value)
    tensor = value.tensor
    if tensor.shape:
        return None
    packed = _PACKED.get((tensor.dtype, len(tensor.content)))
    numbers = packed.unpack(tensor.content) if packed else [*tensor.floats, *tensor.doubles]
    if not numbers:
        return None
    return _shortest(numbers[0]) if tensor.dtype == 1 else float(numbers[0])


def _shortest(value: float) -> float:
    """Rounds to the digits that a float32 has, so that 0.1 does not become 0.10000000149."""
    return float(f"{value:.7g}")
