"""Carries out a request to move to another release: download, trial start, and handover."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from gpuq_host import in_place
from gpuq_host.commands import run_command
from gpuq_sdk.errors import GpuqError, StateError
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1.fleet_pb2 import Upgrade
from gpuq_sdk.v1.handover_pb2 import Handover
from gpuq_worker import handover
from gpuq_worker.node import releases

log = logging.getLogger(__name__)

TRIAL_SECONDS = 120
POLL_SECONDS = 0.05


class Upgradable(Protocol):
    """What an upgrade needs of the agent."""

    def prepare_handover(self, *, with_jobs: bool) -> str: ...
    def call_off_handover(self) -> None: ...
    def handover_state(self) -> Handover: ...


class Upgrader:
    """Takes requests from the coordinator and from the node's owner, and tries each one once."""

    def __init__(
        self,
        agent: Upgradable,
        folder: Path,
        connection: Connection,
        variables: Mapping[str, str],
        on_change: Callable[[], None],
    ) -> None:
        """`variables` are the worker's settings, for the next release."""
        self._agent, self._folder, self._connection = agent, folder, connection
        self._variables, self._on_change = variables, on_change
        self.progress = Upgrade()
        self._requests: asyncio.Queue[tuple[str, list[str]]] = asyncio.Queue()
        self._seen = {""}

    def resume(self, earlier: Upgrade) -> None:
        """Takes over the request that has brought this process here, or has brought it back."""
        self._seen.add(earlier.request_id)
        if earlier.failed:
            self.progress.CopyFrom(earlier)

    def request(self, request_id: str, command: list[str]) -> None:
        """With an empty `command`, the release is the coordinator's."""
        if request_id not in self._seen:
            self._seen.add(request_id)
            self._requests.put_nowait((request_id, command))

    def look_for_owners_request(self) -> None:
        file = self._folder / in_place.REQUEST
        with suppress(OSError):
            request = json.loads(file.read_text())
            file.unlink()
            self.request(request["id"], request["command"])

    async def run(self) -> None:
        while True:
            request_id, command = await self._requests.get()
            self.progress = Upgrade(request_id=request_id)
            try:
                await self._upgrade(command)
            except Exception as error:  # Even a bug here must not end the job.
                is_bug = not isinstance(error, GpuqError | OSError)
                log.warning("the upgrade has failed: %s", error, exc_info=is_bug)
                self._agent.call_off_handover()
                self.progress.failed = True
                self._tell(str(error) or "the new release took too long to start")

    async def _upgrade(self, command: list[str]) -> None:
        if not command:
            self._tell("downloading the new release")
            command = await asyncio.to_thread(releases.download, self._connection)
        self._tell("trying the new release")
        release = await self._try(command)
        while obstacle := self._agent.prepare_handover(with_jobs=handover.takes_jobs(release)):
            self._tell(f"waiting for {obstacle}")
            await asyncio.sleep(POLL_SECONDS)
        # Nothing is awaited from here on, so the state cannot change.
        state = self._agent.handover_state()
        state.upgrade.request_id = self.progress.request_id
        state.fallback[:] = in_place.WORKER
        log.info("moving to release %s", release)
        try:
            handover.send(state, command, self._variables, self._folder)
        finally:
            for descriptor in state.attempt.cache_locks:
                os.close(descriptor)

    async def _try(self, command: list[str]) -> str:
        """Checks that the release takes this worker's flags and reaches the cluster."""
        async with asyncio.timeout(TRIAL_SECONDS):
            trial = [*command, *sys.argv[1:], "--trial"]
            done = await run_command(trial, env={**os.environ, **self._variables})
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            raise StateError(f"the new release does not start on this node: {why}")
        return done.stdout.strip()

    def _tell(self, message: str) -> None:
        if message != self.progress.message:
            self.progress.message = message
            self._on_change()
