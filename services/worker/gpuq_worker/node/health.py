"""Watches the GPU, the disk and the way to the store, away from the heartbeats."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import GpuqError, UnavailableError
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.transport.retry import Backoff
from gpuq_sdk.v1.fleet_pb2 import Gpu, Readings
from gpuq_sdk.v1.snapshot_service_pb2 import SignProbeRequest
from gpuq_worker.keeper.clock import now
from gpuq_worker.node import gpu as gpus
from gpuq_worker.node.state_folder import DISK_RESERVE, Node

log = logging.getLogger(__name__)

READ_SECONDS = 1.0
# NVML's load is an average over its last sample, so it lags behind our own last job.
LAG_SECONDS = 2.0
PROBE_SECONDS = 60
UNCHECKED = "has not reached the store yet"


class Health:
    """Knows whether this worker is fit for a job. A driver that hangs is a fault, and blocks nothing."""

    def __init__(
        self,
        node: Node,
        gpu: Gpu | None,
        connection: Connection,
        on_change: Callable[[], None],
        ignore_occupied: bool,
    ) -> None:
        self._node, self._gpu, self._connection, self._on_change = node, gpu, connection, on_change
        self._ignore_occupied, self.occupied = ignore_occupied, ""
        self._reading = gpus.Reading()
        self._pending: Future[gpus.Reading] | None = None
        self._store_fault, self._disk_fault = UNCHECKED, ""
        self._doubt = asyncio.Event()
        self._used_until = 0.0

    @property
    def fault(self) -> str:
        return self._reading.fault or self._disk_fault or self._store_fault

    @property
    def is_disk_full(self) -> bool:
        return bool(self._disk_fault)

    def set_in_use(self, in_use: bool) -> None:
        """Records whether one of gpuq's own jobs has the GPU."""
        self._used_until = float("inf") if in_use else min(self._used_until, now())
        if in_use:
            self.occupied = ""

    def doubt_store(self) -> None:
        self._doubt.set()

    def readings(self) -> Readings:
        readings = Readings(
            utilization=self._reading.utilization,
            memory_used_bytes=self._reading.memory_used,
            temperature=self._reading.temperature,
            disk_free_bytes=self._node.disk_free(),
            uptime_seconds=int(time.clock_gettime(time.CLOCK_BOOTTIME)),
        )
        with suppress(OSError):
            readings.shm_free_bytes = shutil.disk_usage("/dev/shm").free
        return readings

    async def watch_node(self) -> None:
        while True:
            await asyncio.sleep(READ_SECONDS)
            await self.check_node()

    async def check_node(self) -> str:
        """Reads the GPU and the disk now, and returns what is wrong with them."""
        before, asked_at = (self.fault, self.occupied), now()
        if (gpu := self._gpu) is not None:
            if self._pending is None or self._pending.done():
                self._pending = gpus.in_background(lambda: gpus.read(gpu))
            reading = asyncio.wrap_future(self._pending)
            await asyncio.wait([reading], timeout=gpus.HANG_SECONDS)
            hung = gpus.Reading(fault="NVML does not answer; check the driver with nvidia-smi")
            self._reading = reading.result() if reading.done() else hung
            if asked_at > self._used_until + LAG_SECONDS and not self._ignore_occupied:
                self.occupied = self._reading.use
        free = self._node.disk_free()
        full = (
            f"the disk under {self._node.root} is full (less than {format_size(DISK_RESERVE)} free)"
        )
        self._disk_fault = full if free < DISK_RESERVE else ""
        self._announce(before)
        return self._reading.fault or self._disk_fault

    async def watch_store(self) -> None:
        http = Http(self._connection.join.store_address, timeout=10)
        while True:
            before = self.fault, self.occupied
            self._doubt.clear()
            fault = await asyncio.to_thread(self._probe, http)
            self._store_fault = self._store_fault if fault is None else fault
            self._announce(before)
            if fault == "":
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_SECONDS):
                        await self._doubt.wait()
            await asyncio.sleep(0.25)

    def _probe(self, http: Http) -> str | None:
        """Returns the store's fault, "" if it has none, or None if the coordinator gave no URL."""
        try:
            signed = self._connection.call(
                lambda to: to.snapshots.SignProbe, SignProbeRequest(), Backoff(0)
            )
        except GpuqError:
            return None
        try:
            http.get(signed.url, signed.access.ca, 64)
        except UnavailableError as error:
            return str(error)
        return ""

    def _announce(self, before: tuple[str, str]) -> None:
        if self.fault != before[0] and (self.fault or before[0] != UNCHECKED):
            log.warning("%s", f"unhealthy: {self.fault}" if self.fault else "healthy again")
        if (self.fault, self.occupied) != before:
            self._on_change()
