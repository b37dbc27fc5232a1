"""Finds jobs by a selector: the unfinished ones in memory, and the finished ones in etcd."""

from collections.abc import AsyncIterator, Iterator

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.rules.views import describe, privacy, selection
from gpuq_coordinator.rules.views.selection import WIDEST_WINDOW
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Job
from gpuq_sdk.v1.records_pb2 import JobRecord

MAX_PAGE = 1000
MAX_SPEC_BYTES = 8 << 20


async def list_jobs(call: Call, request: api.ListJobsRequest) -> api.ListJobsResponse:
    page = await _page(call, request)
    if request.with_specs:
        jobs = await call.engine.ask(describe.add_specs, list(page.jobs), MAX_SPEC_BYTES)
        token = page.next_page_token if len(jobs) == len(page.jobs) else str(jobs[-1].id)
        page = api.ListJobsResponse(jobs=jobs, next_page_token=token)
    privacy.redact(call.caller, page.jobs)
    return page


async def _page(call: Call, request: api.ListJobsRequest) -> api.ListJobsResponse:
    engine = call.engine
    selector = request.selector
    if request.recently_finished:
        return api.ListJobsResponse(jobs=await engine.ask(selection.recently_finished, selector))
    token = request.page_token or "0"
    if not (token.isascii() and token.isdigit() and len(token) < 20):
        raise InvalidArgumentError("page_token must come from the page before")
    size = min(request.page_size or MAX_PAGE, MAX_PAGE)
    page = list[Job]()
    spans, matches = await engine.ask(selection.resolve, selector)
    for window in _windows(spans, int(token), size, descending=request.newest_first):
        room = size - len(page)
        unfinished = await engine.ask(
            selection.unfinished_in, matches, window, room, descending=request.newest_first
        )
        found = {job.id: job for job in unfinished}
        # Finished jobs are read second, so one that finishes meanwhile is seen twice, not missed.
        if selection.wants_finished(selector):
            found |= {j.id: describe.as_stored(j) async for j in _finished(call, matches, window)}
        page += (found[i] for i in sorted(found, reverse=request.newest_first)[:room])
        if len(page) == size:
            return api.ListJobsResponse(jobs=page, next_page_token=str(page[-1].id))
    return api.ListJobsResponse(jobs=page)


async def finished_ids(call: Call, selector: api.Selector) -> list[int]:
    """The finished jobs that a change would apply to. Filters match only the caller's own jobs."""
    narrowed = selection.for_change(call.caller, selector)
    spans, matches = await call.engine.ask(selection.resolve, narrowed)
    return [job.id for span in spans async for job in _finished(call, matches, span)]


def _windows(spans: list[range], past: int, width: int, *, descending: bool) -> Iterator[range]:
    """Splits the ids beyond `past` into windows of growing width.

    A listing reads by window, since etcd cannot read backwards and a long search must not hold up
    heartbeats.
    """
    for span in reversed(spans) if descending else spans:
        if descending:
            rest = range(span.start, min(span.stop, past or span.stop))
        else:
            rest = range(max(span.start, past + 1), span.stop)
        while rest:
            window, rest = (
                (rest[-width:], rest[:-width]) if descending else (rest[:width], rest[width:])
            )
            yield window
            width = min(2 * width, WIDEST_WINDOW)


async def _finished(call: Call, matches: selection.Match, span: range) -> AsyncIterator[JobRecord]:
    async for job in call.term.database.finished_jobs(span):
        if matches(job):
            yield job
