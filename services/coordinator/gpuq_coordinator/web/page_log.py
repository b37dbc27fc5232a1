"""The log as the web page follows it. Each part says where to go on, so a break loses no place."""

import json
from base64 import b64encode

from aiohttp import web

from gpuq_coordinator.api import logs
from gpuq_coordinator.api.gate import USERS, Call
from gpuq_coordinator.rules.views import describe
from gpuq_coordinator.store.logs import LogId
from gpuq_coordinator.web.exchange import Route, Stream, job_id, number
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.models.logs import LogPart
from gpuq_sdk.v1.job_service_pb2 import ReadLogRequest, ReadLogResponse

LINES = 2000
# A page that is further behind than this starts again from the last lines.
MAX_BEHIND = 4 * MIB


async def follow(call: Call, request: web.Request) -> web.StreamResponse:
    offset = request.query.get("offset", "0")
    if not (offset.isascii() and offset.isdigit() and len(offset) < 12):
        raise InvalidArgumentError("offset must come from the log's last part")
    asked = ReadLogRequest(
        job_id=job_id(request),
        attempt=number(request, "attempt") or 0,
        offset=int(offset),
        rank=number(request, "rank") or 0,
        follow=True,
    )
    if starts_anew := not asked.attempt or await _is_far_behind(call, asked):
        asked.attempt = 0
        asked.offset = 0
        asked.tail_lines = LINES
    stream = Stream(request, "application/x-ndjson")

    async def send(part: ReadLogResponse) -> None:
        nonlocal starts_anew
        line = {
            "attempt": part.attempt,
            "offset": part.next_offset,
            "kind": part.WhichOneof("part"),
            "data": b64encode(part.data).decode(),
            "mark": LogPart.of(part).mark(asked.rank),
            "is_cut": part.is_cut,
            "starts_anew": starts_anew,
        }
        starts_anew = False
        await stream.send(json.dumps(line).encode() + b"\n")

    await logs.read_log(call, asked, send, lambda: stream.send(b'{"kind": "end of tail"}\n'))
    return await stream.end()


async def _is_far_behind(call: Call, asked: ReadLogRequest) -> bool:
    job = await call.engine.ask(describe.log_of, call.caller, asked.job_id, asked.rank)
    behind = -asked.offset
    for attempt in range(asked.attempt, len(job.attempts) + 1):
        behind += await call.term.logs.size(LogId.of(job, attempt, asked.rank))
    return behind > MAX_BEHIND


ROUTES = [Route("GET", "/page/jobs/{id}/log", USERS, follow, ("attempt", "offset", "rank"))]
