"""The HTTP routes for series and usage."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from gpuq_coordinator.api import listing, results
from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.web import submits
from gpuq_coordinator.web.exchange import Stream, flag, selector_of
from gpuq_sdk.contract.selection import utf8
from gpuq_sdk.contract.units import parse_duration
from gpuq_sdk.errors import InvalidArgumentError, LimitError, NotFoundError
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.results import Series, Usage, csv_header, csv_rows, grouping
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1 import series_pb2

# The store's other threads stay free for logs.
JOBS_AT_ONCE = 4


async def series(call: Call, request: web.Request) -> web.StreamResponse:
    found = await matching(call, request)
    is_csv = flag(request, "csv")
    jobs = {job.id: Job.of(job) for job in found}
    params = sorted({name for job in found for name in job.params})
    stream = Stream(
        request, *(("text/csv; charset=utf-8", "metrics.csv") if is_csv else ["application/json"])
    )
    front = csv_header(params) if is_csv else "["
    async for job_id, stored in read(call, found, request.query.getall("metric", [])):
        each = Series.of(job_id, stored)
        text = csv_rows(jobs[job_id], each, params) if is_csv else json.dumps(to_json(each))
        await stream.send((front + text).encode())
        front = "" if is_csv else ","
    await stream.send((front if is_csv else front.strip(",") + "]").encode())
    return await stream.end()


async def usage(call: Call, request: web.Request) -> web.Response:
    try:
        since = parse_duration(request.query.get("since", "0"))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"since: {error}") from None
    asked = api.GetUsageRequest(
        selector=selector_of(request),
        since_seconds=since,
        by=grouping(request.query.get("by", "user")),
    )
    with submits.naming_fields():
        rows = (await results.get_usage(call, asked)).rows
    return web.json_response(
        await asyncio.to_thread(lambda: [to_json(Usage.of(row)) for row in rows])
    )


async def matching(call: Call, request: web.Request) -> Sequence[pb.Job]:
    page = await listing.list_jobs(call, api.ListJobsRequest(selector=selector_of(request)))
    if page.next_page_token:
        raise LimitError(f"the filters must match fewer than {listing.MAX_PAGE:,} jobs; give `ids`")
    return page.jobs


async def read(
    call: Call, jobs: Sequence[pb.Job], names: Sequence[str]
) -> AsyncIterator[tuple[int, series_pb2.Series]]:
    """Yields each series of these jobs, with its job's id."""

    async def of_job(job_id: int) -> Sequence[series_pb2.Series]:
        try:
            asked = api.GetSeriesRequest(job_id=job_id, names=map(utf8, names), with_readings=True)
            return (await results.get_series(call, asked)).series
        except NotFoundError:  # The job has been removed since it was listed.
            return []

    ids = [job.id for job in jobs if job.metrics or job.readings]
    for start in range(0, len(ids), JOBS_AT_ONCE):
        batch = ids[start : start + JOBS_AT_ONCE]
        for job_id, found in zip(batch, await asyncio.gather(*map(of_job, batch)), strict=True):
            for each in found:
                yield job_id, each
