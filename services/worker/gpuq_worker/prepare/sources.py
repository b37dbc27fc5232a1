"""Brings an input by URL from its own server into a folder of the node's cache."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from gpuq_sdk.contract.units import format_duration, format_size, plural
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.snapshot.manifest import bad_path_in
from gpuq_sdk.transport.web import Web
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.manifest_pb2 import Source
from gpuq_sdk.v1.snapshot_service_pb2 import Location, SignSourceRequest, SignSourceResponse
from gpuq_worker.keeper.clock import now
from gpuq_worker.prepare.ranges import MAX_THREADS, Download, Passing, SourceError
from gpuq_worker.prepare.workspace import Workspace

SIGNED_TOGETHER = 500
REUSE_SECONDS = 600
LOG_SECONDS = 30


def download(
    workspace: Workspace,
    snapshot: Snapshot,
    source: Source,
    folder: Path,
    alive: Callable[[], None],
) -> None:
    if bad_path_in(source) is not None:
        raise DamagedError("its listing has a name that leads outside it")
    downloads, log = workspace.resources.downloads, workspace.log
    total = format_size(snapshot.bytes)
    began = logged_at = now()

    def tick() -> None:
        nonlocal logged_at
        alive()
        text = f"fetching {snapshot.source}: {format_size(files.present)} of {total}"
        text += f"; waiting, since {files.trouble}" if files.trouble else ""
        workspace.progress[snapshot.id] = text
        if now() - logged_at > LOG_SECONDS:
            logged_at = now()
            log.say(text)

    log.say(f"fetching {snapshot.source}: {plural(snapshot.files, 'file')}, {total}")
    turn = partial(downloads.wait_for_attempts, workspace.check, snapshot.digest)
    with (
        closing(_Locator(workspace, snapshot, source)) as locator,
        Web(locator.ask(0, 0).reach, MAX_THREADS) as web,
        nullcontext() if workspace.is_ahead else downloads.for_attempt(),
    ):
        files = Download(source, folder, web, locator.locate)
        try:
            files.run(tick, turn if workspace.is_ahead else lambda: None)
        except SourceError as error:
            error.args = (f"{snapshot.source}: {error}",)
            raise
        finally:
            workspace.progress.pop(snapshot.id, None)
            workspace.downloaded.append(files.downloaded)
    log.say(f"fetched {snapshot.source} in {format_duration(now() - began)}")


class _Locator:
    """Has a bucket's URLs signed in batches, each before it is needed."""

    def __init__(self, workspace: Workspace, snapshot: Snapshot, source: Source) -> None:
        self._workspace, self._snapshot = workspace, snapshot
        self._size = SIGNED_TOGETHER if source.endpoint else 1
        self._batches: dict[int, tuple[float, Future[SignSourceResponse]]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="sign")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def ask(self, first: int, count: int) -> SignSourceResponse:
        request = SignSourceRequest(
            scope=self._workspace.scope, snapshot_id=self._snapshot.id, first=first, count=count
        )
        answer: SignSourceResponse = self._workspace.remote.call(
            lambda to: to.snapshots.SignSource, request
        )
        return answer

    def locate(self, index: int, *, anew: bool) -> Location:
        number, place = divmod(index, self._size)
        with self._lock:
            batch = self._batch(number, 1 if anew else REUSE_SECONDS)
            if self._size > 1 and (number + 1) * self._size < self._snapshot.files:
                self._batch(number + 1, REUSE_SECONDS)
            self._batches.pop(number - 4, None)
        if trouble := batch.result().trouble:
            self._batches.pop(number, None)
            raise Passing(trouble)
        return batch.result().files[place]

    def _batch(self, number: int, oldest: float) -> Future[SignSourceResponse]:
        found = self._batches.get(number)
        if found is None or now() - found[0] > oldest:
            found = now(), self._threads.submit(self.ask, number * self._size, self._size)
            self._batches[number] = found
        return found[1]
