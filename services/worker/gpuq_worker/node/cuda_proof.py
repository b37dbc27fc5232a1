"""Proves that CUDA works on a GPU, which NVML does not show.

The proof is this file, run as a program, since a broken driver can hang or kill its caller.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Mapping

PROOF_SECONDS = 60
SIZE = 1 << 20
PATTERN = 0xA5
NO_ANSWER = "CUDA does not answer"
PROGRAM = [sys.executable, "-I", "-S", __file__]

Run = Callable[[list[str], Mapping[str, str]], bytes]


def run_plainly(command: list[str], env: Mapping[str, str]) -> bytes:
    return subprocess.check_output(
        command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=PROOF_SECONDS
    )


def prove(name: str, uuid: str, run: Run = run_plainly) -> str:
    """Returns what is wrong with the GPU that CUDA_VISIBLE_DEVICES=`name` gives, or ""."""
    env = {n: value for n, value in os.environ.items() if not n.startswith("GPUQ_")}
    env |= {"CUDA_VISIBLE_DEVICES": name, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    try:
        found = run(PROGRAM, env).decode(errors="replace").strip()
    except subprocess.TimeoutExpired:
        return NO_ANSWER
    except (subprocess.CalledProcessError, OSError) as error:
        return f"the test of CUDA has crashed ({getattr(error, 'returncode', error)})"
    if found.startswith("CUDA "):
        return found
    if found != uuid.partition("-")[2].replace("-", ""):
        return f"CUDA's device {name} is another card than NVML's"
    return ""


class _Failure(Exception):
    """A call of the driver's has failed."""


def _use_the_gpu() -> str:
    """Returns its UUID."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            name = ctypes.c_char_p(b"error")
            cuda.cuGetErrorName(code, ctypes.byref(name))
            raise _Failure(f"{function} gave {(name.value or b'error').decode()} ({code})")

    device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    uuid = ctypes.create_string_buffer(16)
    size = ctypes.c_size_t(SIZE)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    # Only the second version tells a MIG instance from its card.
    call(
        "cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid",
        uuid,
        device,
    )
    call("cuCtxCreate_v2", ctypes.byref(context), 0, device)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    if hasattr(cuda, "cuMemsetD8_v2"):
        copy = ctypes.create_string_buffer(SIZE)
        call("cuMemsetD8_v2", memory, ctypes.c_ubyte(PATTERN), size)
        call("cuMemcpyDtoH_v2", copy, memory, size)
        if copy.raw.count(PATTERN) != SIZE:
            raise _Failure("its memory gave back other bytes than it was given")
    call("cuCtxSynchronize")
    return uuid.raw.hex()


if __name__ == "__main__":
    try:
        print(_use_the_gpu())
    except (_Failure, OSError) as fault:
        print(f"CUDA does not work: {fault}")
