"""The handlers of JobService, and the roles that may call each."""

import asyncio
import secrets
from contextlib import suppress
from functools import partial

from gpuq_coordinator.api import (
    archives,
    listing,
    logs,
    receivers,
    results,
    snapshots,
    sources,
    tunnels,
)
from gpuq_coordinator.api.gate import REVIEWERS, USERS, Call, Routes, Send
from gpuq_coordinator.rules.events import commands, rerun, retry, reviews, submit
from gpuq_coordinator.rules.events import secrets as secret_events
from gpuq_coordinator.rules.events.data import downloads
from gpuq_coordinator.rules.model.records import FINAL
from gpuq_coordinator.rules.views import describe, privacy, selection
from gpuq_coordinator.rules.views.secrets import list_secrets
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import EXPORT_STATE_PENDING, JOB_STATE_COMPLETED, Job

RECORD_BYTES = 200
# A watch also polls this often, since a job's reason can change without its record, as when a
# worker joins.
REFRESH_SECONDS = 2


async def submit_job(call: Call, request: api.SubmitJobRequest) -> api.SubmitJobResponse:
    _check_room(call, request)
    make = partial(
        call.engine.apply, submit.on_submit, call.caller, request, secrets.token_bytes(32)
    )
    return await sources.submit_pinned(call, call.caller.name, request, make)


async def rerun_job(call: Call, request: api.RerunJobRequest) -> api.RerunJobResponse:
    _check_room(call, request.changes)
    user = await call.engine.ask(rerun.user_of, call.caller, request.job_id)
    make = partial(call.engine.apply, rerun.on_rerun, call.caller, request, secrets.token_bytes(32))
    made = await sources.submit_pinned(call, user, request.changes, make)
    return api.RerunJobResponse(submitted=made)


def _check_room(call: Call, request: api.SubmitJobRequest) -> None:
    count = min(submit.count_of(request), submit.MAX_JOBS_PER_SUBMIT)
    call.term.quota.check_room(request.ByteSize() + RECORD_BYTES * count)


async def get_job(call: Call, request: api.GetJobRequest) -> api.GetJobResponse:
    if request.download_id:
        download_id = snapshots.download_id_of(call, request.download_id)
        job = await call.engine.apply(
            downloads.on_get_job_to_read, call.caller, request.job_id, download_id
        )
    else:
        job = await call.engine.ask(describe.job_by_id, request.job_id, with_spec=True)
    privacy.redact(call.caller, [job])
    return api.GetJobResponse(job=job)


async def watch_job(
    call: Call, request: api.WatchJobRequest, send: Send[api.WatchJobResponse]
) -> None:
    last = None
    with call.term.watching(request.job_id) as changed:
        while True:
            changed.clear()
            job = await call.engine.ask(describe.job_by_id, request.job_id)
            privacy.redact(call.caller, [job])
            # The bytes are compared, since a metric that is NaN does not equal itself.
            if (seen := job.SerializeToString(deterministic=True)) != last:
                last = seen
                await send(api.WatchJobResponse(job=job))
            if job.state in FINAL and not _is_being_exported(job):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await changed.wait()


def _is_being_exported(job: Job) -> bool:
    return job.state == JOB_STATE_COMPLETED and job.export.state == EXPORT_STATE_PENDING


async def cancel_job(call: Call, request: api.CancelJobRequest) -> api.CancelJobResponse:
    selector = api.Selector(ids=[api.IdRange(first=request.job_id)])
    await cancel_jobs(call, api.CancelJobsRequest(selector=selector))
    job = await call.engine.ask(describe.job_by_id, request.job_id)
    privacy.redact(call.caller, [job])
    return api.CancelJobResponse(job=job)


async def cancel_jobs(call: Call, request: api.CancelJobsRequest) -> api.CancelJobsResponse:
    jobs = await call.engine.apply(commands.on_cancel, call.caller, request)
    return api.CancelJobsResponse(jobs=jobs)


async def update_jobs(call: Call, request: api.UpdateJobsRequest) -> api.UpdateJobsResponse:
    is_for_any_job = commands.is_for_any_job(request)
    ids = await listing.finished_ids(call, request.selector) if is_for_any_job else []
    return await call.engine.apply(commands.on_update, call.caller, request, ids)


async def retry_jobs(call: Call, request: api.RetryJobsRequest) -> api.RetryJobsResponse:
    ids = await listing.finished_ids(call, request.selector)
    jobs = await call.engine.apply(retry.on_retry, call.caller, request, ids)
    privacy.redact(call.caller, jobs)
    return api.RetryJobsResponse(jobs=jobs)


async def remove_jobs(call: Call, request: api.RemoveJobsRequest) -> api.RemoveJobsResponse:
    if request.HasField("older_than_seconds") and selection.is_empty(request.selector):
        request.selector.states.extend(sorted(FINAL))
    if (
        request.repeated
        and not request.checkpoints
        and (gone := await call.engine.ask(selection.removed_already, request.selector))
    ):
        return api.RemoveJobsResponse(jobs=[Job(id=job_id) for job_id in gone])
    ids = await listing.finished_ids(call, request.selector)
    jobs = await call.engine.apply(commands.on_remove, call.caller, request, ids)
    return api.RemoveJobsResponse(jobs=jobs)


async def list_reviews(call: Call, request: api.ListReviewsRequest) -> api.ListReviewsResponse:
    return api.ListReviewsResponse(
        jobs=await call.engine.ask(describe.awaiting_review, call.caller)
    )


async def review_job(call: Call, request: api.ReviewJobRequest) -> api.ReviewJobResponse:
    job = await call.engine.apply(
        reviews.on_review, call.caller, request.job_id, request.approve, request.attempt
    )
    return api.ReviewJobResponse(job=job)


async def set_secret(call: Call, request: api.SetSecretRequest) -> api.SetSecretResponse:
    call.term.quota.check_room(request.ByteSize())
    await call.engine.apply(secret_events.on_set, call.caller, request)
    return api.SetSecretResponse()


async def get_secrets(call: Call, request: api.ListSecretsRequest) -> api.ListSecretsResponse:
    return await call.engine.ask(list_secrets, call.caller)


async def remove_secret(call: Call, request: api.RemoveSecretRequest) -> api.RemoveSecretResponse:
    await call.engine.apply(secret_events.on_remove, call.caller, request.name)
    return api.RemoveSecretResponse()


ROUTES: Routes = {
    **receivers.ROUTES,
    "SetSecret": (USERS, set_secret),
    "ListSecrets": (USERS, get_secrets),
    "RemoveSecret": (USERS, remove_secret),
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
    "OpenTunnel": (USERS, tunnels.open_tunnel),
    "GetSeries": (USERS, results.get_series),
    "GetUsage": (USERS, results.get_usage),
}
