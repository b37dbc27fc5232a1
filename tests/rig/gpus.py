"""GPUs that the real pynvml sees, through a stand-in for the driver's library."""

import shutil
import subprocess
from pathlib import Path

import pytest

from gpuq_sdk.contract.units import MIB

H100 = {"model": "NVIDIA H100 80GB HBM3", "total": 81559 * MIB, "cuda": 13000, "capability": 90}
A10 = {"model": "NVIDIA A10", "total": 23028 * MIB, "cuda": 13000, "capability": 86}
GTX_1080 = {
    "model": "NVIDIA GeForce GTX 1080 Ti",
    "total": 11264 * MIB,
    "cuda": 12020,
    "capability": 61,
}
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, DRIVER_MISMATCH = -3, -4, -15, -18


def uuid(index, kind="GPU"):
    return f"{kind}-{index:032}"


class Gpus:
    def __init__(self, folder, *cards):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        self.folder = folder
        folder.mkdir(parents=True)
        source = Path(__file__).with_name("nvml.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
        )
        (folder / "libcuda.so.1").symlink_to("libnvidia-ml.so.1")
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(folder)}
        for index, card in enumerate(cards):
            self.set(index, **card)

    def set(self, index, **values):
        """None removes a value."""
        for name, value in values.items():
            file = self.folder / f"{index}.{name}"
            if value is None:
                file.unlink()
            else:
                (self.folder / "draft").write_text(str(value))
                (self.folder / "draft").rename(file)
