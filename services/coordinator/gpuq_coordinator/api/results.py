"""The handlers for metrics and usage."""

import asyncio

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.etcd.keys import BLOCK
from gpuq_coordinator.pools.rules import views as pools
from gpuq_coordinator.rules.events import metrics
from gpuq_coordinator.rules.model.specs import check_seconds
from gpuq_coordinator.rules.views import describe, selection, series, usage
from gpuq_coordinator.store import series as stored_series
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Node

# With more running jobs than this rate covers, each sends its points less often.
PUTS_A_SECOND = 20
NODES_A_READ = 1000


async def put_metrics(call: Call, request: wire.PutMetricsRequest) -> wire.PutMetricsResponse:
    term = call.term
    attempt = request.fence.generation
    job, is_recorded, wants_joined = await term.engine.apply(
        metrics.on_metrics, call.token.name, request
    )
    if request.HasField("points"):
        key = stored_series.key_of(job, attempt, request.sequence)
        await term.store.run(term.store.put, key, request.points.SerializeToString())
        if 0 < request.replaces < request.sequence:
            term.logs.supersede(stored_series.key_of(job, attempt, request.replaces))
    if wants_joined:
        stored = {attempt: request.points}
        if attempt > 1:
            stored = await term.store.run(stored_series.read, term.store, job)
        joined = await asyncio.to_thread(series.join, job, stored, ())
        await term.engine.apply(metrics.on_joined, call.token.name, request, joined)
    pause = len(term.engine.state.runs) / PUTS_A_SECOND
    return wire.PutMetricsResponse(pause_seconds=pause, is_recorded=is_recorded)


async def get_series(call: Call, request: api.GetSeriesRequest) -> api.GetSeriesResponse:
    job = await call.engine.ask(describe.attempts_of, request.job_id)
    stored = await call.term.store.run(stored_series.read, call.term.store, job)
    joined = await asyncio.to_thread(series.join, job, stored, request.names)
    has_all = request.names or request.with_readings
    return api.GetSeriesResponse(series=[each for each in joined if has_all or not each.is_reading])


async def get_usage(call: Call, request: api.GetUsageRequest) -> api.GetUsageResponse:
    check_seconds("--since", request.since_seconds)
    present = await call.engine.ask(usage.present, request.selector)
    since = present.now - request.since_seconds if request.since_seconds else 0
    tally = usage.Tally(request.by, since, present.now, request.selector.target)
    # Jobs are read in the order in which they move, so one that moves meanwhile is seen twice, not missed.
    seen = {job.id for job in present.unfinished}
    for job in present.unfinished:
        tally.add_job(job)
    database = call.term.database
    is_whole = selection.is_empty(request.selector) and request.by != api.GROUPING_JOB
    busy = {job_id // BLOCK for job_id in seen}
    async for span, block in call.term.history.blocks(present.spans):
        if block is not None and block.last_end <= since:
            continue
        may_be_summed = is_whole and span.start // BLOCK not in busy
        if block is not None and may_be_summed and since <= block.first_start:
            tally.add_block(block)
            continue
        for read in (database.finished_jobs, database.removed_jobs):
            async for job in read(span):
                if job.finished_at > since and job.id not in seen and present.matches(job):
                    seen.add(job.id)
                    tally.add_job(job)
    rows = tally.rows()
    if selection.is_empty(request.selector):
        rows += pools.unused_rows(tally, await _machines_since(call, since))
    return api.GetUsageResponse(rows=rows)


async def _machines_since(call: Call, since: float) -> list[Node]:
    rented = await call.engine.ask(pools.rented_nodes)
    machines = list(rented.values())
    after = f"{max(int(since * 1000), 0):015d}"
    while page := await call.term.database.departed_nodes(after, NODES_A_READ):
        after = max(page)
        machines += (n for n in page.values() if n.HasField("rented_at") and n.name not in rented)
    return machines
