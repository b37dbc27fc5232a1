"""Remembers which files a fetch wrote, so that the next fetch of that job can build on them.

The records lie in gpuq's own folder, and never among the fetched files. Losing one costs only a
download, or a --force.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from google.protobuf.message import DecodeError

from gpuq_sdk import join
from gpuq_sdk.v1.job_pb2 import Job
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry
from gpuq_sdk.v1.records_pb2 import FetchedRecord

KEPT_DAYS = 90


class FetchRecord:
    """The files and symlinks that fetches of one job have written into one folder."""

    def __init__(self, job: Job, is_code: bool, folder: Path) -> None:
        # The time of the submit tells apart the jobs that have the same id in different clusters.
        name = (job.id, job.submitted_at.ToNanoseconds(), is_code, os.path.realpath(folder))
        self._file = _folder() / blake3(ascii(name).encode()).hexdigest(16)
        stored = FetchedRecord()
        with suppress(OSError, DecodeError):
            stored = FetchedRecord.FromString(self._file.read_bytes())
        self.entries = {entry.path: entry for entry in stored.entries}
        self.checkpoint = stored.checkpoint
        """The number that the last fetch asked for, or 0 if it took the job's latest files."""

    def add(self, entries: Iterable[Entry], checkpoint: int) -> None:
        self.entries.update((e.path, e) for e in entries if e.kind != ENTRY_KIND_FOLDER)
        stored = FetchedRecord(entries=self.entries.values(), checkpoint=checkpoint)
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._file.write_bytes(stored.SerializeToString())


def remove_old_records() -> None:
    with suppress(OSError):
        for file in _folder().iterdir():
            if time.time() - file.stat().st_mtime > KEPT_DAYS * 24 * 3600:
                file.unlink()


def _folder() -> Path:
    return join.home() / "fetches"
