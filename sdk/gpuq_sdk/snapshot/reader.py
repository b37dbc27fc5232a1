"""Reads a snapshot: its manifest, checked, and its chunks, verified."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

from gpuq_sdk.contract.limits import MANIFEST
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.snapshot import codec
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, Manifest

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
    """The patterns are in gitignore's syntax."""
    if not include:
        return list(entries)
    from pathspec import GitIgnoreSpec

    patterns = GitIgnoreSpec.from_lines(include)
    wanted: set[bytes] = set()
    for entry in entries:
        path = entry.path
        if patterns.match_file(
            os.fsdecode(path) + ("/" if entry.kind == ENTRY_KIND_FOLDER else "")
        ):
            while path and path not in wanted:
                wanted.add(path)
                path = path.rpartition(b"/")[0]
    return [entry for entry in entries if entry.path in wanted]
