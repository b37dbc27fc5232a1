"""What only the web page asks for. These routes are not public, and change with the page."""

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from gpuq_coordinator.api import jobs
from gpuq_coordinator.api.gate import USERS, Call
from gpuq_coordinator.leader.timeline import Bar
from gpuq_coordinator.rules.views import describe
from gpuq_coordinator.rules.views.pools import list_pools
from gpuq_coordinator.web.exchange import Route, job_id, number
from gpuq_host import clock
from gpuq_sdk.models import Job, Token, to_json
from gpuq_sdk.pool_models import Pool
from gpuq_sdk.v1.job_pb2 import Outcome
from gpuq_sdk.v1.job_service_pb2 import GetJobRequest

BARS_A_ROW = 200


async def summary(call: Call, request: web.Request) -> web.Response:
    counts = await call.term.engine.apply(describe.job_counts)
    caller = to_json(Token.of(call.token))
    return web.json_response({"now": clock.now(), "caller": caller, "jobs": counts})


async def job(call: Call, request: web.Request) -> web.Response:
    found = (await jobs.get_job(call, GetJobRequest(job_id=job_id(request)))).job
    spec = MessageToDict(found.spec, preserving_proto_field_name=True)
    if "script" in spec:
        spec["script"]["content"] = found.spec.script.content.decode(errors="backslashreplace")
    return web.json_response({**to_json(Job.of(found)), "spec": spec})


async def pools(call: Call, request: web.Request) -> web.Response:
    found = await call.term.engine.apply(list_pools, with_options=False)
    return web.json_response([to_json(Pool.of(pool)) for pool in found])


async def timeline(call: Call, request: web.Request) -> web.Response:
    seconds = number(request, "seconds") or 3600
    rows = await call.term.timeline.rows(clock.now() - seconds, seconds / BARS_A_ROW)
    in_review = call.term.engine.state.runs.in_review

    def describe(bar: Bar) -> dict[str, object]:
        state = "PENDING_REVIEW" if bar.job in in_review else "RUNNING"
        return {
            "job": bar.job,
            "name": bar.name,
            "attempt": bar.attempt,
            "state": Outcome.Name(bar.outcome).removeprefix("OUTCOME_") if bar.outcome else state,
            "start": bar.start,
            "end": bar.end or None,
            "count": bar.count,
        }

    return web.json_response({worker: [*map(describe, bars)] for worker, bars in rows.items()})


ROUTES = [
    Route("GET", "/page/summary", USERS, summary),
    Route("GET", "/page/jobs/{id}", USERS, job),
    Route("GET", "/page/pools", USERS, pools),
    Route("GET", "/page/timeline", USERS, timeline, ("seconds",)),
]
