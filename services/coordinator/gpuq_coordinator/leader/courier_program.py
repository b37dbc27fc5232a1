"""The program that sends messages with Apprise. It reads its order as JSON, and prints how it fares.

Apprise's URLs can name local files, as templates or keys, and any address. So unless the user is an
admin, an audit hook keeps this process to public addresses, and to the files of Python itself.
"""

import json
import logging
import os
import re
import socket
import sys
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import apprise
import requests

from gpuq_sdk.errors import PermissionDeniedError
from gpuq_sdk.transport.web import addresses_of, is_public, proxy_for
from gpuq_sdk.v1.snapshot_service_pb2 import Reach

_SYSTEM_FILES = ("/usr/share/zoneinfo/", "/usr/share/locale/", "/etc/localtime", "/etc/mime.types")
_PORTS = {"http": 80, "https": 443}
_PLAIN_HOST = re.compile(r"([a-z0-9-]+\.)+[a-z]{2,6}|\d+(\.\d+){3}|localhost")
_UNKNOWN = (
    "Apprise does not know this URL, or it lacks a part; write it like ntfy://TOPIC, "
    "slack://A/B/C, mailto://USER:PASSWORD@gmail.com, or json://HOST/PATH for a webhook"
)


class _Warnings(logging.Handler):
    """Keeps the last thing that Apprise has complained of."""

    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.last = record.getMessage()


def main(order: dict[str, Any]) -> None:
    url = order["url"]
    reach = Reach.FromString(bytes.fromhex(order["reach"]))
    logging.getLogger("apprise").addHandler(warnings := _Warnings(logging.WARNING))
    refusals: list[str] = []
    if not reach.is_unlimited:
        _confine(reach, refusals)
    service = apprise.Apprise.instantiate(url, apprise.AppriseAsset(app_id="gpuq", app_desc="gpuq"))
    if service is None or not service.enabled:
        return _say(trouble=refusals[-1] if refusals else _UNKNOWN)
    host = service.host or ""
    is_plain = _PLAIN_HOST.fullmatch(host)
    try:
        with suppress(OSError):  # What has no address here may be a topic or a token.
            if is_plain:
                addresses_of(reach, host, service.port or (443 if service.secure else 80))
    except PermissionDeniedError as error:
        return _say(trouble=str(error))
    _say(shown=f"{url.partition('://')[0][:20]}://{host if is_plain else ''}…")
    sender = apprise.Apprise(service)
    for number, (title, body, is_good) in enumerate(order["messages"], 1):
        kind = apprise.NotifyType.SUCCESS if is_good else apprise.NotifyType.WARNING
        if not sender.notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT):
            why = (
                refusals[-1]
                if refusals
                else _without_keys(warnings.last, url, bool(is_plain) * host)
            )
            return _say(trouble=why or "it has refused the message")
        _say(sent=number)
    return None


def _confine(reach: Reach, refusals: list[str]) -> None:
    allowed: set[tuple[str, int | None]] = set()
    for each in (*reach.hosts, *filter(None, (proxy_for(each, "") for each in _PORTS))):
        with suppress(OSError, ValueError):
            parts = urlsplit(each if "://" in each else f"//{each}")
            port = parts.port or _PORTS.get(parts.scheme)
            allowed |= {(str(a[4][0]), port) for a in socket.getaddrinfo(parts.hostname, None)}
    libraries = tuple(os.path.join(os.path.realpath(each), "") for each in sys.path if each)

    def refuse(why: str) -> None:
        refusals.append(why)
        raise PermissionError(why)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto"):
            address, port = arguments[1][:2] if isinstance(arguments[1], tuple) else ("0.0.0.0", 0)
            with suppress(ValueError):  # A name is refused, since it could resolve anew.
                if {(address, port), (address, None)} & allowed or is_public(address):
                    return
            refuse("it leads to a private address, which needs an admin's --allow-host")
        elif event == "open" and not isinstance(arguments[0], int):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            is_code = "/site-packages/" in path or path.endswith((".py", ".pyc", ".zip", ".so"))
            if not (path.startswith(_SYSTEM_FILES) or (is_code and path.startswith(libraries))):
                raise PermissionError("only an admin's receiver may name a file")
        elif event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"):
            raise PermissionError("only an admin's receiver may run a program")

    def send(session: requests.Session, request: requests.PreparedRequest, **options: Any) -> Any:
        """The audit hook sees only a proxy's address, and not where a request goes from there."""
        parts = urlsplit(request.url or "")
        try:
            with suppress(socket.gaierror):
                addresses_of(reach, parts.hostname or "", parts.port or _PORTS[parts.scheme])
        except PermissionDeniedError as error:
            refuse(str(error))
        return unchecked(session, request, **options)

    unchecked = requests.Session.send
    requests.Session.send = send  # type: ignore[method-assign, assignment]
    sys.addaudithook(audit)


def _without_keys(text: str, url: str, host: str) -> str:
    parts = re.split(r"[/:@?&=#]", f"{url}/{unquote(url)}".partition("://")[2])
    for part in sorted(parts, key=len, reverse=True):
        if len(part) > 3 and part != host:
            text = text.replace(part, "***")
    return " ".join(text.split())[:200]


def _say(**news: object) -> None:
    print(json.dumps(news), flush=True)


if __name__ == "__main__":
    main(json.load(sys.stdin))
