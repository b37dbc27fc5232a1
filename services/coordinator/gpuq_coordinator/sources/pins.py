"""Pins a URL of any kind, and says where its files are."""

from contextlib import closing
from typing import TYPE_CHECKING

from gpuq_coordinator.rules.views.secrets import Account
from gpuq_coordinator.sources import links
from gpuq_coordinator.sources.access import TRIES, Limits, about
from gpuq_coordinator.sources.buckets import Bucket
from gpuq_sdk.contract import sources
from gpuq_sdk.contract.sources import InBucket, OnHub, OnWeb
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.transport.web import Web
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_sdk.v1.snapshot_service_pb2 import SignSourceResponse

if TYPE_CHECKING:
    from gpuq_coordinator.sources.hub import Repository


def pin(account: Account, url: str) -> Manifest:
    place = sources.parse(url)
    with about(url):
        match place:
            case InBucket():
                with closing(Bucket(account, place)) as bucket:
                    manifest = bucket.pin(url, Limits())
            case OnHub():
                with closing(_repository(account, place)) as repository:
                    manifest = repository.pin(url, Limits())
            case OnWeb():
                with Web(account.reach, tries=TRIES) as web:
                    manifest = links.pin(web, url, Limits())
        if (path := manifests.bad_path_in(manifest.source)) is not None:
            raise InvalidArgumentError(
                f"it lists {path[:100]!r}, which cannot be a file inside the input; rename that, or "
                "take a part without it"
            )
    manifest.version = manifests.VERSION
    return manifest


def locate(account: Account, manifest: Manifest, first: int, count: int) -> SignSourceResponse:
    source = manifest.source
    paths = [file.path for file in source.files[first : first + count]]
    response = SignSourceResponse(reach=account.reach)
    with about(source.url):
        match place := sources.parse(source.url):
            case InBucket():
                bucket = Bucket(account, place, source)
                for path in paths:
                    response.files.add(url=bucket.sign(None if manifest.single_file else path))
            case OnHub():
                with closing(_repository(account, place)) as repository:
                    # An answer can hold a whole file, so it has only one.
                    response.files.extend(repository.locate(source, path) for path in paths[:1])
                response.reach.CopyFrom(repository.REACH)
            case OnWeb():
                response.files.add(url=source.url)
    return response


def check_export(account: Account, template: str) -> None:
    """A place that differs from job to job is found empty only when its job has completed."""
    url = template.partition("{")[0]
    with about(url), closing(Bucket(account, sources.parse_bucket(url))) as bucket:
        bucket.check_writable()
        if url == template and (path := next(bucket.paths(), None)):
            bucket.refuse_for(path)


def _repository(account: Account, place: OnHub) -> "Repository":
    """The hub's library takes time and memory, so only a coordinator that needs it loads it."""
    from gpuq_coordinator.sources.hub import Repository

    return Repository(account, place)
