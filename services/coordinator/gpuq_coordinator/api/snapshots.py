"""The handlers of SnapshotService, which sign the URLs of uploads and downloads."""

import re
import secrets
from collections.abc import Sequence

from gpuq_coordinator.api.gate import ANYONE, Call, Routes
from gpuq_coordinator.etcd import migrate
from gpuq_coordinator.rules.events.data import downloads, uploads
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.store.bucket import PROBE, Store
from gpuq_sdk.contract.limits import MANIFEST, MAX_SIGNED
from gpuq_sdk.errors import DamagedError, InvalidArgumentError, PermissionDeniedError, StateError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER
from gpuq_sdk.v1.job_pb2 import Snapshot

_NAME = re.compile(rf"[0-9a-f]{{64}}|{MANIFEST}")
_KEY = re.compile(rf"[0-9a-f]{{16}}/({_NAME.pattern})")


async def begin_upload(call: Call, request: api.BeginUploadRequest) -> api.BeginUploadResponse:
    _check_scope(call, request.scope)
    store = call.term.store
    opened = await open_upload(call, request)
    parents = [*opened.upload.parents]
    if parents and request.scope.HasField("fence"):
        parents = await store.run(_whole_ones, store, opened.area, parents)
    response = api.BeginUploadResponse(upload_id=opened.upload.id, parents=parents)
    for donor in opened.upload.donors:
        for name, size in (await store.run(store.sizes, f"{opened.area}/{donor}/")).items():
            if name != MANIFEST and _NAME.fullmatch(name):
                response.leftovers.add(upload_id=donor, hash=bytes.fromhex(name), stored_size=size)
    return response


async def open_upload(call: Call, request: api.BeginUploadRequest) -> uploads.Opened:
    entropy = (snapshots.upload_mark(call.engine.state) + secrets.token_hex(24))[:48]
    return await call.engine.apply(uploads.on_begin_upload, call.caller, request, entropy)


def _whole_ones(store: Store, area: str, parents: list[Snapshot]) -> list[Snapshot]:
    """Returns the parents that still have all their chunks, and so are safe to build on."""
    keys = store.sizes(f"{area}/")

    def is_whole(parent: Snapshot) -> bool:
        try:
            stored = store.get(f"{area}/{parent.id}/{MANIFEST}")
            chunks = manifests.decode(stored, parent.manifest_hash).chunks
        except (DamagedError, StateError):
            return False
        return all(manifests.key_of(chunk) in keys for chunk in chunks)

    return [parent for parent in parents if is_whole(parent)]


async def sign_upload(call: Call, request: api.SignUploadRequest) -> api.SignUploadResponse:
    _check_scope(call, request.scope)
    _check_names(request.names, _NAME)
    upload_id = request.upload_id
    area = await call.engine.apply(
        uploads.on_upload_progress, call.caller, request.scope, upload_id
    )
    urls = [call.term.store.sign("PUT", f"{area}/{upload_id}/{name}") for name in request.names]
    return api.SignUploadResponse(urls=urls, access=call.term.store.access)


async def commit_upload(call: Call, request: api.CommitUploadRequest) -> api.CommitUploadResponse:
    _check_scope(call, request.scope)
    if request.snapshot.source:  # A forged listing could put wrong files into the nodes' caches.
        raise InvalidArgumentError("only the coordinator lists a URL; give it in the job's spec")
    migrate.commit(request)
    await call.engine.apply(uploads.on_commit_upload, call.caller, request)
    return api.CommitUploadResponse()


async def sign_download(call: Call, request: api.SignDownloadRequest) -> api.SignDownloadResponse:
    _check_scope(call, request.scope)
    _check_names(request.keys, _KEY)
    # Chunks' keys cannot be guessed, but another snapshot's manifest would give them away.
    own_manifest = f"{request.snapshot_id}/{MANIFEST}"
    if any(key.endswith(MANIFEST) and key != own_manifest for key in request.keys):
        raise PermissionDeniedError("a download can read only its own snapshot's manifest")
    download_id = download_id_of(call, request.download_id)
    area = await call.engine.apply(
        downloads.on_sign_download, call.caller, request.scope, request.snapshot_id, download_id
    )
    urls = [call.term.store.sign("GET", f"{area}/{key}") for key in request.keys]
    return api.SignDownloadResponse(urls=urls, access=call.term.store.access)


async def end_download(call: Call, request: api.EndDownloadRequest) -> api.EndDownloadResponse:
    call.engine.post(downloads.on_download_end, download_id_of(call, request.download_id))
    return api.EndDownloadResponse()


async def sign_probe(call: Call, request: api.SignProbeRequest) -> api.SignProbeResponse:
    store = call.term.store
    return api.SignProbeResponse(
        url=store.sign("GET", PROBE), access=store.access, obstacle=store.obstacle
    )


def download_id_of(call: Call, chosen: str) -> str:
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
