"""Reads a snapshot straight from the node that has its files, when the store could not take it.

The node sends a manifest, and then each chunk that the client asks for by its key. Every message has
its length in front.
"""

import os
import struct
import threading
from collections.abc import Sequence
from io import BufferedIOBase

from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.layout import home_of
from gpuq_sdk.snapshot.local import with_offsets
from gpuq_sdk.snapshot.writer import Lister
from gpuq_sdk.v1.manifest_pb2 import Manifest, Piece

_LENGTH = struct.Struct(">I")
_MAX_KEY = 100


def serve(
    stream: BufferedIOBase, root: bytes, tree: trees.Tree, is_allowed: trees.IsAllowed
) -> None:
    """Returns when the client has closed the stream. The paths of `tree` are in a job's folder."""
    with Lister("node", Manifest()) as lister:
        trees.write(root, tree, lister, is_allowed=is_allowed)
        manifest = lister.finish().manifest
    places: dict[str, dict[int, tuple[bytes, int, Piece]]] = {}
    for entry in manifest.entries:
        for offset, piece in with_offsets(entry):
            key = manifests.key_of(manifest.chunks[piece.chunk])
            places.setdefault(key, {})[piece.offset] = home_of(entry), offset, piece
    _send(stream, manifest.SerializeToString())
    while (asked := _receive(stream, _MAX_KEY)) is not None:
        chunk = bytearray()
        for _, (path, offset, piece) in sorted(places.get(asked.decode(), {}).items()):
            with trees.open_file(os.path.join(root, path)) as file:
                trees.check_source(file, is_allowed)
                file.seek(offset)
                chunk[piece.offset :] = file.read(piece.size)
        _send(stream, bytes(chunk))


class NodeSource:
    """The ChunkSource at the client's end."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream
        self._turn = threading.Lock()
        self.manifest = Manifest.FromString(self._answer(manifests.MAX_MANIFEST))

    def get(self, key: str, most: int, upcoming: Sequence[str] = ()) -> bytes | None:
        with self._turn:
            _send(self._stream, key.encode())
            return self._answer(most)

    def _answer(self, most: int) -> bytes:
        if (data := _receive(self._stream, most)) is None:
            raise UnavailableError("the connection to the job's node broke; fetch again")
        return data


def _send(stream: BufferedIOBase, data: bytes) -> None:
    stream.write(_LENGTH.pack(len(data)) + data)
    stream.flush()


def _receive(stream: BufferedIOBase, most: int) -> bytes | None:
    """Returns None if the stream ends early, or announces more than `most` bytes."""
    head = stream.read(_LENGTH.size)
    if len(head) < _LENGTH.size or (size := _LENGTH.unpack(head)[0]) > most:
        return None
    data = stream.read(size)
    return data if len(data) == size else None
