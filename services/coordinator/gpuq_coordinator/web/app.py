"""The HTTP server: who may call a route, and the one place where errors become HTTP statuses."""

import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gpuq_coordinator.api.gate import USERS, Call, Gate, bearer_hash
from gpuq_coordinator.leader.sign_ins import COOKIE_SECONDS
from gpuq_coordinator.rules.events import admin
from gpuq_coordinator.settings import Config, WebSettings
from gpuq_coordinator.web import install, page, page_log, routes
from gpuq_coordinator.web.exchange import STREAMING, Route
from gpuq_coordinator.web.metrics import Metrics
from gpuq_sdk.errors import (
    AuthenticationError,
    GpuqError,
    InvalidArgumentError,
    PermissionDeniedError,
    StateError,
    UnavailableError,
)
from gpuq_sdk.join import PREFIX as JOIN_PREFIX

log = logging.getLogger(__name__)

STATIC = Path(__file__).with_name("static")
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "FAILED_PRECONDITION": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 413,
    "UNAVAILABLE": 503,
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "gpuq",
}
_NO_ROUTE = (
    "there is no such route; there are /jobs, /jobs/ID (DELETE cancels), "
    "/jobs/ID/{upload,logs,artifact,retry,rerun,approve,reject}, /series, /usage, /workers and /metrics"
)
_MALFORMED = (HttpProcessingError, web.RequestPayloadError)


@asynccontextmanager
async def serving(config: Config, gate: Gate, metrics: Metrics) -> AsyncIterator[None]:
    if (settings := config.web) is None:
        yield
        return
    # Malformed requests are not logged, since anyone can send them.
    log.addFilter(lambda line: not (line.exc_info and isinstance(line.exc_info[1], _MALFORMED)))
    app = _Application(settings, gate, metrics).application()
    runner = web.AppRunner(
        app, handler_cancellation=True, shutdown_timeout=0.5, access_log=None, logger=log
    )
    await runner.setup()
    try:
        tls = _tls(config.certificate, config.key) if settings.tls else None
        host = None if settings.host == "[::]" else settings.host.strip("[]")
        try:
            await web.TCPSite(runner, host, settings.port, ssl_context=tls).start()
        except (OSError, OverflowError):
            raise StateError(
                f"cannot serve the web page on {settings.host}:{settings.port}; free that port, or "
                "give --web-listen another address, or off"
            ) from None
        yield
    finally:
        await runner.cleanup()


