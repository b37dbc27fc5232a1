"""Reads GPUs through NVML. Any call may hang, and any field may be unsupported."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pynvml

from gpuq_sdk.contract.limits import MIG_PREFIX
from gpuq_sdk.contract.units import GIB, format_size
from gpuq_sdk.errors import StateError
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.node import cuda_proof
from gpuq_worker.node.state_folder import ram_bytes

T = TypeVar("T")
HANG_SECONDS = 5
FOREIGN_MEMORY = GIB
FOREIGN_LOAD = 15
# A desktop with a browser takes up to this share of its card's memory, and leaves it usable.
DESKTOP_SHARE = 1 / 3
# NVML gives MIG instances no index, so those of GPU 0 get 100, 101 and so on.
MIG_STRIDE = 100
_UNSUPPORTED = (
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # A MIG instance answers so about its card's sensors.
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_OF_ONE_GPU = (
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_UNKNOWN,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INSUFFICIENT_POWER,
    pynvml.NVML_ERROR_IRQ_ISSUE,
    pynvml.NVML_ERROR_RESET_REQUIRED,
)


@dataclass(frozen=True)
class Reading:
    """One look at a GPU. None stands for a value that it does not report."""

    utilization: int | None = None
    memory_used: int | None = None
    temperature: int | None = None
    processes: int = 0
    """How many processes compute on it. In a container their ids mean nothing, so none are kept."""
    fault: str = ""
    spare_memory: int = FOREIGN_MEMORY
    """So much may be in use without a sign that anyone needs the GPU."""
    has_gaps: bool = False
    """A card of this node cannot be reached, so CUDA numbers the others differently from NVML."""

    @property
    def use(self) -> str:
        """What shows that the GPU is in use, if anything."""
        signs = []
        if self.processes:
            signs.append(f"{self.processes} other process(es)")
        if (self.memory_used or 0) > self.spare_memory:
            signs.append(f"{format_size(self.memory_used or 0)} of memory in use")
        if (self.utilization or 0) >= FOREIGN_LOAD:
            signs.append(f"{self.utilization}% load")
        return ", ".join(signs)


class Proof(NamedTuple):
    """The outcome of making a CUDA context on a GPU."""

    fault: str
    needs_uuid: bool
    """It works, but its index leads CUDA to another card."""


def in_background(call: Callable[[], T]) -> Future[T]:
    """Makes the call in a thread that can be abandoned, since a hung driver never returns."""
    future: Future[T] = Future()

    def work() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="nvml", daemon=True).start()
    return future


def discover() -> list[Gpu]:
    """All GPUs, in PCI bus order; none on a machine without a driver."""
    try:
        return in_background(_discover).result(4 * HANG_SECONDS)
    except TimeoutError:
        raise StateError("NVML does not answer; check the driver with nvidia-smi") from None
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return []
        raise StateError(f"NVML failed ({error}); check the driver with nvidia-smi") from None


def visible(gpus: list[Gpu]) -> list[Gpu]:
    """The GPUs that this process's own CUDA_VISIBLE_DEVICES allows."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    words = [word.strip() for word in listed.split(",")]
    uuids = tuple(word for word in words if word.startswith(("GPU-", MIG_PREFIX)))
    return [gpu for gpu in gpus if str(_card_of(gpu)) in words or gpu.uuid.startswith(uuids)]


def _card_of(gpu: Gpu) -> int:
    return gpu.index // MIG_STRIDE - 1 if gpu.uuid.startswith(MIG_PREFIX) else gpu.index


def cuda_name(gpu: Gpu, *, by_uuid: bool = False) -> str:
    """Returns the name of this GPU in CUDA_VISIBLE_DEVICES. Some libraries take only numbers."""
    return gpu.uuid if by_uuid or gpu.uuid.startswith(MIG_PREFIX) else str(gpu.index)


