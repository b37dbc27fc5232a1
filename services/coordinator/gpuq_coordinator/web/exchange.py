"""Reads the parts of an HTTP request, and streams an answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from aiohttp import BodyPartReader, web

from gpuq_coordinator.api.gate import Call, Roles
from gpuq_sdk.contract.selection import Jobs, one_id, selector, utf8
from gpuq_sdk.contract.units import KIB
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1.job_service_pb2 import Selector

T = TypeVar("T")

# A transfer fails after stalling this long, since it holds one of only a few threads.
STALL_SECONDS = 120
FILTERS = ("ids", "name", "search", "state", "user", "on", "ever")
STREAMING = web.RequestKey("streaming", bool)


class Route(NamedTuple):
    """An HTTP route, with who may call it and the query parameters that it takes."""

    method: str
    path: str
    roles: Roles
    handler: Callable[[Call, web.Request], Awaitable[web.StreamResponse]]
    parameters: Sequence[str] = ()
    takes_body: bool = False
    """A route that takes a body refuses cookies, so a stolen cookie cannot send code or data."""


def job_id(request: web.Request) -> int:
    return one_id(request.match_info["id"])


def selector_of(request: web.Request) -> Selector:
    """The jobs that the FILTERS in the query name."""
    name, search, user, on = (
        request.query.get(key, "") for key in ("name", "search", "user", "on")
    )
    ids = request.query.getall("ids", [])
    states = request.query.getall("state", [])
    chosen = selector(Jobs(ids, name, states, user.strip(), on.strip()))
    chosen.search = utf8(search.strip())
    chosen.in_any_attempt = bool(chosen.target) and flag(request, "ever")
    return chosen


def flag(request: web.Request, name: str) -> bool:
    text = request.query.get(name, "false").lower()
    if text not in ("true", "1", "", "false", "0"):
        raise InvalidArgumentError(f"{name} must be true or false")
    return text not in ("false", "0")


def number(request: web.Request, name: str) -> int | None:
    text = request.query.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidArgumentError(f"{name} must be a whole number below a billion")
    return None if text is None else int(text)


async def body(request: web.Request) -> AsyncIterator[bytes]:
    while data := await _promptly(request.content.readany()):
        yield data


async def form(request: web.Request) -> AsyncIterator[tuple[str, str, AsyncIterator[bytes]]]:
    """Each field's name, its file's name, and its bytes, which must be read before the next."""

    async def read(step: Awaitable[T]) -> T:
        try:
            return await _promptly(step)
        except (ValueError, AssertionError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"the form is malformed or cut off ({error})"[:200]
            ) from None

    async def content(part: BodyPartReader) -> AsyncIterator[bytes]:
        while not part.at_eof():
            yield await read(part.read_chunk(256 * KIB))

    reader = await read(request.multipart())
    while (part := await read(reader.next())) is not None:
        if not isinstance(part, BodyPartReader):
            raise InvalidArgumentError("a form cannot hold another; give each file a field")
        if part.filename is None and part.name != "options":
            name = (part.name or "file")[:40]
            raise InvalidArgumentError(
                f"the field {name!r} holds no file; write -F {name}=@FILE, with the @"
            )
        yield part.name or "", part.filename or "", content(part)


class Stream:
    """An answer that begins with its first bytes, so that an early error still gets its status."""

    def __init__(self, request: web.Request, kind: str, file_name: str = "") -> None:
        self._request = request
        self._response = web.StreamResponse(headers={"Content-Type": kind})
        if file_name:
            self._response.headers["Content-Disposition"] = f'attachment; filename="{file_name}"'

    async def send(self, data: bytes) -> None:
        self._request[STREAMING] = True
        await self._response.prepare(self._request)
        await _promptly(self._response.write(data))

    async def end(self) -> web.StreamResponse:
        await self.send(b"")
        return self._response


async def _promptly(step: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await step
    except TimeoutError:
        raise InvalidArgumentError(
            f"the transfer stalled for {STALL_SECONDS}s; try again"
        ) from None
