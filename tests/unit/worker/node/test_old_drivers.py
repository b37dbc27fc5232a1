"""A driver that lacks the functions of today's NVML."""

import pynvml

from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.node import gpu


def test_a_gpu_is_read_as_far_as_its_driver_allows(monkeypatch):
    def lacking(name):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lacking)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 0)
    reading = gpu.read(Gpu(uuid="GPU-0"))
    assert (reading.fault, reading.utilization) == ("", None)
