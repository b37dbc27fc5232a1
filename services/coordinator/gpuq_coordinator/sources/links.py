"""One file on a web server."""

import hashlib
from urllib.parse import unquote, urlsplit

import urllib3

from gpuq_coordinator.sources.access import AwayError, Limits
from gpuq_sdk.contract.units import MIB, format_size
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from gpuq_sdk.snapshot.manifest import is_safe_path
from gpuq_sdk.transport.web import PASSING_STATUSES, Web, etag_of, whole_size
from gpuq_sdk.v1.manifest_pb2 import Manifest, Source, SourceFile

MAX_HASHED = 256 * MIB


def pin(web: Web, url: str, limits: Limits) -> Manifest:
    response = probe(web, url)
    name = unquote(urlsplit(url).path).rpartition("/")[2][-60:]
    if response.headers.get("Content-Type", "").startswith("text/html") and ".htm" not in name:
        raise InvalidArgumentError(
            "it is a web page, such as a listing or a sign-in; give the link that downloads the file"
        )
    file = SourceFile(path=name if is_safe_path(name.encode()) else "file", etag=etag_of(response))
    if not file.etag:
        file.modified = response.headers.get("Last-Modified", "")
    has_ranges = response.status == 206 or response.headers.get("Accept-Ranges") == "bytes"
    if (size := whole_size(response)) is not None and (file.etag or file.modified):
        file.size = size
    else:
        file = _by_content(web, url, file.path, size or 0, limits)
    source = Source(url=url, files=[file], lacks_ranges=not has_ranges)
    return Manifest(source=source, single_file=True)


def probe(web: Web, url: str) -> urllib3.BaseHTTPResponse:
    """The file's headers. A signed URL allows only GET, so that is tried too."""
    response = web.open("HEAD", url, {})
    response.close()
    if response.status != 200 or whole_size(response) is None:
        response = web.open("GET", url, {"Range": "bytes=0-0"})
        response.close()
    if whole_size(response) != 0 or response.status != 416:
        check(response)
    return response


def check(response: urllib3.BaseHTTPResponse) -> None:
    answer = f"its server answers {response.status}"
    if response.status in PASSING_STATUSES:
        raise AwayError(f"{answer}; try again later")
    if response.status in (401, 403):
        raise PermissionDeniedError(f"{answer}; give a URL that needs no sign-in, or a signed one")
    if response.status not in (200, 206):
        raise NotFoundError(f"{answer}; check the URL")


def _by_content(web: Web, url: str, path: str, told_size: int, limits: Limits) -> SourceFile:
    """A file that is made anew for each request has no mark but its hash."""
    size = 0
    hasher = hashlib.sha256()
    with web.open("GET", url, {}) as response:
        check(response)
        while part := response.read1(MIB):
            limits.check()
            hasher.update(part)
            size += len(part)
            if max(size, told_size) > MAX_HASHED:
                raise InvalidArgumentError(
                    f"it is over {format_size(MAX_HASHED)}, and its server tells too little of it to "
                    "notice a change; put it in a bucket, or download it and give its path"
                )
    return SourceFile(path=path, size=size, sha256=hasher.hexdigest())
