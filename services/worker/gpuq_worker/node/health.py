"""Watches the GPU, the disk and the way to the store, away from the heartbeats."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import psutil

from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import GpuqError, StateError, UnavailableError
from gpuq_sdk.files import write_private
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.transport.retry import Backoff
from gpuq_sdk.v1.fleet_pb2 import Gpu, Readings, Traffic
from gpuq_sdk.v1.snapshot_service_pb2 import SignProbeRequest
from gpuq_worker.keeper.clock import now
from gpuq_worker.node import gpu as gpus
from gpuq_worker.node.network import default_interface, interface_with, own_address
from gpuq_worker.node.state_folder import DISK_RESERVE, Node

log = logging.getLogger(__name__)

READ_SECONDS = 1.0
# NVML's load is an average over its last sample, so it lags behind our own last job.
LAG_SECONDS = 2.0
PROBE_SECONDS = 60
PROBE_TIMEOUT = 10
PROOF_AGAIN_SECONDS = 30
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
        self._is_in_use = False
        self._cuda_fault = ""
        self._proved_at = 0.0
        self._uuid_file = node.root / "locks" / f"by-uuid-{node.boot_id}"
        """It tells all of the node's workers that CUDA numbers some card differently from NVML."""
        self._interface = ""
        self._announced = self.fault, self.occupied

    @property
    def fault(self) -> str:
        return self._node_fault or self._store_fault

    @property
    def _node_fault(self) -> str:
        return self._reading.fault or self._cuda_fault or self._disk_fault

    @property
    def names_gpus_by_uuid(self) -> bool:
        return self._uuid_file.exists() or self._reading.has_gaps

    @property
    def is_disk_full(self) -> bool:
        return bool(self._disk_fault)

    def set_in_use(self, in_use: bool) -> None:
        """Records whether one of gpuq's own jobs has the GPU."""
        self._is_in_use = in_use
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
        if (traffic := self.traffic()) is not None:
            readings.traffic.CopyFrom(traffic)
        return readings

    def traffic(self) -> Traffic | None:
        counters = self._interface and psutil.net_io_counters(True, nowrap=False).get(
            self._interface
        )
        if not counters:
            return None
        return Traffic(
            sent=counters.bytes_sent,
            received=counters.bytes_recv,
            is_loopback=self._interface == "lo",
            boot_id=self._node.boot_id,
        )

    def _find_interface(self) -> None:
        """Blocks, since the coordinator's name may have to be looked up."""
        with suppress(StateError):
            self._interface = interface_with(own_address(self._connection.join.addresses[0]))
        # The coordinator may be behind a VPN or a proxy, which other traffic does not pass.
        if self._interface != "lo":
            self._interface = default_interface() or self._interface

    async def prove(self, cards: Sequence[Gpu]) -> str:
        """Makes a CUDA context on each of these GPUs, and returns the first fault.

        A fault is left in the node's folder, where the GPU's own worker finds it.
        """
        faults = await asyncio.gather(*map(self._prove, cards))
        if faults:
            self._proved_at = now()
            if not self._is_in_use:  # The proof's own context is no stranger's.
                self._used_until = now()
            await self.check_node()
        return next(filter(None, faults), "")

    async def _prove(self, gpu: Gpu) -> str:
        proof = await asyncio.wrap_future(gpus.in_background(lambda: gpus.prove(gpu)))
        fault = proof.fault and f"{proof.fault}; `gpuq-worker --check` says more"
        if gpu == self._gpu:
            self._cuda_fault = fault
        with suppress(OSError):
            if proof.needs_uuid:
                write_private(self._uuid_file, "")
            if fault:
                write_private(self._fault_file(gpu), fault)
            else:
                self._fault_file(gpu).unlink()
        return fault

    def _fault_file(self, gpu: Gpu) -> Path:
        return self._node.root / "locks" / f"fault-{gpu.uuid}"

    async def watch_node(self) -> None:
        while True:
            await asyncio.sleep(READ_SECONDS)
            await self.check_node()
            is_due = self._cuda_fault and now() > self._proved_at + PROOF_AGAIN_SECONDS
            if is_due and self._gpu is not None and not self._is_in_use:
                await self.prove([self._gpu])

    async def check_node(self) -> str:
        """Reads the GPU and the disk now, and returns what is wrong with them."""
        asked_at = now()
        if (gpu := self._gpu) is not None:
            if self._pending is None or self._pending.done():
                self._pending = gpus.in_background(lambda: gpus.read(gpu))
            reading = asyncio.wrap_future(self._pending)
            await asyncio.wait([reading], timeout=gpus.HANG_SECONDS)
            hung = gpus.Reading(fault="NVML does not answer; check the driver with nvidia-smi")
            self._reading = reading.result() if reading.done() else hung
            with suppress(OSError):
                self._cuda_fault = self._fault_file(gpu).read_text()
            if asked_at > self._used_until + LAG_SECONDS and not self._ignore_occupied:
                self.occupied = self._reading.use
        free = self._node.disk_free()
        full = (
            f"the disk under {self._node.root} is full (less than {format_size(DISK_RESERVE)} free)"
        )
        self._disk_fault = full if free < DISK_RESERVE else ""
        self._announce()
        return self._node_fault

    async def watch_store(self, http: Http) -> None:
        """The probes also keep a connection open for the next download."""
        while True:
            self._doubt.clear()
            fault = await asyncio.to_thread(self._probe, http)
            self._store_fault = self._store_fault if fault is None else fault
            self._announce()
            if fault == "":
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_SECONDS):
                        await self._doubt.wait()
            await asyncio.sleep(0.25)

    def _probe(self, http: Http) -> str | None:
        """Returns the store's fault, "" if it has none, or None if the coordinator gave no URL."""
        if not self._interface:
            self._find_interface()
        try:
            signed = self._connection.call(
                lambda to: to.snapshots.SignProbe, SignProbeRequest(), Backoff(0)
            )
        except GpuqError:
            return None
        try:
            http.get(signed.url, signed.access.ca, 64, timeout=PROBE_TIMEOUT)
        except UnavailableError as error:
            return str(error)
        return ""

    def _announce(self) -> None:
        before, self._announced = self._announced, (self.fault, self.occupied)
        if self.fault != before[0] and (self.fault or before[0] != UNCHECKED):
            log.warning("%s", f"unhealthy: {self.fault}" if self.fault else "healthy again")
        if (self.fault, self.occupied) != before:
            self._on_change()
