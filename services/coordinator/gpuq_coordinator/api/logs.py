"""Reads a job's log across its attempts, and follows it."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.rules.model.records import FINAL
from gpuq_coordinator.rules.views import describe
from gpuq_coordinator.store.logs import LogId, Logs
from gpuq_sdk.contract.limits import LOG_BLOCK
from gpuq_sdk.contract.units import plural
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1.job_service_pb2 import ReadLogRequest, ReadLogResponse
from gpuq_sdk.v1.records_pb2 import JobRecord

Send = Callable[[ReadLogResponse], Awaitable[None]]


@dataclass
class _Place:
    """How far a reader has got in a job's log."""

    attempt: int
    offset: int
    rank: int
    announced: bool = False


async def read_log(
    call: Call,
    request: ReadLogRequest,
    send: Send,
    after_tail: Callable[[], Awaitable[None]] | None = None,
) -> None:
    term = call.term
    following = term.streams.following(request.job_id) if request.follow else nullcontext()
    with term.watching(request.job_id) as changed, following:
        job = await term.engine.ask(describe.log_of, call.caller, request.job_id, request.rank)
        place = _Place(max(request.attempt, 1), request.offset, request.rank)
        last = place.attempt if request.single_attempt else None
        if last and last > len(job.attempts) and (job.state in FINAL or not request.follow):
            raise NotFoundError(f"job {job.id} has had {plural(len(job.attempts), 'attempt')}")
        if request.HasField("tail_lines"):
            await _send_tail(term.logs, job, place, last, request, send)
            if after_tail is not None:
                await after_tail()
        while True:
            # The record was read before the bytes, so an attempt that it shows closed has no more.
            await _send_new(term.logs, job, place, last, request.follow, send)
            if not request.follow or job.state in FINAL or (last and place.attempt > last):
                return
            await changed.wait()
            changed.clear()
            job = await term.engine.ask(describe.log_of, call.caller, request.job_id)


async def _announce(job: JobRecord, place: _Place, send: Send, is_cut: bool = False) -> None:
    if not place.announced:
        began = job.attempts[place.attempt - 1]
        await send(
            ReadLogResponse(
                attempt=place.attempt, next_offset=place.offset, began=began, is_cut=is_cut
            )
        )
        place.announced = True


async def _send_new(
    logs: Logs, job: JobRecord, place: _Place, last: int | None, follow: bool, send: Send
) -> None:
    while place.attempt <= min(last or len(job.attempts), len(job.attempts)):
        await _announce(job, place, send)
        while data := await logs.read(LogId.of(job, place.attempt, place.rank), place.offset):
            place.offset += len(data)
            await send(ReadLogResponse(attempt=place.attempt, next_offset=place.offset, data=data))
        attempt = job.attempts[place.attempt - 1]
        may_reopen = follow and job.reopenable and place.attempt == len(job.attempts)
        if not attempt.outcome or may_reopen:
            return
        await send(ReadLogResponse(attempt=place.attempt, next_offset=place.offset, ended=attempt))
        place.attempt = place.attempt + 1
        place.offset = 0
        place.announced = False


async def _send_tail(
    logs: Logs, job: JobRecord, place: _Place, last: int | None, request: ReadLogRequest, send: Send
) -> None:
    """Sends the last lines, and leaves `place` at the present end."""
    parts: list[tuple[int, int, bytes]] = []
    count = request.tail_lines
    is_cut = False
    for number in range(min(last or len(job.attempts), len(job.attempts)), place.attempt - 1, -1):
        size = await logs.size(LogId.of(job, number, place.rank))
        lines, cursor, is_cut = await logs.tail(LogId.of(job, number, place.rank), size, count)
        goes_on = request.follow and not job.attempts[number - 1].outcome
        parts.insert(0, (number, size, b"".join(lines) + (cursor if goes_on else b"")))
        count -= len(lines)
        if is_cut or not count:
            is_cut |= number > place.attempt
            break
    for number, size, text in parts:
        if place.announced:
            ended = job.attempts[place.attempt - 1]
            await send(
                ReadLogResponse(attempt=place.attempt, next_offset=place.offset, ended=ended)
            )
        place.attempt = number
        place.offset = size
        place.announced = False
        await _announce(job, place, send, is_cut and number == parts[0][0])
        for start in range(0, len(text), LOG_BLOCK):
            data = text[start : start + LOG_BLOCK]
            await send(ReadLogResponse(attempt=number, next_offset=size, data=data))
