"""The bucket, through plain S3 calls. Keys here are relative to the cluster's prefix."""

import asyncio
import io
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import urllib3
from minio import Minio
from minio.credentials.providers import Provider
from minio.deleteobjects import DeleteObject
from minio.error import MinioException, S3Error

from gpuq_sdk.contract.limits import URL_SECONDS
from gpuq_sdk.errors import InvalidArgumentError, UnavailableError
from gpuq_sdk.v1.snapshot_service_pb2 import StoreAccess

log = logging.getLogger(__name__)

T = TypeVar("T")
PROBE = "probe"
THREADS = 8
# A store that asks for a slower pace is tried again after 0, 0.4, 0.8 and 1.6 s.
BUSY_RETRIES = 4
VERSIONING_SECONDS = 600


@dataclass(frozen=True)
class StoreSettings:
    """How to reach the bucket."""

    url: str
    public_url: str
    bucket: str
    prefix: str
    region: str
    keys: Provider
    ca: Path | None


class Store:
    """The client of the bucket. Its calls block; from the event loop, make them through run()."""

    def __init__(self, settings: StoreSettings) -> None:
        self.access = StoreAccess(ca=settings.ca.read_text() if settings.ca else "")
        self._bucket = settings.bucket
        self._root = f"{settings.prefix}/v1/"
        self._url = settings.url
        self.obstacle = ""
        """Why the bucket could not be prepared, until it has been."""
        self._versioned = False
        self._versioning_read_at = -math.inf
        pool = urllib3.PoolManager(
            maxsize=THREADS,
            timeout=urllib3.Timeout(connect=3, read=15),
            retries=urllib3.Retry(
                total=None,
                connect=1,
                read=1,
                other=1,
                status=BUSY_RETRIES,
                status_forcelist=[429, 500, 502, 503, 504],
                backoff_factor=0.2,
                respect_retry_after_header=False,
            ),
            ca_certs=str(settings.ca) if settings.ca else None,
        )
        self._client = _client(settings, settings.url, pool)
        self._signer = _client(settings, settings.public_url or settings.url, pool)
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="store")

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *args)

    async def prepare(self) -> None:
        """Makes the bucket and the probe object, as soon as the store allows."""
        while True:
            try:
                await self.run(self._prepare)
            except UnavailableError as error:
                if str(error) != self.obstacle:
                    log.warning("%s", error)
                self.obstacle = str(error)
            else:
                self.obstacle = ""
                return
            await asyncio.sleep(0.25)

    def sign(self, method: str, key: str) -> str:
        """Returns a signed URL. Signing needs no network, since the region is configured."""
        life = timedelta(seconds=URL_SECONDS)
        return self._signer.get_presigned_url(method, self._bucket, self._root + key, life)

    def get(self, key: str, most: int | None = None) -> bytes | None:
        """None if there is no such object."""
        with self._translated():
            try:
                response = self._client.get_object(self._bucket, self._root + key)
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
            try:
                return response.read(most)
            finally:
                response.drain_conn() if most is None else response.close()
                response.release_conn()

    def put(self, key: str, data: bytes) -> None:
        with self._translated():
            one_part = max(len(data), 5 << 20)
            self._client.put_object(
                self._bucket, self._root + key, io.BytesIO(data), len(data), part_size=one_part
            )

    def sizes(self, prefix: str) -> dict[str, int]:
        """The objects under a prefix, by the rest of their keys."""
        whole = self._root + prefix
        with self._translated():
            found = self._client.list_objects(self._bucket, whole, recursive=True)
            return {(each.object_name or "")[len(whole) :]: each.size or 0 for each in found}

    def delete(self, keys: list[str]) -> None:
        """Only Deleter may call this."""
        with self._translated():
            whole = [self._root + key for key in keys]
            doomed = self._versions_of(whole) if self._is_versioned() else map(DeleteObject, whole)
            for error in self._client.remove_objects(self._bucket, doomed):
                if error.code != "NoSuchKey":
                    raise UnavailableError(f"the store did not delete an object: {error.message}")

    def _is_versioned(self) -> bool:
        """Whether the bucket has versioning, where a plain delete hides an object and frees no space."""
        if time.monotonic() - self._versioning_read_at > VERSIONING_SECONDS:
            # Some stores have no versioning, and some credentials may not read that setting.
            with suppress(S3Error):
                status = self._client.get_bucket_versioning(self._bucket).status
                self._versioned = status in ("Enabled", "Suspended")
            self._versioning_read_at = time.monotonic()
        return self._versioned

    def _versions_of(self, keys: list[str]) -> list[DeleteObject]:
        wanted = set(keys)
        return [
            DeleteObject(each.object_name, each.version_id)
            for folder in sorted({key.rpartition("/")[0] + "/" for key in keys})
            for each in self._client.list_objects(self._bucket, folder, include_version=True)
            if each.object_name in wanted
        ]

    def _prepare(self) -> None:
        with self._translated():
            if not self._client.bucket_exists(self._bucket):
                self._client.make_bucket(self._bucket)
        self.put(PROBE, b"gpuq")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            raise UnavailableError(
                f"the store at {self._url} refused a call ({error.code}: {error.message})"
            ) from error
        except (MinioException, urllib3.exceptions.HTTPError, OSError) as error:
            cause = type(getattr(error, "reason", None) or error).__name__
            raise UnavailableError(f"cannot reach the store at {self._url} ({cause})") from error


class Objects:
    """The ChunkSource and ChunkSink of the coordinator itself, which needs no signed URLs."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def put(self, name: str, data: bytes) -> None:
        self._store.put(f"{self._prefix}/{name}", data)

    def get(self, key: str, most: int, upcoming: Sequence[str] = ()) -> bytes | None:
        return self._store.get(f"{self._prefix}/{key}", most)


def _client(settings: StoreSettings, url: str, pool: urllib3.PoolManager) -> Minio:
    parts = urlsplit(url)
    wrong = InvalidArgumentError(
        f"{url!r} is not a store's URL; write it like https://s3.example.org:9000, without the "
        "bucket, and give the bucket with --bucket"
    )
    if parts.scheme not in ("http", "https") or not parts.netloc or parts.path.strip("/"):
        raise wrong
    try:
        return Minio(
            endpoint=parts.netloc,
            credentials=settings.keys,
            secure=parts.scheme == "https",
            region=settings.region,
            http_client=pool,
        )
    except ValueError:
        raise wrong from None
