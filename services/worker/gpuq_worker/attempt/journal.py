"""Keeps an attempt's ending on disk, so that a restarted worker can still store and report it."""

import os
from pathlib import Path

from google.protobuf.message import DecodeError

from gpuq_sdk.snapshot.layout import OUTPUT, is_in_output
from gpuq_sdk.snapshot.manifest import with_ancestors
from gpuq_sdk.snapshot.tree import IsAllowed, Tree
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_worker.attempt import endings
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.checkpoint.written import Written

VERSION = 2
"""A record of version 1 has no `saved`, and means the same as one of version 2 without it."""
RANK = "rank"
"""The file in an attempt's folder that tells a restarted worker its rank, unless that is 0."""


def new(boot_id: str) -> EndingRecord:
    return EndingRecord(version=VERSION, boot_id=boot_id)


def save(record: EndingRecord, folder: Path) -> None:
    with open(draft := f"{folder}/ending.new", "wb") as file:
        file.write(record.SerializeToString())
    os.rename(draft, f"{folder}/ending")


def files_in(record: EndingRecord, root: bytes, is_own: IsAllowed) -> Tree:
    """The result of an attempt of which only its record is left."""
    if not record.HasField("saved"):
        return Written(root, Selection(), {}, is_own).result()
    paths = with_ancestors(entry.path for entry in record.saved.entries)
    # No pattern is known any more, so the record alone decides.
    found = Written(root, Selection(exclude=["!*"]), {}, is_own).result().nodes
    has_output = OUTPUT in paths  # A record of 0.1.125 lists only what lay elsewhere.
    nodes = {p: n for p, n in found.items() if p in paths or (is_in_output(p) and not has_output)}
    return Tree(nodes, deleted=list(record.saved.deleted))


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
    is_known = 1 <= found.version <= VERSION
    if is_known and (found.stored or found.is_synced or found.boot_id == boot_id):
        return found
    lost = new(boot_id)
    lost.ending.CopyFrom(endings.lost(f"{worker} was restarted"))
    lost.stored = True
    return lost
