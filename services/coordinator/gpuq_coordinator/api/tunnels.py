"""Relays a tunnel's bytes between a user and a worker. It holds one message each way, and no more."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.leader.streams import HELLO_SECONDS
from gpuq_coordinator.leader.tunnels import Tunnel, WorkerEnd
from gpuq_coordinator.rules.events import entries
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, StateError, UnavailableError
from gpuq_sdk.v1.job_service_pb2 import OpenTunnelRequest, OpenTunnelResponse
from gpuq_sdk.v1.worker_service_pb2 import AnswerTunnelRequest, AnswerTunnelResponse

ANSWER_SECONDS = 20
# A kept folder's time runs out, and its node is lost, without any change to the job.
RECHECK_SECONDS = 2
Send = Callable[[Any], Awaitable[None]]


async def open_tunnel(call: Call, requests: AsyncIterator[OpenTunnelRequest], send: Send) -> None:
    term = call.term
    first = await _first_of(requests)
    rank = first.rank if first.HasField("rank") else None
    find = entries.on_read_files if first.files else entries.on_enter
    entry = await term.engine.apply(find, call.caller, first.job_id, rank)
    with term.tunnels.open(entry) as tunnel:
        term.engine.post(entries.on_tunnel_waiting, entry.worker)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                worker = await tunnel.answer
        except TimeoutError:
            raise UnavailableError(f"{entry.worker} does not answer; try again") from None
        if worker.refusal:
            raise StateError(worker.refusal)
        await _until_one_ends(
            _relay(requests, AnswerTunnelResponse, worker.send),
            _relay(worker.requests, OpenTunnelResponse, send),
            _watch(call, tunnel),
            tunnel.closed.wait(),
        )


async def answer_tunnel(
    call: Call, requests: AsyncIterator[AnswerTunnelRequest], send: Send
) -> None:
    first = await _first_of(requests)
    end = WorkerEnd(first.refusal, requests, send)
    await call.term.tunnels.answer(call.token.name, first.id, end)


async def _first_of(requests: AsyncIterator[Any]) -> Any:
    try:
        async with asyncio.timeout(HELLO_SECONDS):
            return await anext(requests)
    except (TimeoutError, StopAsyncIteration):
        raise InvalidArgumentError("a tunnel's first message must say where it leads") from None


async def _relay(requests: AsyncIterator[Any], response: Callable[..., Any], send: Send) -> None:
    async for request in requests:
        await send(response(data=request.data))


async def _watch(call: Call, tunnel: Tunnel) -> None:
    """Raises when the attempt has ended. So even a worker that is cut off cannot keep a tunnel open."""
    with call.term.watching(tunnel.entry.job_id) as changed:
        while True:
            changed.clear()
            await call.engine.ask(entries.check_still_open, tunnel.entry)
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_SECONDS):
                    await changed.wait()


async def _until_one_ends(*parts: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    # Any other error is that of a read or a write on a call that has ended.
    for error in (task.exception() for task in done if not task.cancelled()):
        if isinstance(error, GpuqError):
            raise error
