"""Compares a PyTorch build with the job's GPU. Left alone, one that cannot use it trains on the CPU."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from gpuq_hook import channel
from gpuq_hook.devices import VISIBLE


def check(torch: Any) -> None:
    """Ends the process if its PyTorch cannot use the GPU. The worker then has the job go elsewhere."""
    gpu = channel.orders().get("gpu")
    if not (gpu and torch.version.cuda and os.environ.get(VISIBLE, "-")[:1] not in ("", "-")):
        return
    # Unlike torch.cuda.get_arch_list(), this needs no driver.
    least, most = capabilities(torch._C._cuda_getArchFlags() or "")
    major = int(torch.version.cuda.partition(".")[0])
    capability = gpu["capability"]
    is_too_old = 0 < gpu["cuda_major"] < major
    if is_too_old or (capability and not least <= capability <= (most or capability)):
        version = f"{major}.0" if gpu["cuda_major"] else ""
        channel.tell("unfit", cuda_version=version, least_capability=least, most_capability=most)
        os._exit(1)


def capabilities(flags: str) -> tuple[float, float]:
    """The range that a build runs on. With PTX in it, that has no upper end, which is given as 0."""
    numbers = [int(each) for each in re.findall(r"(?:sm|compute)_(\d+)", flags)]
    if not numbers:
        return 0, 0
    return min(numbers) / 10, 0 if "compute_" in flags else (max(numbers) // 10 * 10 + 9) / 10


def note_first_step() -> None:
    torch: Any = sys.modules["torch"]
    has_gpu = channel.orders().get("gpu") and os.environ.get(VISIBLE, "-")[:1] not in ("", "-")
    if has_gpu and not torch.cuda.is_initialized():
        why = (
            "it has put nothing on the GPU"
            if torch.version.cuda
            else "its PyTorch is built without CUDA"
        )
        channel.tell("on_cpu", text=f"it trains on the CPU although it holds a GPU: {why}")
