"""Reads a snapshot: its manifest, checked, and its chunks, verified."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import Protocol, TypeVar

from gpuq_sdk.contract.limits import MANIFEST
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.snapshot import codec
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import Entry, Manifest

T = TypeVar("T")
THREADS = 4
SIGN_AHEAD = 64
Fetch = Callable[[], memoryview]
"""Downloads and verifies one chunk."""


class ChunkSource(Protocol):
    """Where a reader gets a snapshot's objects from."""

    def get(self, key: str, most: int, upcoming: Sequence[str] = ()) -> bytes | None:
        """Returns at most `most` bytes of an object, or None if it is missing.

        Several threads call it. `upcoming` are the next keys, whose URLs can be signed in advance.
        """


class Reader:
    """One snapshot, opened for reading. Everything that it returns has been verified."""

    def __init__(
        self, snapshot: Snapshot | Manifest, source: ChunkSource, include: Sequence[str] = ()
    ) -> None:
        """Takes the pointer to a stored snapshot, or a manifest that was put together here."""
        self._source = source
        if isinstance(snapshot, Manifest):
            self.manifest = snapshot
        else:
            stored = source.get(f"{snapshot.id}/{MANIFEST}", manifests.MAX_MANIFEST)
            self.manifest = manifests.decode(stored, snapshot.manifest_hash)
        manifests.validate(self.manifest)
        if isinstance(snapshot, Snapshot) and manifests.digest(self.manifest) != snapshot.digest:
            raise DamagedError("its manifest does not match its digest")
        self.entries = _matching(self.manifest.entries, include)
        """The entries that `include` names, with the folders above them."""

    def chunks(self, order: Sequence[int]) -> Iterator[memoryview]:
        """Yields these chunks in order, and fetches a few ahead."""
        return self.work_through(order, lambda index, fetch: fetch(), THREADS + 1)

    def work_through(
        self, order: Sequence[int], work: Callable[[int, Fetch], T], ahead: int
    ) -> Iterator[T]:
        """Calls `work` in threads, with each chunk's index and a function that fetches the chunk.

        It yields the results in order, and lets the threads get `ahead` chunks past the caller.
        """
        chunks = self.manifest.chunks
        keys = [manifests.key_of(chunks[index]) for index in order]

        def fetch(place: int) -> memoryview:
            chunk = chunks[order[place]]
            stored = self._source.get(
                keys[place], chunk.size + 1, keys[place + 1 : place + SIGN_AHEAD]
            )
            return memoryview(codec.decode(stored, chunk))

        pending: deque[Future[T]] = deque()
        with ThreadPoolExecutor(THREADS, thread_name_prefix="download") as threads:
            try:
                for place, index in enumerate(order):
                    pending.append(threads.submit(work, index, partial(fetch, place)))
                    if len(pending) > ahead:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                threads.shutdown(cancel_futures=True)


def _matching(entries: Sequence[Entry], include: Sequence[str]) -> list[Entry]:
    """A pattern names a path, a file or folder at any depth, or everything under such a folder."""
    if not include:
        return list(entries)
    patterns = [os.fsencode(pattern).removeprefix(b"./").rstrip(b"/") for pattern in include]
    named: set[bytes] = set()
    above: set[bytes] = set()
    for entry in entries:
        folder, _, name = entry.path.rpartition(b"/")
        if folder in named or any(fnmatchcase(t, p) for p in patterns for t in (entry.path, name)):
            named.add(entry.path)
            while folder and folder not in above:
                above.add(folder)
                folder = folder.rpartition(b"/")[0]
    return [entry for entry in entries if entry.path in named or entry.path in above]
