"""The URLs that an input can come from, and that a result can be exported to."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from gpuq_sdk.errors import InvalidArgumentError

MAX_URL = 4096
MAX_FILES = 200_000
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_BUCKET = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?", re.I | re.S)
_REPOSITORY = re.compile(
    r"hf://(datasets/)?((?:[\w.-]+/)?[\w.-]+)(?:@([^?]+?))?/?(?:\?(.*))?", re.I
)


@dataclass(frozen=True)
class InBucket:
    """An object in an S3 bucket, or all objects below a prefix."""

    bucket: str
    key: str


@dataclass(frozen=True)
class OnHub:
    """A repository of the Hugging Face hub."""

    kind: str
    """It is "model" or "dataset"."""
    name: str
    revision: str
    include: tuple[str, ...]


@dataclass(frozen=True)
class OnWeb:
    """One file on a web server."""

    url: str


def is_url(source: object) -> bool:
    return isinstance(source, str) and _URL.match(source) is not None


def shown(url: str) -> str:
    """The URL for messages and logs. A query can hold a key, so it is left out."""
    return url.partition("?")[0][:200]


def parse(url: str) -> InBucket | OnHub | OnWeb:
    if len(url) > MAX_URL or not url.isprintable():
        raise InvalidArgumentError(f"a URL can have at most {MAX_URL} printable characters")
    match url.partition("://")[0].lower():
        case "s3":
            return parse_bucket(url)
        case "hf":
            return _parse_repository(url)
        case "http" | "https":
            return _parse_link(url)
    raise InvalidArgumentError(
        f"gpuq cannot fetch {shown(url)}; give an s3://, https:// or hf:// URL, or a path. Other "
        "clouds' buckets are s3:// too, with the stored secret AWS_ENDPOINT_URL"
    )


def parse_bucket(url: str) -> InBucket:
    match = _BUCKET.fullmatch(url)
    if match is None or len(url) > MAX_URL or not url.isprintable():
        raise InvalidArgumentError(
            f"{url[:200]!r} is no place in a bucket; write s3://BUCKET/PREFIX"
        )
    if {".", ".."} & set((match[2] or "").split("/")):
        raise InvalidArgumentError(f"{url[:200]} has . or .. as a folder; write it without")
    return InBucket(match[1], match[2] or "")


def _parse_repository(url: str) -> OnHub:
    match = _REPOSITORY.fullmatch(url)
    query = parse_qsl((match[4] or "").replace("+", "%2B"), keep_blank_values=True) if match else []
    if match is None or any(name != "include" or not value for name, value in query):
        raise InvalidArgumentError(
            f"{url[:200]!r} is no repository of the hub; write hf://ORG/MODEL or "
            "hf://datasets/ORG/NAME, and add @REVISION or ?include=GLOB for a part of it"
        )
    kind = "dataset" if match[1] else "model"
    return OnHub(kind, match[2], unquote(match[3] or "main"), tuple(glob for _, glob in query))


def _parse_link(url: str) -> OnWeb:
    try:
        parts = urlsplit(url)
        is_whole = parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InvalidArgumentError(f"{shown(url.rpartition('@')[2])!r} lacks a valid host or port")
    if "@" in parts.netloc:
        raise InvalidArgumentError(
            "a URL with a login would show that in the job's status and on its nodes; give a signed "
            "URL, or put the file in a bucket"
        )
    return OnWeb(url)


def parse_hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(text.lower().replace(",", " ").split())
    if wrong := [host for host in hosts if not re.fullmatch(r"[\w.:\[\]-]+", host)]:
        raise InvalidArgumentError(f"--allow-host takes HOST or HOST:PORT, and not {wrong[0][:80]}")
    return hosts
