"""One GET or PUT on a signed URL."""

import io
import re
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from gpuq_sdk.contract.units import KIB
from gpuq_sdk.errors import StoreFullError, UnavailableError
from gpuq_sdk.join import split_address
from gpuq_sdk.transport import proxies

STEP = 512 * KIB
CONNECTIONS = 8
_LINUX_NOTSENT_LOWAT = 25
_NO_ROOM = re.compile(rb"no space left|quota ?exceeded", re.I)


class Http:
    """Safe to share between threads."""

    def __init__(self, store_address: str = "", timeout: float = 30) -> None:
        """With `store_address` it connects there, as through a tunnel, but speaks to the URL's host."""
        self._store_address, self._timeout = store_address, timeout
        self._pools: dict[tuple[str, ...], urllib3.HTTPConnectionPool] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            while self._pools:
                self._pools.popitem()[1].close()

    def put(self, url: str, ca: str, data: bytes, on_step: Callable[[], None]) -> None:
        def steps() -> Iterator[bytes]:
            # The body is sent in steps, so that the time-out means "no progress", not "too slow".
            view = memoryview(data)
            for start in range(0, len(data), STEP):
                on_step()
                yield view[start : start + STEP]  # type: ignore[misc]

        self._request("PUT", url, ca, steps(), len(data), lambda: None, self._timeout)

    def get(
        self,
        url: str,
        ca: str,
        most: int,
        on_step: Callable[[], None] = lambda: None,
        timeout: float = 0,
    ) -> bytes | None:
        """None only if the store itself says that there is no such object.

        `on_step` is called as the body arrives, and may raise an error to end the download.
        """
        return self._request("GET", url, ca, None, most, on_step, timeout or self._timeout)

    def _request(
        self,
        method: str,
        url: str,
        ca: str,
        body: Iterator[bytes] | None,
        size: int,
        on_step: Callable[[], None],
        timeout: float,
    ) -> bytes | None:
        parts = urlsplit(url)
        where = self._store_address or parts.netloc
        headers = {"Host": parts.netloc, **({"Content-Length": str(size)} if body else {})}
        is_tls = parts.scheme == "https"
        proxy = proxies.for_address(where) if is_tls else ""
        try:
            response = self._pool(parts.scheme, parts.netloc, ca, proxy).urlopen(
                method,
                f"{parts.path}?{parts.query}",
                body=body,
                headers=headers,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            try:
                wanted = size if response.status == 200 and not body else 64 * KIB
                content = _read_body(response, wanted, on_step)
            finally:
                if not response.closed:
                    response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            if is_tls:
                proxies.note_failure(where, proxy)
            cause = re.sub(r"^.*(?:\[Errno -?\d+\] |\): )", "", str(error))[:120]
            raise UnavailableError(
                f"cannot reach the store at {where} ({cause}); check that it runs and that its "
                "port is open"
            ) from None
        if is_tls:
            proxies.note_success(where, proxy)
        if response.status == 200:
            return content
        code = re.search(rb"<Code>(\w+)</Code>", content)
        if method == "GET" and code and code[1] == b"NoSuchKey":
            return None
        why = f"{response.status} {code[1].decode() if code else response.reason}"
        # MinIO answers 500 if its disk fills in the middle of an object, and gives the cause.
        is_full = response.status == HTTPStatus.INSUFFICIENT_STORAGE or _NO_ROOM.search(content)
        error_type = StoreFullError if is_full else UnavailableError
        raise error_type(f"the store at {where} answered {why}; check its space and its keys")

    def _pool(self, scheme: str, netloc: str, ca: str, proxy: str) -> urllib3.HTTPConnectionPool:
        key = scheme, netloc, ca, proxy
        with self._lock:
            if key not in self._pools:
                options: dict[str, Any] = {
                    "maxsize": CONNECTIONS,
                    "socket_options": _socket_options(),
                }
                if scheme == "https":
                    options["ssl_context"] = ssl.create_default_context(cadata=ca or None)
                    options["server_hostname"] = split_address(netloc)[0].strip("[]")
                host, port = split_address(self._store_address or netloc)
                self._pools[key] = _manager(proxy).connection_from_host(host, port, scheme, options)
            return self._pools[key]


def _read_body(response: urllib3.BaseHTTPResponse, most: int, on_step: Callable[[], None]) -> bytes:
    body = io.BytesIO()
    while body.tell() < most and (part := response.read(min(STEP, most - body.tell()))):
        body.write(part)
        on_step()
    return body.getvalue()


def _manager(proxy: str) -> urllib3.PoolManager:
    if not proxy:
        return urllib3.PoolManager()
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers)


def _socket_options() -> list[tuple[int, int, int]]:
    """Returns socket options that limit how many unsent bytes the kernel buffers.

    Behind a tunnel the kernel would take megabytes at once, and a slow link would look stalled.
    """
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    # Not every system has the option.
    with suppress(AttributeError, OSError), socket.socket() as probe:
        # conda-forge builds Python against headers that are too old to define TCP_NOTSENT_LOWAT.
        name = _LINUX_NOTSENT_LOWAT if sys.platform == "linux" else socket.TCP_NOTSENT_LOWAT
        probe.setsockopt(*(little_unsent := (socket.IPPROTO_TCP, name, STEP)))
        options.append(little_unsent)
    return options