def prove(gpu: Gpu, run: cuda_proof.Run = cuda_proof.run_plainly) -> Proof:
    """Blocks for about a second."""
    fault = cuda_proof.prove(cuda_name(gpu), gpu.uuid, run)
    if fault and cuda_name(gpu) != gpu.uuid and fault != cuda_proof.NO_ANSWER:
        fault = cuda_proof.prove(gpu.uuid, gpu.uuid, run)
        return Proof(fault, needs_uuid=not fault)
    return Proof(fault, needs_uuid=False)


def users() -> list[tuple[Gpu, set[int]]]:
    """Each GPU with the ids of the processes that compute on it. In a container those may be 0."""
    found = []
    with suppress(pynvml.NVMLError):
        for gpu in _discover():
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            computing = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
            found.append((gpu, {process.pid for process in computing}))
    return found


def unreachable() -> dict[int, str]:
    """The cards that discover() has to skip, each with NVML's error."""
    found = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            found[index] = str(error)
    return found


def read(gpu: Gpu) -> Reading:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        load, memory = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle), _memory(handle)
        kinds = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        ecc_errors = _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kinds)
        is_desktop = bool(_optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle))
        return Reading(
            spare_memory=max(FOREIGN_MEMORY, int(DESKTOP_SHARE * gpu.memory_bytes) * is_desktop),
            has_gaps=bool(unreachable()),
            utilization=load.gpu if load else None,
            memory_used=memory.used if memory else None,
            temperature=_temperature(handle),
            processes=_count_compute_processes(handle),
            fault=f"the GPU has {ecc_errors} uncorrectable ECC errors; reset it"
            if ecc_errors
            else "",
        )
    except pynvml.NVMLError as error:
        return Reading(fault=f"NVML cannot read the GPU ({error}); check it with nvidia-smi")


def _discover() -> list[Gpu]:
    pynvml.nvmlInit()
    found = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            found += (
                _mig_instances(index, handle) if _is_split(handle) else [_describe(index, handle)]
            )
        except pynvml.NVMLError as error:
            # One GPU that is lost or forbidden must not take its neighbours out of service.
            if error.value not in _OF_ONE_GPU:
                raise
    return found


def _describe(index: int, handle: Any, card: Any = None) -> Gpu:
    memory = _memory(handle)
    driver = _optional(pynvml.nvmlSystemGetCudaDriverVersion) or 0
    major, minor = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, card or handle) or (0, 0)
    return Gpu(
        cuda_version=f"{driver // 1000}.{driver % 1000 // 10}" if driver else "",
        compute_capability=(10 * major + minor) / 10,
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=pynvml.nvmlDeviceGetName(handle),
        # A GPU that reports no memory, like the GB10, shares the system's.
        memory_bytes=memory.total if memory else ram_bytes(),
    )


def _is_split(handle: Any) -> bool:
    modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    return bool(modes) and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE


def _mig_instances(index: int, handle: Any) -> list[Gpu]:
    found = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
        else:
            found.append(_describe(MIG_STRIDE * (index + 1) + slot, instance, handle))
    return found


def _temperature(handle: Any) -> int | None:
    """Older drivers lack the first call, and CUDA 14 is to drop the second."""
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        call = getattr(pynvml, name, None)
        if call and (degrees := _optional(call, handle, pynvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(degrees)
    return None


def _count_compute_processes(handle: Any) -> int:
    """Counts the GPU's compute processes, except those that also draw, which belong to a desktop."""
    computing = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    drawing = computing and _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
    # A container sees the id 0 for each process outside it, and cannot match those.
    desktop = {process.pid for process in drawing or () if process.pid}
    return sum(process.pid not in desktop for process in computing)


def _memory(handle: Any) -> Any:
    # Prefer version 2: version 1 counts the driver's reserve, up to a gigabyte, as used memory.
    newer = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return newer or _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _optional(call: Callable[..., Any], *args: Any) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLLibraryMismatchError:  # The driver lacks today's version of the function.
        return None
    except pynvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise
