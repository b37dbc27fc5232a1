"""Uploads and downloads through URLs that the coordinator signs, with retries."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from gpuq_sdk.errors import DamagedError, GpuqError, StoreFullError
from gpuq_sdk.snapshot.codec import LinkMeter
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.writer import THREADS, Stored, Writer
from gpuq_sdk.transport.connection import Connection, Stubs
from gpuq_sdk.transport.retry import Backoff, in_client
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import Manifest

log = logging.getLogger(__name__)

T = TypeVar("T")
URL_REUSE_SECONDS = 60
PROGRESS_SECONDS = 0.5


class StoppedError(GpuqError):
    """The transfer's owner has called it off."""


def end_download(connection: Connection, download_id: str) -> bool:
    """Releases a download's pin, and returns whether that worked. If not, the pin soon expires."""
    try:
        request = api.EndDownloadRequest(download_id=download_id)
        connection.call(lambda to: to.snapshots.EndDownload, request, Backoff(0))
    except GpuqError as error:
        log.debug("a download was not ended: %s", error)
        return False
    return True


class Remote:
    """A series of transfers. Each step is retried for `retry_seconds` while the store is away."""

    def __init__(
        self,
        connection: Connection,
        retry_seconds: float,
        http: Http | None = None,
        link: LinkMeter | None = None,
        on_trouble: Callable[[str], None] = lambda trouble: None,
        is_retried: Callable[[GpuqError], bool] = in_client,
    ) -> None:
        self._is_retried = is_retried
        self._connection, self._retry_seconds, self._on_trouble = (
            connection,
            retry_seconds,
            on_trouble,
        )
        self._own_http = http is None
        self.http = http or Http(connection.join.store_address)
        self.link = link or LinkMeter()
        self.stop = threading.Event()
        """Set it to end the transfers, from any thread."""
        self._downloads: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop.set()
        self.end_downloads()
        if self._own_http:
            self.http.close()

    def upload(
        self,
        scope: api.Scope,
        parent: Stored | None = None,
        hints: Sequence[bytes] = (),
        bulk: Stored | None = None,
    ) -> "Upload":
        """`bulk` is what this attempt has stored beside its checkpoints."""
        parent_id = parent.snapshot.id if parent else ""
        request = api.BeginUploadRequest(scope=scope, parent_id=parent_id, hints=hints)
        begun = self.call(lambda to: to.snapshots.BeginUpload, request)
        known = {each.snapshot.id: each for each in (parent, bulk) if each is not None}
        parents = [known[each.id] for each in begun.parents if each.id in known]
        # An input's parents are the coordinator's choice, so their manifests must be downloaded.
        for snapshot in begun.parents if scope.input else ():
            try:
                reader = Reader(snapshot, self.download(scope, snapshot.id))
                parents.append(Stored(snapshot, reader.manifest))
            except DamagedError as error:
                log.warning("an earlier upload cannot be reused: %s", error)
        return Upload(self, scope, begun, parents)

    def download(self, scope: api.Scope, snapshot_id: str) -> "Download":
        request = api.SignDownloadRequest(
            scope=scope, snapshot_id=snapshot_id, download_id=secrets.token_hex(8)
        )
        self._downloads.append(request.download_id)
        return Download(self, request)

    def end_downloads(self) -> None:
        while self._downloads and end_download(self._connection, self._downloads.pop()):
            pass

    def call(self, method: Callable[[Stubs], Any], request: Any) -> Any:
        return self.retry(lambda again: self._connection.call(method, request, Backoff(0)))

    def retry(self, step: Callable[[bool], T]) -> T:
        """Runs `step` with retries. Its argument is True on a retry, so it can ask for a new URL."""
        backoff, again = Backoff(self._retry_seconds, self.stop), False
        while True:
            self.check()
            try:
                result = step(again)
            except GpuqError as error:
                if not self._is_retried(error):
                    if again:
                        self._on_trouble("")
                    raise
                self._on_trouble(str(error))
                try:
                    backoff.wait(error)
                finally:
                    self.check()
                again = True
            else:
                if again:
                    self._on_trouble("")
                return result

    def check(self) -> None:
        if self.stop.is_set():
            raise StoppedError("the transfer was called off")


class Upload:
    """One open upload. It is a writer's ChunkSink, and asks for a signed URL for each object."""

    def __init__(
        self,
        remote: Remote,
        scope: api.Scope,
        begun: api.BeginUploadResponse,
        parents: list[Stored],
    ) -> None:
        self._remote, self._scope, self._begun, self._parents = remote, scope, begun, parents
        self._signed_at = time.monotonic()
        self.on_progress: Callable[[], None] = lambda: None
        """It is called as the upload goes on, and may raise an error to end this upload alone."""
        self.on_full: Callable[[int], None] = lambda sent: None
        """Likewise, with the bytes sent so far, whenever the store has no room for more."""
        self._sent = 0

    def writer(
        self,
        advance: Callable[[int], None] = lambda count: None,
        of_job: Manifest | None = None,
        threads: int = THREADS,
    ) -> Writer:
        begun = self._begun
        return Writer(
            begun.upload_id,
            self,
            self._parents,
            begun.leftovers,
            self._remote.link,
            advance,
            of_job,
            threads,
        )

    def put(self, name: str, data: bytes) -> None:
        def step(again: bool) -> None:
            self.on_progress()
            signed = self._sign([name])
            try:
                self._remote.http.put(signed.urls[0], signed.access.ca, data, self.show_progress)
            except StoreFullError:
                self.on_full(self._sent)
                raise
            self._sent += len(data)

        self._remote.retry(step)

    def show_progress(self) -> None:
        """Tells the coordinator that an input is still moving, so that its upload does not time out."""
        self._remote.check()
        self.on_progress()
        if self._scope.input and time.monotonic() - self._signed_at > PROGRESS_SECONDS:
            self._sign([])

    def commit(self, snapshot: Snapshot, **kind: Any) -> None:
        request = api.CommitUploadRequest(
            scope=self._scope, upload_id=self._begun.upload_id, snapshot=snapshot, **kind
        )
        self._remote.call(lambda to: to.snapshots.CommitUpload, request)

    def _sign(self, names: list[str]) -> Any:
        self._signed_at = time.monotonic()
        request = api.SignUploadRequest(
            scope=self._scope, upload_id=self._begun.upload_id, names=names
        )
        return self._remote.call(lambda to: to.snapshots.SignUpload, request)


class Download:
    """The ChunkSource for one snapshot. It has URLs signed in batches, and again before they expire."""

    def __init__(self, remote: Remote, request: api.SignDownloadRequest) -> None:
        self._remote, self._request = remote, request
        self._urls: dict[str, str] = {}
        self._ca, self._signed_at = "", 0.0
        self._lock = threading.Lock()

    def get(self, key: str, most: int, upcoming: Sequence[str] = ()) -> bytes | None:
        def step(again: bool) -> bytes | None:
            with self._lock:
                stale = time.monotonic() - self._signed_at > URL_REUSE_SECONDS
                if again or stale or key not in self._urls:
                    self._sign([key, *upcoming])
                url = self._urls[key]
            return self._remote.http.get(url, self._ca, most, self._remote.check)

        return self._remote.retry(step)

    def _sign(self, keys: list[str]) -> None:
        self._request.keys[:] = keys
        signed = self._remote.call(lambda to: to.snapshots.SignDownload, self._request)
        self._urls = dict(zip(keys, signed.urls, strict=True))
        self._ca, self._signed_at = signed.access.ca, time.monotonic()
