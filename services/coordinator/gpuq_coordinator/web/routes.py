"""The public HTTP routes. Each calls the handler of an RPC, under that RPC's roles."""

import json
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from gpuq_coordinator.api import archives, fleet, jobs, listing, logs
from gpuq_coordinator.api.gate import Call, Roles
from gpuq_coordinator.web import exchange, results, submits
from gpuq_coordinator.web.exchange import FILTERS, Route, Stream, flag, job_id, number
from gpuq_sdk.contract.selection import selector, utf8
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.models.fleet import Worker
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.logs import LogLines, LogPart
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.fleet_service_pb2 import ListWorkersRequest
from gpuq_sdk.v1.snapshot_service_pb2 import Scope

MAX_LISTED = listing.MAX_PAGE


async def submit(call: Call, request: web.Request) -> web.Response:
    with submits.naming_fields():
        asked = await submits.read(request)
        return _submitted(await jobs.submit_job(call, asked), asked.dry_run)


async def rerun(call: Call, request: web.Request) -> web.Response:
    with submits.naming_fields():
        asked = await submits.read_rerun(request)
        return _submitted((await jobs.rerun_job(call, asked)).submitted, asked.changes.dry_run)


def _submitted(made: api.SubmitJobResponse, dry_run: bool) -> web.Response:
    response = web.json_response([to_json(Job.of(job)) for job in made.jobs[:MAX_LISTED]])
    for warning in made.warnings[:10]:
        response.headers.add("Gpuq-Warning", json.dumps(submits.with_fields(warning)[:500])[1:-1])
    if not dry_run:
        response.set_status(201)
        response.headers["Location"] = f"/jobs/{made.jobs[0].id}"
        if rest := made.jobs[MAX_LISTED:]:
            response.headers["Link"] = f'</jobs?ids={rest[0].id}-{rest[-1].id}>; rel="next"'
    return response


async def list_jobs(call: Call, request: web.Request) -> web.Response:
    query = request.query
    asked = api.ListJobsRequest(
        selector=exchange.selector_of(request),
        page_size=number(request, "limit") or 0,
        page_token=utf8(query.get("page_token", "")),
        newest_first=flag(request, "newest_first"),
        with_specs="with_specs" not in query or flag(request, "with_specs"),
    )
    page = await listing.list_jobs(call, asked)
    return _page(request, [Job.of(job) for job in page.jobs], page.next_page_token)


async def get_job(call: Call, request: web.Request) -> web.Response:
    return _job((await jobs.get_job(call, api.GetJobRequest(job_id=job_id(request)))).job)


async def cancel(call: Call, request: web.Request) -> web.Response:
    return _job((await jobs.cancel_job(call, api.CancelJobRequest(job_id=job_id(request)))).job)


async def retry(call: Call, request: web.Request) -> web.Response:
    asked = api.RetryJobsRequest(
        selector=selector(job_id(request)),
        fresh=flag(request, "fresh"),
        checkpoint=number(request, "checkpoint") or 0,
    )
    with submits.naming_fields():
        await jobs.retry_jobs(call, asked)
    return await get_job(call, request)


async def review(call: Call, request: web.Request, *, approve: bool) -> web.Response:
    if (attempt := number(request, "attempt")) == 0:
        raise InvalidArgumentError("attempts count from 1; give the job's `attempt`")
    asked = api.ReviewJobRequest(job_id=job_id(request), approve=approve, attempt=attempt or 0)
    return _job((await jobs.review_job(call, asked)).job)


async def upload(call: Call, request: web.Request) -> web.Response:
    async def only_file() -> AsyncIterator[bytes]:
        count = 0
        async for _, _, content in exchange.form(request):
            count += 1
            if count > 1:
                break
            async for data in content:
                yield data
        if count != 1:
            raise InvalidArgumentError("the form must hold one file; send several as a tar archive")

    scope = Scope(job_id=job_id(request), input=utf8(request.query.get("input", "dataset")))
    is_form = request.content_type == "multipart/form-data"
    if not request.body_exists:
        raise InvalidArgumentError("the request has no body; send the file with `curl -T FILE`")
    content = only_file() if is_form else exchange.body(request)
    await archives.store_input(call, scope, content, is_archive=flag(request, "unpack"))
    return await get_job(call, request)


