"""Pieces that this machine already has, so that a restore need not download them.

A file here may have changed since it was indexed. So a piece is used only if it matches its hash.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from blake3 import blake3

from gpuq_sdk.snapshot.tree import open_file
from gpuq_sdk.v1.manifest_pb2 import Entry, Piece

MAX_PLACES = 3
"""How many places are remembered for one piece."""


@dataclass(eq=False, slots=True)
class Source:
    """A local file that had some of the wanted pieces. Its path is updated if the file is moved."""

    path: bytes
    size: int


class Place(NamedTuple):
    """Where a piece starts."""

    source: Source
    offset: int


@dataclass
class LocalPieces:
    """The local places of the pieces that one restore wants, by their hashes."""

    places: dict[bytes, list[Place]] = field(default_factory=dict)

    @classmethod
    def wanted_by(cls, entries: Iterable[Entry]) -> "LocalPieces":
        return cls({piece.hash: [] for entry in entries for piece in entry.pieces})

    def add(self, root: bytes, entries: Iterable[Entry]) -> bool:
        """Notes the wanted pieces of these files below `root`, and returns whether they have any."""
        has_any = False
        for entry in entries:
            source = Source(os.path.join(root, entry.path), entry.size)
            for offset, piece in with_offsets(entry):
                known = self.places.get(piece.hash)
                if known is not None and len(known) < MAX_PLACES:
                    known.append(Place(source, offset))
                    has_any = True
        return has_any

    def read(self, piece: Piece) -> bytes | None:
        """Returns the piece's bytes from the first place that still has them."""
        for source, offset in self.places.get(piece.hash, ()):
            if (data := read_verified(source.path, offset, piece)) is not None:
                return data
        return None


def with_offsets(entry: Entry) -> Iterator[tuple[int, Piece]]:
    """Yields each piece of a file with its offset in that file."""
    offset = 0
    for piece in entry.pieces:
        yield offset, piece
        offset += piece.size


def read_verified(path: bytes, offset: int, piece: Piece) -> bytes | None:
    """Returns the file's bytes at this offset if they are the piece, and otherwise None."""
    try:
        with open_file(path) as file:
            file.seek(offset)
            data = file.read(piece.size)
    except OSError:
        return None
    return data if blake3(data).digest() == piece.hash else None
