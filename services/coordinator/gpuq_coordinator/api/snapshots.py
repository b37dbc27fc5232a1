"""SnapshotService."""

import re
import secrets
from collections.abc import Sequence

from gpuq_coordinator.api.gate import ANYONE, Call, Routes
from gpuq_coordinator.rules import uploads
from gpuq_coordinator.rules.state import State
from gpuq_coordinator.storage.collector import Download
from gpuq_coordinator.storage.store import PROBE
from gpuq_sdk.contract import MANIFEST, MAX_SIGNED
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER

_NAME = re.compile(rf"[0-9a-f]{{64}}|{MANIFEST}")
_KEY = re.compile(rf"[0-9a-f]{{16}}/({_NAME.pattern})")


async def begin_upload(call: Call, request: api.BeginUploadRequest) -> api.BeginUploadResponse:
    _check_scope(call, request.scope)
    store = call.term.store
    opened = await call.term.engine.apply(
        uploads.begin, call.caller, request, secrets.token_hex(24)
    )
    response = api.BeginUploadResponse(upload_id=opened.upload.id, parents=opened.upload.parents)
    for donor in opened.upload.donors:
        for name, size in (await store.run(store.sizes, f"{opened.area}/{donor}/")).items():
            if name != MANIFEST and _NAME.fullmatch(name):
                response.leftovers.add(upload_id=donor, hash=bytes.fromhex(name), stored_size=size)
    return response


async def sign_upload(call: Call, request: api.SignUploadRequest) -> api.SignUploadResponse:
    _check_scope(call, request.scope)
    _check_names(request.names, _NAME)
    store, upload_id = call.term.store, request.upload_id
    area = await call.term.engine.apply(
        uploads.area_for_upload, call.caller, request.scope, upload_id
    )
    urls = [store.sign("PUT", f"{area}/{upload_id}/{name}") for name in request.names]
    return api.SignUploadResponse(urls=urls, access=store.access)


async def commit_upload(call: Call, request: api.CommitUploadRequest) -> api.CommitUploadResponse:
    _check_scope(call, request.scope)
    await call.term.engine.apply(uploads.commit, call.caller, request)
    return api.CommitUploadResponse()


async def sign_download(call: Call, request: api.SignDownloadRequest) -> api.SignDownloadResponse:
    _check_scope(call, request.scope)
    _check_names(request.keys, _KEY)
    # Another manifest would name chunks that are not this snapshot's, and cannot be guessed.
    if any(
        key.endswith(MANIFEST) and key != f"{request.snapshot_id}/{MANIFEST}"
        for key in request.keys
    ):
        raise PermissionDeniedError("a download can read only its own snapshot's manifest")
    store, collector = call.term.store, call.term.collector
    download_id = _download_id(call, request.download_id)

    def locate(state: State, now: float) -> str:
        # Inside the engine, so that no collection comes between finding it and sparing it.
        download = collector.downloads.get(download_id)
        if download and download.snapshot.id != request.snapshot_id:
            download = None
        if download is None or request.scope.HasField("fence"):
            found = uploads.locate(state, now, call.caller, request.scope, request.snapshot_id)
            download = Download(*found) if found else download
        if download is None:
            raise NotFoundError("that snapshot has been replaced or removed; fetch again")
        collector.spare(download_id, download)
        return download.area

    area = await call.term.engine.apply(locate)
    urls = [store.sign("GET", f"{area}/{key}") for key in request.keys]
    return api.SignDownloadResponse(urls=urls, access=store.access)


async def end_download(call: Call, request: api.EndDownloadRequest) -> api.EndDownloadResponse:
    call.term.collector.downloads.pop(_download_id(call, request.download_id), None)
    return api.EndDownloadResponse()


async def sign_probe(call: Call, request: api.SignProbeRequest) -> api.SignProbeResponse:
    store = call.term.store
    return api.SignProbeResponse(url=store.sign("GET", PROBE), access=store.access)


def _download_id(call: Call, chosen: str) -> str:
    return f"{call.token.name}/{chosen[:64]}"


def _check_scope(call: Call, scope: api.Scope) -> None:
    if scope.HasField("fence") != (call.token.role == ROLE_WORKER):
        raise PermissionDeniedError(
            "a worker's token reaches data only through an attempt that it holds, and only a "
            "worker's token can act for an attempt"
        )


def _check_names(names: Sequence[str], pattern: re.Pattern[str]) -> None:
    if len(names) > MAX_SIGNED or not all(map(pattern.fullmatch, names)):
        raise InvalidArgumentError(f"ask for at most {MAX_SIGNED} chunks or manifests at a time")


ROUTES: Routes = {
    "BeginUpload": (ANYONE, begin_upload),
    "SignUpload": (ANYONE, sign_upload),
    "CommitUpload": (ANYONE, commit_upload),
    "SignDownload": (ANYONE, sign_download),
    "EndDownload": (ANYONE, end_download),
    "SignProbe": (ANYONE, sign_probe),
}
