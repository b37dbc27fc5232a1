"""What only the web page asks for. These routes are not public, and change with the page."""

import asyncio
import math
from contextlib import suppress
from functools import partial

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from gpuq_coordinator.api import jobs, listing
from gpuq_coordinator.api.gate import USERS, Call
from gpuq_coordinator.leader.timeline import Bar
from gpuq_coordinator.pools.rules.views import list_pools
from gpuq_coordinator.rules.model.records import FINAL, seconds_of
from gpuq_coordinator.rules.views import describe
from gpuq_coordinator.rules.views.selection import RETRIABLE
from gpuq_coordinator.web import results
from gpuq_coordinator.web.exchange import FILTERS, Route, flag, job_id, number, selector_of
from gpuq_host import clock
from gpuq_sdk.contract.series import READINGS
from gpuq_sdk.contract.units import format_ids, id_runs
from gpuq_sdk.errors import StateError, UnavailableError
from gpuq_sdk.models import losses
from gpuq_sdk.models.fleet import Token
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.pools import Pool
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1.job_pb2 import JobState, Outcome
from gpuq_sdk.v1.job_service_pb2 import (
    CancelJobsRequest,
    GetJobRequest,
    ListJobsRequest,
    RetryJobsRequest,
)

BARS_A_ROW = 200
MAX_RANGES = 300
# The summary must fail sooner than the page gives up on it, or the page would blame the coordinator.
ETCD_SECONDS = 1.5


async def summary(call: Call, request: web.Request) -> web.Response:
    counts = None
    if call.term.database.leadership.silent_seconds < ETCD_SECONDS:
        with suppress(TimeoutError):
            async with asyncio.timeout(ETCD_SECONDS):
                counts = await call.engine.ask(describe.job_counts)
    if counts is None:
        raise UnavailableError("the coordinator is waiting for etcd")
    caller = to_json(Token.of(call.token))
    return web.json_response(
        {
            "now": clock.now(),
            "caller": caller,
            "jobs": counts,
            "worker_ttl": call.term.config.rules.worker_ttl,
            "store": call.term.store_probe.trouble(),
        }
    )


async def job(call: Call, request: web.Request) -> web.Response:
    found = (await jobs.get_job(call, GetJobRequest(job_id=job_id(request)))).job
    spec = MessageToDict(found.spec, preserving_proto_field_name=True)
    if "script" in spec:
        spec["script"]["content"] = found.spec.script.content.decode(errors="backslashreplace")
    shown = Job.of(found)
    extras = {
        "spec": spec,
        "cost": losses.cost_of(shown),
        "lost": losses.describe(shown),
        "verdicts": [each.resume and each.resume.sentence for each in shown.attempts],
        "saves": [
            [seconds_of(each.started_at) + at for at in each.saves] for each in found.attempts
        ],
        "sweep": await call.engine.ask(describe.sweep_of, found.id),
    }
    return web.json_response(to_json(shown) | extras)


async def series(call: Call, request: web.Request) -> web.Response:
    """With `metric`, it has only what a comparison of runs draws."""
    names = request.query.getall("metric", [])
    found = []
    async for owner, each in results.read(call, await results.matching(call, request), names):
        values = [value if math.isfinite(value) else None for value in each.values]
        curve = {"job": owner, "name": each.name, "steps": list(each.steps), "values": values}
        if not names:
            curve |= {"times": list(each.times), "attempts": list(each.attempts)}
        unit = READINGS.get(each.name) if each.is_reading else None
        found.append(curve | {"thinned": each.is_thinned, "unit": unit})
    return web.json_response(found)


async def change(call: Call, request: web.Request, *, is_retry: bool) -> web.Response:
    """Retries or cancels the jobs that match. With `dry_run`, it only words the question to ask first."""
    selector = selector_of(request)
    dry_run = flag(request, "dry_run")
    allowed = RETRIABLE if is_retry else set(JobState.values()[1:]) - FINAL
    selector.states[:] = [s for s in selector.states or sorted(allowed) if s in allowed]
    is_others = not call.caller.admin and selector.user not in ("", call.caller.name)
    selector.all_users = call.caller.admin
    selector.user = selector.user if call.caller.admin else call.caller.name
    ids = []
    waiting = []
    if selector.states and not is_others and is_retry:
        retried = await jobs.retry_jobs(call, RetryJobsRequest(selector=selector, dry_run=dry_run))
        ids = [each.id for each in retried.jobs]
    elif selector.states and not is_others:
        cancelled = await jobs.cancel_jobs(
            call, CancelJobsRequest(selector=selector, dry_run=dry_run)
        )
        ids = [each.id for each in cancelled.jobs]
        waiting = await call.engine.ask(describe.waiting_for, ids) if dry_run else []
    if not ids:
        raise StateError(f"none of these jobs is yours to {'retry' if is_retry else 'cancel'} now")
    question = (
        f"Retry {format_ids(ids)}?" if is_retry else f"Cancel {format_ids(ids)}? Output is kept."
    )
    if waiting:
        question += f" This also fails {format_ids(waiting)}, which cannot start otherwise."
    return web.json_response({"question": question, "ids": _as_ranges(ids)})


async def count(call: Call, request: web.Request) -> web.Response:
    """How many jobs match, up to one page of a listing, and which states the caller's own are in."""
    asked = ListJobsRequest(selector=selector_of(request), newest_first=True)
    page = await listing.list_jobs(call, asked)
    own = (job for job in page.jobs if call.caller.admin or job.user == call.caller.name)
    states = {JobState.Name(job.state).removeprefix("JOB_STATE_") for job in own}
    return web.json_response(
        {
            "count": len(page.jobs),
            "is_cut": bool(page.next_page_token),
            "own_states": sorted(states),
        }
    )


def _as_ranges(ids: list[int]) -> str:
    """The ids for the address of the request that follows. Too many to list become one range."""
    runs = id_runs(ids)
    return ",".join(
        f"{a}-{b}" for a, b in (runs if len(runs) <= MAX_RANGES else [[min(ids), max(ids)]])
    )


async def pools(call: Call, request: web.Request) -> web.Response:
    found = await call.engine.ask(list_pools, with_options=False)
    return web.json_response([to_json(Pool.of(pool)) for pool in found])


async def timeline(call: Call, request: web.Request) -> web.Response:
    seconds = number(request, "seconds") or 3600
    rows = await call.term.timeline.rows(clock.now() - seconds, seconds / BARS_A_ROW)
    in_review = call.engine.state.runs.in_review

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
            "node": bar.node,
            "lost_seconds": bar.lost_seconds,
            "lost": bar.lost,
            "saves": [round(at, 1) for at in bar.saves],
        }

    return web.json_response({worker: [*map(describe, bars)] for worker, bars in rows.items()})


ROUTES = [
    Route("GET", "/page/summary", USERS, summary),
    Route("GET", "/page/jobs/{id}", USERS, job),
    Route("GET", "/page/count", USERS, count, FILTERS),
    Route("GET", "/page/series", USERS, series, ("ids", "metric")),
    Route("POST", "/page/retry", USERS, partial(change, is_retry=True), (*FILTERS, "dry_run")),
    Route("POST", "/page/cancel", USERS, partial(change, is_retry=False), (*FILTERS, "dry_run")),
    Route("GET", "/page/pools", USERS, pools),
    Route("GET", "/page/timeline", USERS, timeline, ("seconds",)),
]
