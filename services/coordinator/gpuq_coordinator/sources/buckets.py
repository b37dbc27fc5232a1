"""Users' own S3 buckets, reached with their stored secrets."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, Any, BinaryIO, NoReturn, cast
from urllib.parse import parse_qs, urlsplit

import urllib3
from minio import Minio
from minio.error import MinioException, S3Error

from gpuq_coordinator.rules.views.secrets import Account
from gpuq_coordinator.sources.access import TRIES, AwayError, Limits
from gpuq_sdk.contract.machines.regions import region_in
from gpuq_sdk.contract.sources import InBucket
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    PermissionDeniedError,
)
from gpuq_sdk.transport.web import Web
from gpuq_sdk.v1.manifest_pb2 import Manifest, Source, SourceFile

AMAZON = "https://s3.amazonaws.com"
URL_LIFE = timedelta(hours=1)
PART = 16 * MIB
MAX_PARTS = 10_000
MAX_ANSWER = 16 * MIB
MARK = "x-amz-meta-gpuq-result"
_KEYS = (
    "`gpuqctl secret set AWS_ACCESS_KEY_ID`, and likewise AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL "
    "unless the bucket is at AWS"
)
_PASSING = ("SlowDown", "InternalError", "ServiceUnavailable", "RequestTimeout")


class _Bounded(Web):
    """The S3 client holds each answer in memory, and the server is any that a user names."""

    def urlopen(  # type: ignore[override]
        self, method: str, url: str, redirect: bool = False, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        options |= {"preload_content": False, "decode_content": False}
        with super().urlopen(method, url, **options) as response:
            if len(body := response.read(MAX_ANSWER + 1)) > MAX_ANSWER:
                raise LimitError(
                    "its server's answer has no end; check the secret AWS_ENDPOINT_URL"
                )
        return urllib3.HTTPResponse(
            io.BytesIO(body),
            response.headers,
            response.status,
            decode_content=False,
            request_method=method,
        )


class _Careful(_Bounded):
    """Asks the server to replace no object, for which the S3 client has no option."""

    _has_conditions = True

    def urlopen(  # type: ignore[override]
        self, method: str, url: str, redirect: bool = False, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        is_in_parts = "uploadId" in parse_qs(urlsplit(url).query)
        makes_object = method == ("POST" if is_in_parts else "PUT")
        if makes_object and self._has_conditions:
            headers = urllib3.HTTPHeaderDict(options["headers"])
            headers["If-None-Match"] = "*"
            response = super().urlopen(method, url, redirect, **options | {"headers": headers})
            if b"<Code>NotImplemented</Code>" not in response.data:
                return response
            self._has_conditions = False
        return super().urlopen(method, url, **options)


class Bucket:
    """One place in a bucket."""

    def __init__(self, account: Account, place: InBucket, pinned: Source | None = None) -> None:
        """With `pinned`, it asks the server nothing."""
        secrets = {name: value.strip() for name, value in account.secrets.items()}
        self._user, self._bucket, self._key = account.user, place.bucket, place.key
        self._prefix = place.key.rstrip("/") + "/" if place.key else ""
        self._has_keys = "AWS_ACCESS_KEY_ID" in secrets and "AWS_SECRET_ACCESS_KEY" in secrets
        self._web = _Careful(account.reach, tries=TRIES)
        self._endpoint = pinned.endpoint if pinned else _endpoint_in(secrets)
        self._region = pinned.region if pinned else self._ask_region(secrets)
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        access, secret, token = (secrets.get(name) if self._has_keys else None for name in names)
        parts = urlsplit(self._endpoint)
        with self._translated():
            self._client = Minio(
                endpoint=parts.netloc,
                access_key=access,
                secret_key=secret,
                session_token=token,
                secure=parts.scheme == "https",
                region=self._region,
                http_client=self._web,
            )

    def close(self) -> None:
        self._web.clear()

    def pin(self, url: str, limits: Limits) -> Manifest:
        owner = self._user if self._has_keys else ""
        source = Source(url=url, endpoint=self._endpoint, region=self._region, owner=owner)
        with self._translated():
            if single := self._single_object():
                source.files.append(single)
                return Manifest(source=source, single_file=True)
            for each in self._client.list_objects(self._bucket, self._prefix, recursive=True):
                path = (each.object_name or "").removeprefix(self._prefix)
                if path and not path.endswith("/"):  # Consoles make such objects for folders.
                    source.files.add(path=path, size=each.size, etag=each.etag)
                limits.check(len(source.files))
            if not source.files:
                raise NotFoundError("the bucket has no object there; check the prefix")
            # A key that may list need not be one that may read.
            self._client.stat_object(self._bucket, self._prefix + source.files[0].path)
        return Manifest(source=source)

    def sign(self, path: str | None) -> str:
        """None stands for the one object that the place itself names."""
        key = self._key if path is None else self._prefix + path
        with self._translated():
            return self._client.get_presigned_url("GET", self._bucket, key, URL_LIFE)

    def check_writable(self) -> None:
        """Begins an upload and calls it off, which leaves no object."""
        key = f"{self._prefix}gpuq-probe"
        with self._translated():
            upload_id = self._client._create_multipart_upload(self._bucket, key, {})
            with suppress(S3Error):
                self._client._abort_multipart_upload(self._bucket, key, upload_id)

    def paths(self) -> Iterator[str]:
        """What lies there. A key that may only write sees nothing."""
        with self._translated(), _unless_denied():
            yield from self._listing()

    def check_holds(self, paths: Iterable[str]) -> None:
        """A key that may only write cannot tell, and passes."""
        with self._translated(), _unless_denied():
            if missing := set(paths).difference(self._listing()):
                raise AwayError(f"{self._shown(min(missing))} is missing, and is copied again")

    def check_own(self, path: str, mark: str) -> None:
        """Refuses an object that `put` has not written with this mark."""
        with self._translated(), _unless_denied():
            found = self._client.stat_object(self._bucket, self._prefix + path)
            if (found.metadata or {}).get(MARK) != mark:
                self.refuse_for(path)
            return
        raise PermissionDeniedError(
            f"it already holds {self._shown(path)}, which your key may not read to see whether it is "
            "this export's own; store keys that may, or give another --export"
        )

    def refuse_for(self, path: str) -> NoReturn:
        raise AlreadyExistsError(
            f"it already holds {self._shown(path)}, and an export replaces nothing; empty it, or "
            "give another --export, such as one with {id}"
        )

    def put(self, path: str, stream: IO[bytes], size: int, mark: str) -> None:
        with self._translated():
            try:
                written = self._client.put_object(
                    self._bucket,
                    self._prefix + path,
                    cast(BinaryIO, stream),
                    size,
                    metadata={MARK: mark},
                    part_size=max(PART, size // MAX_PARTS + 1),
                    num_parallel_uploads=1,  # The client leaves its threads behind after a failure.
                )
            except S3Error as error:
                if error.code != "PreconditionFailed":
                    raise
                self.check_own(path, mark)
                return
        if not written.etag:  # Amazon reports a failure to join the parts with status 200.
            raise AwayError(f"{self._endpoint} has not confirmed {self._shown(path)}")

    def _listing(self) -> Iterator[str]:
        for each in self._client.list_objects(self._bucket, self._prefix, recursive=True):
            if not (name := each.object_name or "").endswith("/"):
                yield name.removeprefix(self._prefix)

    def _shown(self, path: str) -> str:
        return (self._prefix + path)[:100]

    def _single_object(self) -> SourceFile | None:
        if self._key and not self._key.endswith("/"):
            with suppress(S3Error):  # The listing says more about a refusal than a HEAD can.
                found = self._client.stat_object(self._bucket, self._key)
                name = self._key.rpartition("/")[2]
                return SourceFile(path=name, size=found.size or 0, etag=found.etag or "")
        return None

    def _ask_region(self, secrets: dict[str, str]) -> str:
        """AWS tells a bucket's region to anyone, even in a refusal."""
        headers = self._web.urlopen("HEAD", f"{self._endpoint}/{self._bucket}").headers
        stored = secrets.get("AWS_REGION") or secrets.get("AWS_DEFAULT_REGION")
        told = headers.get("x-amz-bucket-region")
        return told or region_in(self._endpoint) or stored or "us-east-1"

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            answer = f"{self._endpoint} answers {str(error.code)[:60]}"
            if error.code in _PASSING:
                raise AwayError(f"{answer}; try again later") from None
            if error.code in ("NoSuchBucket", "NoSuchKey"):
                remedy = "check the name, and the stored secret AWS_ENDPOINT_URL"
                raise NotFoundError(f"{answer}; {remedy}") from None
            remedy = "store keys that may do this" if self._has_keys else "store your keys"
            raise PermissionDeniedError(f"{answer}; {remedy} with {_KEYS}") from None
        except (MinioException, SyntaxError):
            raise AwayError(
                f"{self._endpoint} is busy, or is no S3 server; try again, or check the stored secret "
                "AWS_ENDPOINT_URL"
            ) from None
        except ValueError:  # Its text could quote a key.
            raise InvalidArgumentError(
                "the bucket's name, or a stored AWS_ secret, is malformed; check those"
            ) from None


@contextmanager
def _unless_denied() -> Iterator[None]:
    try:
        yield
    except S3Error as error:
        if error.code != "AccessDenied":
            raise


def _endpoint_in(secrets: dict[str, str]) -> str:
    endpoint = secrets.get("AWS_ENDPOINT_URL_S3") or secrets.get("AWS_ENDPOINT_URL") or AMAZON
    scheme, _, host = endpoint.rstrip("/").partition("://")
    if scheme not in ("http", "https") or not host or set(host) & set("/@?# "):
        raise InvalidArgumentError(
            "the stored secret AWS_ENDPOINT_URL is no server's URL; set it to one like "
            "https://s3.example.org:9000, without the bucket"
        )
    return f"{scheme}://{host}"
