"""HTTP to the servers that users name, which may not lead a user into a private network."""

import ipaddress
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.util.connection import create_connection

from gpuq_sdk.errors import PermissionDeniedError, StateError
from gpuq_sdk.join import is_loopback
from gpuq_sdk.v1.snapshot_service_pb2 import Reach

MAX_REDIRECTS = 10
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def is_allowed(reach: Reach, host: str, port: int) -> bool:
    """Whether the host may be dialled whatever its addresses are."""
    host = host.strip("[]").lower()
    names = {host, f"[{host}]", f"{host}:{port}", f"[{host}]:{port}"}
    return reach.is_unlimited or not names.isdisjoint(reach.hosts)


def addresses_of(reach: Reach, host: str, port: int) -> list[str]:
    """Resolves a host, and refuses one that is out of reach. Dial the result, and not the name."""
    answers = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    found = [str(answer[4][0]) for answer in answers]
    if not (is_allowed(reach, host, port) or all(map(is_public, found))):
        raise PermissionDeniedError(
            f"{host} has a private address, which only an admin may name; an admin can start the "
            f"coordinator, or run `gpuqctl up`, with --allow-host {host}"
        )
    return found


def proxy_for(scheme: str, host: str) -> str:
    proxy = "" if is_loopback(host) or proxy_bypass(host) else getproxies().get(scheme, "")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def cause_of(error: BaseException) -> str:
    """A failure in a few words. urllib3's own text has the URL, which may be a signed one."""
    while (
        inner := getattr(error, "reason", None) or error.__cause__ or next(iter(error.args), None)
    ):
        if not isinstance(inner, BaseException):
            break
        error = inner
    return getattr(error, "strerror", None) or type(error).__name__


class Web(urllib3.PoolManager):
    """Checks each connection that it makes, so neither a redirect nor a second lookup gets past."""

    def __init__(self, reach: Reach, connections: int = 8, tries: int = 1) -> None:
        retries = urllib3.Retry(
            tries - 1,
            status_forcelist=PASSING_STATUSES,
            backoff_factor=0.5,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        timeout = urllib3.Timeout(connect=10, read=30)
        self._options: dict[str, Any] = {
            "maxsize": connections,
            "timeout": timeout,
            "retries": retries,
        }
        super().__init__(**self._options)
        self._reach = reach
        self._proxies: dict[str, urllib3.ProxyManager] = {}

    def open(self, method: str, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        """Follows redirects with the same headers, and leaves the body unread and undecoded."""
        headers = {"Accept-Encoding": "identity", "User-Agent": "gpuq", **headers}
        for _ in range(MAX_REDIRECTS):
            response = self.urlopen(
                method, url, headers=headers, preload_content=False, decode_content=False
            )
            if not (target := response.get_redirect_location()):
                return response
            response.close()
            url = urljoin(url, target)
        raise StateError("its server redirects without end; check the URL in a browser")

    def urlopen(  # type: ignore[override]
        self, method: str, url: str, redirect: bool = False, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        parts = urllib3.util.parse_url(url)
        scheme, host = parts.scheme or "", parts.host or ""
        if not (proxy := proxy_for(scheme, host)):
            return super().urlopen(method, url, redirect=False, **options)
        with suppress(socket.gaierror):  # Behind a proxy, public names often do not resolve.
            addresses_of(self._reach, host, parts.port or (443 if scheme == "https" else 80))
        if proxy not in self._proxies:
            login = urllib3.util.parse_url(proxy).auth
            headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
            self._proxies[proxy] = urllib3.ProxyManager(
                proxy, proxy_headers=headers, **self._options
            )
        return self._proxies[proxy].urlopen(method, url, redirect=False, **options)

    def _new_pool(self, *arguments: Any, **options: Any) -> urllib3.HTTPConnectionPool:
        pool = super()._new_pool(*arguments, **options)
        checked = {"_new_conn": lambda connection: self._dial(connection)}
        pool.ConnectionCls = type("Checked", (pool.ConnectionCls,), checked)
        return pool

    def _dial(self, connection: urllib3.connection.HTTPConnection) -> socket.socket:
        *others, last = addresses_of(self._reach, connection.host, connection.port)

        def dial(address: str) -> socket.socket:
            return create_connection(
                (address, connection.port), connection.timeout, None, connection.socket_options
            )

        for address in others:
            with suppress(OSError):
                return dial(address)
        return dial(last)


def etag_of(response: urllib3.BaseHTTPResponse) -> str:
    return response.headers.get("ETag", "").removeprefix("W/").strip('"')


def whole_size(response: urllib3.BaseHTTPResponse) -> int | None:
    """The length of the whole file that a response is, or is a range of."""
    header = "Content-Range" if response.status in (206, 416) else "Content-Length"
    text = response.headers.get(header, "").rpartition("/")[2]
    return int(text) if text.isdecimal() and len(text) < 19 else None
