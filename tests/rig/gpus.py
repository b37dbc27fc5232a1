"""GPUs that the real pynvml sees, through a stand-in for the driver's library."""

import shutil
import subprocess
from pathlib import Path

import pytest

from gpuq_sdk.contract.units import MIB

H100 = {"model": "NVIDIA H100 80GB HBM3", "total": 81559 * MIB}
A10 = {"model": "NVIDIA A10", "total": 23028 * MIB}
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, DRIVER_MISMATCH = -3, -4, -15, -18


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
