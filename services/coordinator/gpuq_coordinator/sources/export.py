"""Copies a result from the store into its user's bucket, as plain files.

Each object gets the result's mark. So every try learns from the bucket itself what is left to copy, and
whether anything else lies there.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from gpuq_coordinator.rules.views.secrets import Account
from gpuq_coordinator.sources.access import about
from gpuq_coordinator.sources.buckets import Bucket
from gpuq_sdk.contract import sources
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot.archive import Incoming, pieces_of
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_FOLDER, ENTRY_KIND_SYMLINK, Entry

THREADS = 8
SMALL = 4 * MIB
MAX_LINKS_FOLLOWED = 8


def copy(
    account: Account, url: str, reader: Reader, mark: str, check: Callable[[], None]
) -> list[str]:
    """Returns the paths that a bucket cannot hold."""
    files, left_out = _files(list(reader.entries))
    with about(url), closing(Bucket(account, sources.parse_bucket(url))) as bucket:
        copied = _copied(bucket, files, mark, check)
        due = {path: entry for path, entry in files.items() if path not in copied}
        _send(bucket, reader, due, mark, check)
        bucket.check_holds(files)
    return left_out


def _copied(
    bucket: Bucket, files: dict[str, Entry], mark: str, check: Callable[[], None]
) -> set[str]:
    """The paths that earlier tries have copied. Any other object there refuses the export."""

    def verify(path: str) -> str:
        check()
        bucket.check_own(path, mark)
        return path

    present = set()
    for path in bucket.paths():
        check()
        if path not in files:
            bucket.refuse_for(path)
        present.add(path)
    with ThreadPoolExecutor(THREADS, thread_name_prefix="export") as threads:
        return set(threads.map(verify, present))


def _send(
    bucket: Bucket, reader: Reader, due: dict[str, Entry], mark: str, check: Callable[[], None]
) -> None:
    def put(path: str, parts: Iterator[bytes]) -> None:
        def next_part() -> bytes:
            check()
            return next(parts, b"")

        bucket.put(path, io.BufferedReader(Incoming(next_part), MIB), due[path].size, mark)

    sending: deque[Future[None]] = deque()
    with (
        closing(pieces_of(reader, list(due.values()))) as pieces,
        ThreadPoolExecutor(THREADS, thread_name_prefix="export") as threads,
    ):
        for path, entry in due.items():
            parts = map(bytes, islice(pieces, len(entry.pieces)))
            if entry.size > SMALL:
                put(path, parts)
                continue
            sending.append(threads.submit(put, path, iter(list(parts))))
            if len(sending) > THREADS:
                sending.popleft().result()
        for each in sending:
            each.result()


def _files(entries: list[Entry]) -> tuple[dict[str, Entry], list[str]]:
    """A link to a file of the result, such as last.ckpt, becomes a copy of that file."""
    by_path = {entry.path: entry for entry in entries}
    files, left_out = {}, []
    for path, entry in by_path.items():
        if entry.kind == ENTRY_KIND_FOLDER:
            continue
        if entry.kind == ENTRY_KIND_SYMLINK:
            entry = by_path.get(_resolved(path, by_path), Entry())
        name = path.decode(errors="replace")
        if entry.kind == ENTRY_KIND_FILE and name.encode() == path:
            files[name] = entry
        else:
            left_out.append(name)
    return files, left_out


def _resolved(path: bytes, by_path: dict[bytes, Entry]) -> bytes:
    """Follows the links in a path, those to folders too. It is empty if they leave the result or loop."""
    reached: list[bytes] = []
    ahead, links = path.split(b"/"), 0
    while ahead:
        name = ahead.pop(0)
        entry = by_path.get(b"/".join([*reached, name]), Entry())
        if entry.kind == ENTRY_KIND_SYMLINK:
            links += 1
            if links > MAX_LINKS_FOLLOWED or entry.target.startswith(b"/"):
                return b""
            ahead[:0] = entry.target.split(b"/")
        elif name == b"..":
            if not reached:
                return b""
            reached.pop()
        elif name not in (b"", b"."):
            reached.append(name)
    return b"/".join(reached)
