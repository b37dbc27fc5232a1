"""Brings inputs into the node's cache: for a job that starts, and ahead of time for the next one."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from gpuq_host.logs import add_fields
from gpuq_sdk.contract import AHEAD
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.restore import restore
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_sdk.v1.worker_service_pb2 import Fence, NextJob
from gpuq_worker.node.cache import INPUT, Cache
from gpuq_worker.resources import Resources
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

# A prefetch may take only this share of the free disk, to leave room for the running job.
MAX_SHARE_OF_FREE_DISK = 0.25


def fetch(cache: Cache, remote: Remote, scope: Scope, snapshot: Snapshot, uses: ExitStack) -> Path:
    """The input's file or folder, which stays in the cache until `uses` closes. It blocks."""

    def download(folder: Path, alive: Callable[[], None]) -> None:
        reader = Reader(snapshot, remote.download(scope, snapshot.id))
        restore(reader, folder, advance=lambda count: alive(), resume=any(folder.iterdir()))
        if reader.manifest.single_file:
            folder.with_name("file").write_bytes(reader.entries[0].path)

    folder = cache.get(INPUT + snapshot.digest.hex(), snapshot.bytes, download, remote.check, uses)
    single = folder.with_name("file")
    return folder / os.fsdecode(single.read_bytes()) if single.exists() else folder


class Prefetcher:
    """Fetches the inputs of the worker's next job. A failure here never fails that job."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._wanted = resources, NextJob()
        self._remote: Remote | None = None
        self._changed = asyncio.Event()

    def want(self, job: NextJob) -> None:
        """Switches to another job. What was fetched for the previous one stays in the cache."""
        if job.job_id != self._wanted.job_id:
            self._wanted = job
            self._changed.set()
            if self._remote is not None:
                self._remote.stop.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            size = sum(snapshot.bytes for snapshot in self._wanted.inputs)
            if (
                self._wanted.job_id
                and size <= MAX_SHARE_OF_FREE_DISK * self._resources.node.disk_free()
            ):
                with ExitStack() as uses:
                    self._remote = self._resources.remote()
                    await blocking(self._fetch, self._wanted, self._remote, uses)
                    await self._changed.wait()

    def _fetch(self, job: NextJob, remote: Remote, uses: ExitStack) -> None:
        add_fields(job=job.job_id)
        scope = Scope(fence=Fence(job_id=job.job_id, generation=AHEAD))
        try:
            with remote:
                for snapshot in job.inputs:
                    fetch(self._resources.cache, remote, scope, snapshot, uses)
            log.info("fetched the inputs of job %d ahead", job.job_id)
        except (GpuqError, OSError) as error:
            # The job's own attempt meets any lasting fault again, and reports it.
            log.info("the inputs of job %d were not fetched ahead: %s", job.job_id, error)
        except Exception:
            log.exception("fetching ahead for job %d failed inside the worker", job.job_id)
