"""JobService."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice

from gpuq_coordinator.api import archives, logs
from gpuq_coordinator.api.gate import REVIEWERS, USERS, Call, Routes
from gpuq_coordinator.rules import commands, selection, submit, views
from gpuq_coordinator.rules.state import FINAL, State, Table
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Job

MAX_PAGE = 1000
RECORD_BYTES = 200
# A reason can change although the job's record does not, as when a worker joins.
REFRESH_SECONDS = 2


async def submit_job(call: Call, request: api.SubmitJobRequest) -> api.SubmitJobResponse:
    call.term.upkeep.check_room(
        request.ByteSize()
        + RECORD_BYTES * min(submit.count_of(request), submit.MAX_JOBS_PER_SUBMIT)
    )
    return await call.term.engine.apply(
        submit.submit, call.caller, request, secrets.token_bytes(32)
    )


async def get_job(call: Call, request: api.GetJobRequest) -> api.GetJobResponse:
    job = await call.term.engine.apply(views.describe, request.job_id, with_spec=True)
    return api.GetJobResponse(job=job)


async def list_jobs(call: Call, request: api.ListJobsRequest) -> api.ListJobsResponse:
    engine, selector = call.term.engine, request.selector
    if request.recently_finished:
        return api.ListJobsResponse(jobs=await engine.apply(_recently_finished, selector))
    token = request.page_token or "0"
    if not (token.isascii() and token.isdigit() and len(token) < 20):
        raise InvalidArgumentError("page_token must come from the page before")
    after, size = int(token), min(request.page_size or MAX_PAGE, MAX_PAGE)

    unfinished, spans, matches = await engine.apply(_unfinished_page, selector, after, size)
    found = {job.id: job for job in unfinished}
    # Finished jobs are read second, so one that finishes meanwhile is seen twice, not missed.
    last, finished = unfinished[-1].id if len(unfinished) == size else None, 0
    for span in spans if selection.wants_finished(selector) else ():
        rest = range(max(span.start, after + 1), min(span.stop, last or span.stop))
        if not rest or finished >= size:
            continue
        async for job in call.term.database.finished_jobs(rest):
            if matches(job):
                found[job.id] = views.as_stored(job)
                if (finished := finished + 1) >= size:
                    break
    page = [found[job_id] for job_id in sorted(found)[:size]]
    more = len(page) == size
    return api.ListJobsResponse(jobs=page, next_page_token=str(page[-1].id) if more else "")


def _unfinished_page(
    state: State, now: float, selector: api.Selector, after: int, size: int
) -> tuple[list[Job], list[range], selection.Match]:
    spans = selection.id_ranges(state, selector)
    records = list(islice(selection.unfinished(state, selector, after), size))
    return views.describe_all(state, now, records), spans, selection.matcher(state, selector)


def _recently_finished(state: State, now: float, selector: api.Selector) -> list[Job]:
    ids = sorted(set(state.cluster.recently_finished))
    state.recall(Table.JOBS, ids)
    spans, matches = selection.id_ranges(state, selector), selection.matcher(state, selector)
    records = [state.jobs[i] for i in ids if i in state.jobs and any(i in span for span in spans)]
    return [views.as_stored(job) for job in records if job.state in FINAL and matches(job)]


async def watch_job(
    call: Call,
    request: api.WatchJobRequest,
    send: Callable[[api.WatchJobResponse], Awaitable[None]],
) -> None:
    last = None
    with call.term.watching(request.job_id) as changed:
        while True:
            changed.clear()
            job = await call.term.engine.apply(views.describe, request.job_id)
            if job != last:
                await send(api.WatchJobResponse(job=(last := job)))
            if job.state in FINAL:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await changed.wait()


async def cancel_job(call: Call, request: api.CancelJobRequest) -> api.CancelJobResponse:
    selector = api.Selector(ids=[api.IdRange(first=request.job_id)])
    await cancel_jobs(call, api.CancelJobsRequest(selector=selector))
    return api.CancelJobResponse(job=await call.term.engine.apply(views.describe, request.job_id))


async def cancel_jobs(call: Call, request: api.CancelJobsRequest) -> api.CancelJobsResponse:
    jobs = await call.term.engine.apply(commands.cancel, call.caller, request)
    return api.CancelJobsResponse(jobs=jobs)


async def update_jobs(call: Call, request: api.UpdateJobsRequest) -> api.UpdateJobsResponse:
    return await call.term.engine.apply(commands.update, call.caller, request)


async def retry_jobs(call: Call, request: api.RetryJobsRequest) -> api.RetryJobsResponse:
    ids = await _finished_ids(call, request.selector)
    jobs = await call.term.engine.apply(commands.retry, call.caller, request, ids)
    return api.RetryJobsResponse(jobs=jobs)


async def remove_jobs(call: Call, request: api.RemoveJobsRequest) -> api.RemoveJobsResponse:
    ids = await _finished_ids(call, request.selector)
    jobs = await call.term.engine.apply(commands.remove, call.caller, request, ids)
    return api.RemoveJobsResponse(jobs=jobs)


async def _finished_ids(call: Call, selector: api.Selector) -> list[int]:
    narrowed = selection.for_change(call.caller, selector)
    _, spans, matches = await call.term.engine.apply(_unfinished_page, narrowed, 0, 0)
    database = call.term.database
    return [job.id for span in spans async for job in database.finished_jobs(span) if matches(job)]


async def list_reviews(call: Call, request: api.ListReviewsRequest) -> api.ListReviewsResponse:
    return api.ListReviewsResponse(jobs=await call.term.engine.apply(commands.reviews, call.caller))


async def review_job(call: Call, request: api.ReviewJobRequest) -> api.ReviewJobResponse:
    job = await call.term.engine.apply(
        commands.review, call.caller, request.job_id, request.approve
    )
    return api.ReviewJobResponse(job=job)


ROUTES: Routes = {
    "SubmitJob": (USERS, submit_job),
    "GetJob": (USERS, get_job),
    "ListJobs": (USERS, list_jobs),
    "WatchJob": (USERS, watch_job),
    "CancelJob": (USERS, cancel_job),
    "CancelJobs": (USERS, cancel_jobs),
    "RetryJobs": (USERS, retry_jobs),
    "UpdateJobs": (USERS, update_jobs),
    "RemoveJobs": (USERS, remove_jobs),
    "ListReviews": (REVIEWERS, list_reviews),
    "ReviewJob": (REVIEWERS, review_job),
    "ReadLog": (USERS, logs.read_log),
    "SendInput": (USERS, archives.send_input),
    "ReceiveOutput": (USERS, archives.receive_output),
}
