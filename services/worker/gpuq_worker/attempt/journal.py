"""Keeps an attempt's ending on disk, so that a restarted worker can still store and report it."""

import os
from pathlib import Path

from google.protobuf.message import DecodeError

from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_worker.attempt import endings
from gpuq_worker.prepare.workspace import RANK

OUTPUT_ONLY, WITH_SAVED_PATHS = 1, 2


def new(boot_id: str) -> EndingRecord:
    return EndingRecord(version=OUTPUT_ONLY, boot_id=boot_id)


def save(record: EndingRecord, folder: Path) -> None:
    # A record with saved paths gets its own version. A worker that reads only OUTPUT_ONLY would
    # otherwise store output/ alone and report success.
    record.version = WITH_SAVED_PATHS if record.HasField("saved") else OUTPUT_ONLY
    with open(draft := f"{folder}/ending.new", "wb") as file:
        file.write(record.SerializeToString())
    os.rename(draft, f"{folder}/ending")


def rank_in(folder: Path) -> int:
    try:
        return int((folder / RANK).read_text())
    except (OSError, ValueError):
        return 0


def recover(folder: Path, boot_id: str, worker: str) -> EndingRecord:
    """Returns the saved record, or a LOST one if the record or its output cannot be trusted."""
    try:
        found = EndingRecord.FromString((folder / "ending").read_bytes())
    except (FileNotFoundError, DecodeError):
        found = EndingRecord()
    is_known = found.version in (OUTPUT_ONLY, WITH_SAVED_PATHS)
    if is_known and (found.stored or found.is_synced or found.boot_id == boot_id):
        return found
    lost = new(boot_id)
    lost.ending.CopyFrom(endings.lost(f"{worker} was restarted"))
    lost.stored = True
    return lost
