"""Describes a PyTorch optimizer by samples of its tensors. A sum would differ from one GPU to the next."""

from __future__ import annotations

import ctypes
import hashlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from gpuq_hook.identity import digest
from gpuq_hook.state.compare import Description

SAMPLES = 16384
LEAST_IN_TENSOR = 64
_MEMORYLESS = ("ExponentialLR", "MultiplicativeLR", "ReduceLROnPlateau")

schedulers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""In the order in which they were made, each with whether the job tells it the epoch."""
stand_ins: dict[int, Any] = {}
"""By a parameter's id, the tensor that a framework saves in its place."""


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def rates_of(optimizer: Any) -> list[Any]:
    """They may be tensors, which are not read here since that would wait for the GPU."""
    return [group.get("lr") for group in optimizer.param_groups]


def numbers(rates: Sequence[Any]) -> list[float]:
    return [float(rate or 0) for rate in rates]


def describe(optimizer: Any) -> Description:
    parameters = parameters_of(optimizer)
    torch = sys.modules["torch"]
    entries = (
        sorted(optimizer.state.get(each, {}).items(), key=lambda e: str(e[0]))
        for each in parameters
    )
    state = [
        value for items in entries for _, value in items if torch.is_tensor(value) and value.dim()
    ]
    weights = _digests(parameters)
    if stand_ins:
        weights += _digests([stand_ins.get(id(each), each) for each in parameters])
    return {
        **outline(optimizer),
        "weights": weights,
        "state": _digests(state),
        "has_state": bool(state),
        "schedules": _schedules_of(optimizer),
    }


def outline(optimizer: Any) -> Description:
    """The part of a description that reads no weights."""
    return {
        "shape": digest([local(each).numel() for each in parameters_of(optimizer)]),
        "rates": numbers(rates_of(optimizer)),
        # A framework that saves other weights than it trains takes its steps at other batches, too.
        "has_exact_rates": not stand_ins,
    }


def _schedules_of(optimizer: Any) -> list[dict[str, Any]]:
    found = []
    for scheduler, is_placed_by_job in list(schedulers.items()):
        kind = type(scheduler).__name__
        if getattr(scheduler, "optimizer", None) is not None and kind not in _MEMORYLESS:
            inner = scheduler.optimizer
            if optimizer is inner or optimizer is getattr(inner, "optimizer", None):
                found.append(
                    {
                        "at": float(scheduler.last_epoch),
                        "period": scheduler.step_size if kind == "StepLR" else 0,
                        # A function may rightly be constant, or add the steps that are done itself.
                        "gives": numbers(scheduler.get_last_lr()) if kind == "LambdaLR" else [],
                        "is_placed_by_job": is_placed_by_job,
                    }
                )
    return found


def local(tensor: Any) -> Any:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _digests(tensors: Sequence[Any]) -> list[str]:
    """One each for full and for both half precisions, since a job may round what it saves.

    Zeros are left out, since some loaders fill in the state of parameters that have had no step.
    """
    torch = sys.modules["torch"]
    count = max(LEAST_IN_TENSOR, SAMPLES // max(len(tensors), 1))
    samples = []
    for tensor in map(local, tensors):
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
        samples.append(flat[:: flat.numel() // count | 1].float())
    if len({each.device for each in samples}) > 1:
        samples = [each.cpu() for each in samples]
    values = torch.cat(samples).cpu() if samples else torch.zeros(0, device="cpu").float()
    found = []
    for precision in (torch.float32, torch.float16, torch.bfloat16):
        rounded = values.to(precision).float()
        kept = rounded[rounded != 0].contiguous()
        # Small values all round to zero, which must not make them look like no state at all.
        if kept.numel() or precision is torch.float32:
            data = ctypes.string_at(kept.data_ptr(), 4 * kept.numel()) if kept.numel() else b""
            found.append(hashlib.sha256(data).hexdigest()[:12])
    return found
