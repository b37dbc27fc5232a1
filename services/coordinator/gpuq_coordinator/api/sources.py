"""Pins a submit's URLs, and tells workers where their files are."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache

from gpuq_coordinator.api import snapshots
from gpuq_coordinator.api.gate import WORKERS, Call, Routes
from gpuq_coordinator.rules.events import submit
from gpuq_coordinator.rules.events.data import downloads, uploads
from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.views import secrets
from gpuq_coordinator.sources import pins
from gpuq_coordinator.sources.access import AwayError, in_thread
from gpuq_coordinator.store.bucket import Store
from gpuq_sdk.contract.limits import MANIFEST, MAX_SIGNED
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest, SubmitJobResponse
from gpuq_sdk.v1.manifest_pb2 import Manifest


async def submit_pinned(
    call: Call,
    user: str,
    request: SubmitJobRequest,
    make_jobs: Callable[[], Awaitable[SubmitJobResponse]],
) -> SubmitJobResponse:
    """A URL that cannot be read, or an export that cannot be written, makes no job.

    The jobs await each listing like an upload. If the leader dies first, the repeated request sends it.
    A repeat asks the user's servers nothing else, since its own job may have changed what they hold.
    """
    spec = request.spec
    urls = {each.name: each.url for each in spec.inputs if each.url}
    if not (urls or spec.export):
        return await make_jobs()
    specs.check_urls(spec)
    account = await call.engine.ask(secrets.account_of, user)
    pinned: dict[str, Manifest] = {}
    if not await call.engine.ask(submit.is_repeat, call.caller, request):
        if spec.export and "{" not in spec.export.split("/")[2]:
            await in_thread("pin", user, pins.check_export, account, spec.export)
        listings = (in_thread("pin", user, pins.pin, account, url) for url in urls.values())
        pinned = dict(zip(urls, await asyncio.gather(*listings), strict=True))
    response = await make_jobs()
    store = call.term.store
    for name, url in urls.items():
        if name not in response.awaited_inputs:
            continue
        manifest = pinned.get(name) or await in_thread("pin", user, pins.pin, account, url)
        scope = api.Scope(job_id=response.jobs[0].id, input=name)
        opened = await snapshots.open_upload(call, api.BeginUploadRequest(scope=scope))
        stored, snapshot = await in_thread(
            "pin", user, manifests.encode, manifest, opened.upload.id
        )
        await store.run(store.put, f"{opened.area}/{snapshot.id}/{MANIFEST}", stored)
        commit = api.CommitUploadRequest(scope=scope, upload_id=snapshot.id, snapshot=snapshot)
        await call.engine.apply(uploads.on_commit_upload, call.caller, commit)
        response.awaited_inputs.remove(name)
    return await call.engine.ask(submit.refreshed, response)


async def sign_source(call: Call, request: api.SignSourceRequest) -> api.SignSourceResponse:
    if request.count > MAX_SIGNED:
        raise InvalidArgumentError(f"ask for at most {MAX_SIGNED} files at a time")
    key, manifest_hash, account = await call.engine.apply(
        downloads.on_sign_source, call.caller, request.scope.fence, request.snapshot_id
    )
    store = call.term.store
    manifest = await store.run(_listing, store, key, manifest_hash)
    try:
        return await in_thread(
            "locate", account.user, pins.locate, account, manifest, request.first, request.count
        )
    except AwayError as error:
        return api.SignSourceResponse(trouble=str(error))


@lru_cache(maxsize=4)
def _listing(store: Store, key: str, manifest_hash: bytes) -> Manifest:
    return manifests.decode(store.get(key), manifest_hash)


ROUTES: Routes = {"SignSource": (WORKERS, sign_source)}