class _Application:
    """Finds each request's token, in its header or its cookie, and passes it through the gate."""

    def __init__(self, settings: WebSettings, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._metrics = metrics
        self._secure = settings.tls or settings.url.startswith("https:")
        # The cookie's name includes the port, since a browser sends a host's cookies to all its
        # ports, where other clusters may listen.
        self._cookie = f"gpuq-{settings.port}"

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors])
        app.on_response_prepare.append(_add_headers)
        metrics = Route("GET", "/metrics", USERS, self._get_metrics)
        for route in (*routes.ROUTES, *page.ROUTES, *page_log.ROUTES, metrics):
            app.router.add_route(route.method, route.path, partial(self._serve, route))
        install.add_routes(app, self._gate)
        app.router.add_get("/", _index)
        app.router.add_static("/static", STATIC)
        app.router.add_get("/health", self._health)
        app.router.add_get("/login", self._sign_in, allow_head=False)
        app.router.add_post("/logout", self._sign_out)
        return app

    async def _serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "")
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() == "bearer" and not secret.startswith(JOIN_PREFIX):
            secret_hash, cookie = bearer_hash(authorization), ""
        elif self._cookie in request.cookies and not route.takes_body:
            _check_origin(request)
            cookie = request.cookies[self._cookie]
            secret_hash = self._gate.leading_term().sign_ins.check(cookie).secret_hash
        else:
            raise AuthenticationError(
                "send the header `Authorization: Bearer TOKEN`, with the field `token` of "
                "`gpuqctl token create --role user --name N --json`"
            )
        if unknown := set(request.query) - {*route.parameters}:
            known = ", ".join(route.parameters) or "none"
            raise InvalidArgumentError(
                f"there is no parameter {min(unknown)[:40]!r}; it takes: {known}"
            )
        # Some clients send {} with every POST.
        if request.body_exists and not route.takes_body and request.content_length != len("{}"):
            raise InvalidArgumentError("this route reads no body; put its parameters in the query")
        return await self._gate.run(
            secret_hash, route.roles, lambda c: route.handler(c, request), cookie
        )

    async def _get_metrics(self, call: Call, request: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._metrics.text(), headers=kind)

    async def _health(self, request: web.Request) -> web.Response:
        if self._gate.term is None:
            return web.Response(status=503, text="standby\n")
        return web.Response(text="leader\n")

    async def _sign_in(self, request: web.Request) -> web.Response:
        response = web.Response(status=303, headers={"Location": "/"})
        cookie = ""
        try:
            sign_ins = self._gate.leading_term().sign_ins
            cookie = sign_ins.redeem(request.query.get("code", ""))
            sign_ins.check(cookie)
            await self._end_sign_in(request)
        except AuthenticationError:
            why = "revoked-link" if cookie else "used-link"
            return web.Response(status=303, headers={"Location": f"/#/{why}"})
        except UnavailableError as error:
            # The link has not been used up, so this page tries it again by itself.
            text = f"Cannot sign in now: {error}. This page tries again every few seconds.\n"
            return web.Response(status=503, text=text, headers={"Refresh": "3"})
        response.set_cookie(
            self._cookie,
            cookie,
            max_age=COOKIE_SECONDS,
            secure=self._secure,
            httponly=True,
            samesite="Strict",
        )
        return response

    async def _sign_out(self, request: web.Request) -> web.Response:
        _check_origin(request)
        await self._end_sign_in(request)
        response = web.json_response({})
        response.del_cookie(self._cookie)
        return response

    async def _end_sign_in(self, request: web.Request) -> None:
        """Ends the sign-in that the browser has now, if any, and with it the browser's open streams."""
        term = self._gate.leading_term()
        with suppress(AuthenticationError):
            name, _, expires_at = term.sign_ins.check(request.cookies.get(self._cookie, ""))
            await term.engine.apply(admin.on_sign_out, name, expires_at)


def _check_origin(request: web.Request) -> None:
    """Refuses a request that does not come from gpuq's own page.

    SameSite is not enough: to a browser, another port of this host is the same site.
    """
    origin = request.headers.get("Origin")
    site = request.headers.get("Sec-Fetch-Site")
    if request.method == "GET":
        own = site in (None, "none", "same-origin")
    elif site is not None:
        own = site == "same-origin"
    else:
        own = False
        with suppress(ValueError):
            own = urlsplit(origin or "").netloc == request.host
    if not own:
        raise PermissionDeniedError("a sign-in counts only for requests of gpuq's own page")


@web.middleware
async def _errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except GpuqError as error:
        status, code, message = _STATUSES.get(error.code, 500), error.code, str(error)
    except web.HTTPMethodNotAllowed as error:
        headers = {"Allow": ", ".join(sorted(error.allowed_methods))}
        status, code, message = 405, "UNIMPLEMENTED", f"this route takes {headers['Allow']}"
    except web.HTTPClientError:
        status, code, message = 404, "NOT_FOUND", _NO_ROUTE
    except (*_MALFORMED, ConnectionError):
        status, code, message = 400, "INVALID_ARGUMENT", "the body is malformed or cut off"
    except Exception:
        log.exception("%s %s failed", request.method, request.rel_url.raw_path)
        status, code, message = 500, "INTERNAL", "the coordinator failed; its log says how"
    if request.get(STREAMING) and request.transport is not None:
        # The status has been sent, so only a broken connection can signal the error.
        request.transport.abort()
    if status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    body = {"error": {"code": code, "message": message}}
    return web.json_response(body, status=status, headers=headers)


async def _index(request: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC / "index.html")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _tls(certificate: Path, key: Path) -> ssl.SSLContext:
    """Each new connection checks whether the certificate has been renewed."""

    def load() -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate, key)
        return context

    def use_latest(connection: ssl.SSLObject, name: str | None, first: ssl.SSLContext) -> None:
        with suppress(OSError):  # Half way through a renewal, the last pair still serves.
            if (stamp := (certificate.stat().st_mtime_ns, key.stat().st_mtime_ns)) != latest[0]:
                latest[:] = stamp, load()
        connection.context = latest[1]

    latest: list[Any] = [None, load()]
    latest[1].sni_callback = use_latest
    return cast(ssl.SSLContext, latest[1])
