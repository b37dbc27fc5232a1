"""JobService."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gpuq_coordinator.api import archives, listing, logs, snapshots
from gpuq_coordinator.api.gate import REVIEWERS, USERS, Call, Routes
from gpuq_coordinator.rules import commands, outputs, rerun, reviews, submit, views
from gpuq_coordinator.rules.state import FINAL, State
from gpuq_coordinator.storage.downloads import Download
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Job

RECORD_BYTES = 200
# A reason can change although the job's record does not, as when a worker joins.
REFRESH_SECONDS = 2


async def submit_job(call: Call, request: api.SubmitJobRequest) -> api.SubmitJobResponse:
    _check_room(call, request)
    return await call.term.engine.apply(
        submit.submit, call.caller, request, secrets.token_bytes(32)
    )


async def rerun_job(call: Call, request: api.RerunJobRequest) -> api.RerunJobResponse:
    _check_room(call, request.changes)
    made = await call.term.engine.apply(rerun.rerun, call.caller, request, secrets.token_bytes(32))
    return api.RerunJobResponse(submitted=made)


def _check_room(call: Call, request: api.SubmitJobRequest) -> None:
    count = min(submit.count_of(request), submit.MAX_JOBS_PER_SUBMIT)
    call.term.upkeep.check_room(request.ByteSize() + RECORD_BYTES * count)


async def get_job(call: Call, request: api.GetJobRequest) -> api.GetJobResponse:
    def describe(state: State, now: float) -> Job:
        job = views.describe(state, now, request.job_id, with_spec=True)
        # A finished job's snapshots are not replaced, and a sweep can have more than can be pinned.
        if request.download_id and job.state not in FINAL and job.checkpoints:
            named = Download(outputs.job_area(state.job(job.id).area), [*job.checkpoints])
            call.term.collector.downloads.pin(
                snapshots.download_id_of(call, request.download_id), named
            )
        return job

    return api.GetJobResponse(job=await call.term.engine.apply(describe))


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
    ids = await listing.finished_ids(call, request.selector)
    jobs = await call.term.engine.apply(commands.retry, call.caller, request, ids)
    return api.RetryJobsResponse(jobs=jobs)


async def remove_jobs(call: Call, request: api.RemoveJobsRequest) -> api.RemoveJobsResponse:
    if request.repeated and (
        gone := await call.term.engine.apply(commands.removed_already, request.selector)
    ):
        return api.RemoveJobsResponse(jobs=[Job(id=job_id) for job_id in gone])
    ids = await listing.finished_ids(call, request.selector)
    jobs = await call.term.engine.apply(commands.remove, call.caller, request, ids)
    return api.RemoveJobsResponse(jobs=jobs)


async def list_reviews(call: Call, request: api.ListReviewsRequest) -> api.ListReviewsResponse:
    return api.ListReviewsResponse(jobs=await call.term.engine.apply(reviews.waiting, call.caller))


async def review_job(call: Call, request: api.ReviewJobRequest) -> api.ReviewJobResponse:
    job = await call.term.engine.apply(
        reviews.decide, call.caller, request.job_id, request.approve, request.attempt
    )
    return api.ReviewJobResponse(job=job)


ROUTES: Routes = {
    "SubmitJob": (USERS, submit_job),
    "RerunJob": (USERS, rerun_job),
    "GetJob": (USERS, get_job),
    "ListJobs": (USERS, listing.list_jobs),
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
