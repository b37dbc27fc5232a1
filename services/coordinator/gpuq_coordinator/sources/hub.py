"""Repositories of the Hugging Face hub. The coordinator's HF_ENDPOINT can name a mirror."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.hf_api import DatasetInfo, ModelInfo
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from gpuq_coordinator.rules.views.secrets import Account
from gpuq_coordinator.sources import links
from gpuq_coordinator.sources.access import TRIES, AwayError, Limits
from gpuq_sdk.contract.sources import OnHub
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import (
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    PermissionDeniedError,
    StateError,
)
from gpuq_sdk.transport.web import MAX_REDIRECTS, PASSING_STATUSES, Web, whole_size
from gpuq_sdk.v1.manifest_pb2 import Manifest, Source, SourceFile
from gpuq_sdk.v1.snapshot_service_pb2 import Location, Reach

# The library would otherwise tell the hub which packages and tools it finds on this machine.
constants.HF_HUB_DISABLE_TELEMETRY = True

# The hub itself serves only files of up to 10 MB, and redirects to signed URLs for the others.
MAX_RELAYED = 32 * MIB
_STORE_TOKEN = "store a token that may read it with `gpuqctl secret set HF_TOKEN`"


class Repository:
    """The user's token goes to the hub alone."""

    REACH = Reach(is_unlimited=True)
    """No user chooses the hub's address."""

    def __init__(self, account: Account, place: OnHub) -> None:
        self._user, self._place = account.user, place
        self._token = account.secrets.get("HF_TOKEN", "").strip()
        self._web = Web(self.REACH, tries=TRIES)
        if not (self._token.isascii() and self._token.isprintable()):
            raise InvalidArgumentError(f"the stored HF_TOKEN is malformed; {_STORE_TOKEN}")

    def close(self) -> None:
        self._web.clear()

    def pin(self, url: str, limits: Limits) -> Manifest:
        info = self._describe()
        owner = self._user if info.gated or info.private else ""
        source = Source(url=url, revision=info.sha or "", owner=owner)
        chosen = list(
            filter_repo_objects(
                info.siblings or (),
                allow_patterns=list(self._place.include) or None,
                key=lambda each: each.rfilename,
            )
        )
        limits.check(len(chosen))
        if not (chosen and source.revision):
            raise NotFoundError(
                "it has no such file; check ?include=, which takes a glob like *.json"
            )
        unmeasured = []
        for each in sorted(chosen, key=lambda each: each.rfilename):
            file = source.files.add(path=each.rfilename, size=each.size)
            if each.lfs:
                file.sha256 = each.lfs.sha256
            else:
                file.git_id = each.blob_id or ""
            if each.size is None:  # Some mirrors list only names.
                unmeasured.append(file)

        def measure(file: SourceFile) -> int:
            limits.check()
            found = self.locate(source, file.path)
            size = (
                whole_size(links.probe(self._web, found.url)) if found.url else len(found.content)
            )
            if size is None:
                raise StateError(
                    f"the hub does not tell the size of {file.path}; check HF_ENDPOINT"
                )
            return size

        # Anyone may list a gated repository and read its card, so only a download of its largest file
        # shows whether this user may read it.
        self.locate(source, max(source.files, key=lambda file: file.size).path)
        with ThreadPoolExecutor(8) as threads:
            for file, size in zip(unmeasured, list(threads.map(measure, unmeasured)), strict=True):
                file.size = size
        return Manifest(source=source)

    def locate(self, source: Source, path: str) -> Location:
        place = self._place
        url = hf_hub_url(place.name, path, repo_type=place.kind, revision=source.revision)
        if not source.owner:
            return Location(url=url)
        hub = urlsplit(url)[:2]
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        for _ in range(MAX_REDIRECTS):
            with self._web.urlopen("GET", url, headers=headers, preload_content=False) as response:
                if response.status in (401, 403):
                    raise self._gated()
                if not (target := response.get_redirect_location()):
                    links.check(response)
                    if len(content := response.read(MAX_RELAYED + 1)) > MAX_RELAYED:
                        raise LimitError(
                            f"the hub gives no signed URL for {path}; check HF_ENDPOINT"
                        )
                    return Location(content=content)
            if urlsplit(url := urljoin(url, target))[:2] != hub:
                return Location(url=url)
        raise StateError("the hub redirects without end; check HF_ENDPOINT")

    def _describe(self) -> ModelInfo | DatasetInfo:
        place = self._place
        # With None, the library would take the token of whoever runs the coordinator.
        api = HfApi(token=self._token or False, user_agent="gpuq")
        ask = api.dataset_info if place.kind == "dataset" else api.model_info
        try:
            return ask(place.name, revision=place.revision, files_metadata=True, timeout=30)
        except errors.GatedRepoError:
            raise self._gated() from None
        except errors.RevisionNotFoundError:
            raise NotFoundError(f"it has no revision {place.revision[:60]}; check that") from None
        except errors.HFValidationError:
            raise InvalidArgumentError("it is no repository's name; write hf://ORG/MODEL") from None
        except Exception as error:  # The library's HTTP client differs between its releases.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status is None or status in PASSING_STATUSES:
                why = status or type(error).__name__
                raise AwayError(f"the hub does not answer ({why}); try again later") from None
            raise NotFoundError(
                f"the hub has no such {place.kind} ({status}); check any @REVISION, and the name, "
                f"which for a dataset begins with datasets/. If it is private, {_STORE_TOKEN}"
            ) from None

    def _gated(self) -> PermissionDeniedError:
        return PermissionDeniedError(
            f"it is gated; accept its terms on its page of the hub, and {_STORE_TOKEN}"
        )
