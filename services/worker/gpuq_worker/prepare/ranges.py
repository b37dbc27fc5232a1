"""Downloads the files that a source lists: in parallel ranges, checked against their pins, and resumably."""

import hashlib
import os
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import urllib3
from blake3 import blake3

from gpuq_sdk.contract.units import KIB, MIB, format_duration
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.transport.web import PASSING_STATUSES, Web, cause_of, etag_of, whole_size
from gpuq_sdk.v1.manifest_pb2 import Source, SourceFile
from gpuq_sdk.v1.snapshot_service_pb2 import Location
from gpuq_worker.keeper.clock import now

RANGE = 16 * MIB
STEP = 256 * KIB
# Enough requests are open to ask for this many bytes, which fills a long link even with small files.
IN_FLIGHT = 64 * MIB
MIN_THREADS, MAX_THREADS = 8, 96
RETRY_SECONDS = 300
MAX_PAUSE = 30


class SourceError(GpuqError):
    """The source no longer gives what was pinned."""


class SourceAwayError(SourceError):
    """The source stayed out of reach. That may be this node's trouble, and not the job's."""


class Passing(Exception):
    """A failure that is waited out."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


class Locate(Protocol):
    """Tells where the file with this index is. With `anew`, the last answer has been refused."""

    def __call__(self, index: int, *, anew: bool) -> Location: ...


class _Range(NamedTuple):
    """A part of the file with this index in the listing."""

    file: int
    start: int
    end: int


class Download:
    """Its journal has the hash of each finished range, so a later download checks and keeps those."""

    def __init__(self, source: Source, folder: Path, web: Web, locate: Locate) -> None:
        self._source, self._folder, self._web, self._locate = source, folder, web, locate
        self._journal = folder.with_name("ranges")
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._moved_at = now()
        self.present = self.downloaded = 0
        self.trouble = ""
        """What it is waiting out, if anything."""

    def run(self, tick: Callable[[], None], wait_for_turn: Callable[[], None]) -> None:
        """`tick` is called often, and may raise an error to end the download."""
        ranges = list(self._ranges())
        earlier = dict(line.split(" ") for line in self._journal_lines())
        mean = sum(file.size for file in self._source.files) // max(len(ranges), 1)
        count = min(max(IN_FLIGHT // max(mean, 1), MIN_THREADS), MAX_THREADS, len(ranges))
        numbered = iter(list(enumerate(ranges)))

        def work() -> None:
            for number, each in numbered:
                wait_for_turn()
                if str(number) in earlier and earlier[str(number)] == self._hash_on_disk(each):
                    self._count(each.end - each.start, is_new=False)
                    continue
                digest = self._fetch(each)
                with self._journal.open("a") as journal:
                    journal.write(f"\n{number} {digest}")

        self._in_threads([work] * count, tick)
        self._in_threads([self._verify], tick)
        self._journal.unlink(missing_ok=True)

    def _in_threads(self, tasks: list[Callable[[], None]], tick: Callable[[], None]) -> None:
        threads = ThreadPoolExecutor(max(len(tasks), 1), thread_name_prefix="source")
        running = {threads.submit(task) for task in tasks}
        try:
            while running:
                tick()
                done, running = wait(running, 0.1, FIRST_EXCEPTION)
                for each in done:
                    each.result()
        except BaseException:
            self._stop.set()
            raise
        finally:
            threads.shutdown(
                wait=False
            )  # A thread may hang in a read, after which it writes nothing.

    def _ranges(self) -> Iterator[_Range]:
        for index, file in enumerate(self._source.files):
            step = max(file.size, 1) if self._source.lacks_ranges else RANGE
            for start in range(0, max(file.size, 1), step):
                yield _Range(index, start, min(start + step, file.size))

    def _journal_lines(self) -> list[str]:
        with suppress(FileNotFoundError):
            lines = self._journal.read_text(errors="replace").splitlines()
            return [line for line in lines if line.count(" ") == 1]
        return []

    def _hash_on_disk(self, each: _Range) -> str:
        hasher = blake3()
        path = self._folder / self._source.files[each.file].path
        with suppress(FileNotFoundError), path.open("rb") as file:
            for offset in range(each.start, each.end, MIB):
                self._check()
                hasher.update(os.pread(file.fileno(), min(MIB, each.end - offset), offset))
            return hasher.hexdigest(16)
        return ""

    def _fetch(self, each: _Range) -> str:
        self._check()
        path = self._folder / self._source.files[each.file].path
        path.parent.mkdir(parents=True, exist_ok=True)
        hasher = blake3()
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.seek(each.start)
            for part in self._parts(each):
                self._check()
                file.write(part)
                hasher.update(part)
                self._count(len(part), is_new=True)
        return hasher.hexdigest(16)

    def _parts(self, each: _Range) -> Iterator[bytes]:
        """Goes on where it was cut off, for as long as the source makes any progress."""
        offset = each.start
        pause = 0.25
        was_refused = False
        self._moved_at = now()
        while offset < each.end:
            try:
                location = self._locate(each.file, anew=was_refused)
                if not location.url:
                    yield self._relayed(location, each)
                    return
                wanted = {"Range": f"bytes={offset}-{each.end - 1}"}
                with self._web.open("GET", location.url, wanted) as response:
                    if response.status in (400, 401, 403) and not was_refused:
                        was_refused = True  # The signed URL may only have expired.
                        continue
                    position = self._start_of(response, self._source.files[each.file], offset)
                    was_refused = False
                    while offset < each.end:
                        self._check()
                        limit = offset if position < offset else each.end
                        if not (part := response.read(min(STEP, limit - position))):
                            raise Passing("the download was cut off")
                        position += len(part)
                        if position > offset:
                            offset = position
                            yield part
            except Passing as passing:
                self._wait_out(str(passing), max(pause, passing.pause))
            except (urllib3.exceptions.HTTPError, OSError) as error:
                self._wait_out(cause_of(error), pause)
            pause = min(2 * pause, MAX_PAUSE)

    def _relayed(self, location: Location, each: _Range) -> bytes:
        file = self._source.files[each.file]
        if len(location.content) != file.size:
            raise _changed(file)
        return location.content[each.start : each.end]

    def _start_of(self, response: urllib3.BaseHTTPResponse, file: SourceFile, offset: int) -> int:
        """Checks that the response is of the pinned file, and returns where in that it begins."""
        headers, status = response.headers, response.status
        if status in PASSING_STATUSES:
            asked = headers.get("Retry-After", "")
            pause = min(int(asked[:6]), RETRY_SECONDS) if asked.isdecimal() else 0
            raise Passing(f"its server answers {status}", pause)
        if status in (404, 410, 416):
            raise _changed(file)
        if status not in (200, 206):
            raise SourceError(
                f"its server answers {status} for {file.path}; check that the URL, or your stored keys, "
                "may still read it, and retry the job"
            )
        if (
            whole_size(response) not in (None, file.size)
            or (file.etag and etag_of(response) != file.etag)
            or (file.modified and headers.get("Last-Modified") != file.modified)
        ):
            raise _changed(file)
        if status == 206 and not headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
            raise SourceError(
                f"its server sends the wrong part of {file.path}; take it from elsewhere"
            )
        return offset if status == 206 else 0

    def _wait_out(self, cause: str, pause: float) -> None:
        self.trouble = cause
        if now() - self._moved_at > RETRY_SECONDS:
            raise SourceAwayError(
                f"nothing has come for {format_duration(RETRY_SECONDS)} ({cause})"
            )
        self._stop.wait(pause * random.uniform(1, 1.5))
        self._check()

    def _verify(self) -> None:
        for file in self._source.files:
            if not (expected := file.sha256 or file.git_id):
                continue
            hasher = hashlib.sha256() if file.sha256 else hashlib.sha1(b"blob %d\0" % file.size)
            with (self._folder / file.path).open("rb") as opened:
                while part := opened.read(MIB):
                    self._check()
                    hasher.update(part)
            if hasher.hexdigest() != expected:
                self._journal.unlink(missing_ok=True)
                raise _changed(file)

    def _count(self, size: int, *, is_new: bool) -> None:
        with self._lock:
            self.present += size
            self.downloaded += size if is_new else 0
            self.trouble = ""
            self._moved_at = now()

    def _check(self) -> None:
        if self._stop.is_set():
            raise StoppedError("the download was called off")


def _changed(file: SourceFile) -> SourceError:
    return SourceError(
        f"{file.path} has changed or gone since the submit; to take the source as it is now, rerun the "
        "job with that --input again, and with --resume-from if it has saved"
    )