async def read_log(call: Call, request: web.Request) -> web.StreamResponse:
    attempt = number(request, "attempt")
    lines = LogLines(job_id(request)) if flag(request, "json") else None
    stream = Stream(request, "application/x-ndjson" if lines else "text/plain; charset=utf-8")
    asked = api.ReadLogRequest(
        job_id=job_id(request),
        attempt=attempt or 0,
        single_attempt=bool(attempt),
        follow=flag(request, "follow"),
        tail_lines=number(request, "tail"),
        rank=number(request, "rank") or 0,
    )

    has_marks = flag(request, "marks")
    in_line = False

    async def send(part: api.ReadLogResponse) -> None:
        nonlocal in_line
        data = lines.encode(LogPart.of(part)).encode() if lines else part.data
        if has_marks and not data:
            data = b"\n" * in_line + f"[gpuq] {LogPart.of(part).mark(asked.rank)}\n".encode()
        in_line = not data.endswith(b"\n")
        await stream.send(data)

    await logs.read_log(call, asked, send)
    return await stream.end()


async def artifact(call: Call, request: web.Request) -> web.StreamResponse:
    which = f"-checkpoint-{chosen}" if (chosen := number(request, "checkpoint")) else ""
    stream = Stream(request, "application/gzip", f"job-{job_id(request)}{which}.tar.gz")
    asked = api.ReceiveOutputRequest(
        job_id=job_id(request),
        checkpoint=chosen or 0,
        code=flag(request, "code"),
    )
    await archives.stream_output(call, asked, stream.send, gzip=True)
    return await stream.end()


async def list_workers(call: Call, request: web.Request) -> web.Response:
    target, token = (utf8(request.query.get(name, "")) for name in ("on", "page_token"))
    page = await fleet.list_workers(call, ListWorkersRequest(target=target, page_token=token))
    return _page(request, [Worker.of(worker) for worker in page.workers], page.next_page_token)


def _job(job: pb.Job) -> web.Response:
    return web.json_response(to_json(Job.of(job)))


def _page(request: web.Request, found: list[Job] | list[Worker], token: str) -> web.Response:
    link = f'<{request.rel_url.update_query(page_token=token)}>; rel="next"'
    return web.json_response(to_json(found), headers={"Link": link} if token else {})


def _as(rpc: str) -> Roles:
    return (jobs.ROUTES | fleet.ROUTES)[rpc][0]


_PAGING = ("limit", "page_token", "newest_first", "with_specs")
ROUTES = [
    Route("POST", "/jobs", _as("SubmitJob"), submit, takes_body=True),
    Route("GET", "/jobs", _as("ListJobs"), list_jobs, (*FILTERS, *_PAGING)),
    Route("GET", "/jobs/{id}", _as("GetJob"), get_job),
    Route("DELETE", "/jobs/{id}", _as("CancelJob"), cancel),
    # `curl -T` sends PUT.
    *(
        Route(method, "/jobs/{id}/upload", _as("SendInput"), upload, ("input", "unpack"), True)
        for method in ("POST", "PUT")
    ),
    Route(
        "GET",
        "/jobs/{id}/logs",
        _as("ReadLog"),
        read_log,
        ("follow", "attempt", "tail", "json", "rank", "marks"),
    ),
    Route("GET", "/jobs/{id}/artifact", _as("ReceiveOutput"), artifact, ("checkpoint", "code")),
    Route("POST", "/jobs/{id}/rerun", _as("RerunJob"), rerun, takes_body=True),
    Route("POST", "/jobs/{id}/retry", _as("RetryJobs"), retry, ("fresh", "checkpoint")),
    Route(
        "POST", "/jobs/{id}/approve", _as("ReviewJob"), partial(review, approve=True), ("attempt",)
    ),
    Route(
        "POST", "/jobs/{id}/reject", _as("ReviewJob"), partial(review, approve=False), ("attempt",)
    ),
    Route("GET", "/series", _as("GetSeries"), results.series, (*FILTERS, "metric", "csv")),
    Route("GET", "/usage", _as("GetUsage"), results.usage, (*FILTERS, "since", "by")),
    Route("GET", "/workers", _as("ListWorkers"), list_workers, ("on", "page_token")),
]
