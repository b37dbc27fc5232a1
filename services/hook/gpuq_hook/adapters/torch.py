"""Watches PyTorch's optimizers and saves, for plain loops and for every framework that is built on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpuq_hook import channel, program
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.state import builds, fingerprints, tensors, verdicts
from gpuq_hook.state.steps import Steps

steps = Steps()
_scaled: list[Any] = []
"""The optimizer whose step a GradScaler is taking."""


def _before_step(optimizer: Any, has_closure: bool) -> None:
    if not steps.is_broken:
        try:
            steps.before_step(optimizer, has_closure)
        except Exception as error:
            steps.is_broken = True
            channel.step_aside(error, "this job's optimizer")
            channel.carefully(verdicts.give_up)


def before_save(optimizer: Any = None) -> None:
    if not steps.is_broken:
        steps.before_save(optimizer)


def patch(torch: Any) -> None:
    from importlib import import_module

    channel.carefully(builds.check, torch)

    optimizers = import_module("torch.optim.optimizer")
    register = optimizers.register_optimizer_step_pre_hook
    schedulers = torch.optim.lr_scheduler
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
    is_compiling = is_compiling or getattr(torch._utils, "is_compiling", lambda: False)
    program.current()  # The processes that this one starts inherit its run.
    channel.tell("framework")

    def on_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not (is_compiling() or _scaled):
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            _before_step(optimizer, closure is not None)

    def on_save(call: Invocation) -> Iterator[None]:
        if not isinstance(call.get("obj"), (torch.Tensor, list, tuple)):
            before_save()
        yield

    register(on_step)
    wrap(import_module("multiprocessing.context").SpawnProcess, "start", _on_spawn)
    wrap(optimizers.Optimizer, "__init__", _on_new_optimizer)
    wrap(optimizers.Optimizer, "state_dict", _on_read)
    wrap(optimizers.Optimizer, "__getstate__", _on_read)
    wrap(optimizers.Optimizer, "load_state_dict", _on_load)
    wrap(
        getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler),
        "step",
        _on_scaled_step,
        is_compiling,
    )
    for kind in (schedulers.LRScheduler, schedulers.CosineAnnealingWarmRestarts):
        wrap(kind, "step", _on_schedule, is_compiling)
    wrap(torch.serialization, "save", on_save)
    wrap(torch.serialization, "load", _on_read_file)
    torch.save = torch.serialization.save
    torch.load = torch.serialization.load


def _on_spawn(call: Invocation) -> Iterator[None]:
    fingerprints.find_ways()
    yield


def _on_read_file(call: Invocation) -> Iterator[None]:
    file = call.args[0] if call.args else call.kwargs.get("f")
    if len(call.args) < 3 and program.may_load_in_full(file):
        call.kwargs.setdefault("weights_only", False)
    yield


def _on_new_optimizer(call: Invocation) -> Iterator[None]:
    yield
    steps.note_optimizer(call.args[0])


def _on_read(call: Invocation) -> Iterator[None]:
    before_save(call.args[0])
    yield


def _on_load(call: Invocation) -> Iterator[None]:
    yield
    steps.note_load(call.args[0])


def _on_scaled_step(call: Invocation) -> Iterator[None]:
    """A scaler skips steps until it has found its scale, while the schedule goes on. So each counts."""
    optimizer = call.args[1] if len(call.args) > 1 else call.kwargs["optimizer"]
    while "state" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    _before_step(optimizer, has_closure=False)
    _scaled.append(optimizer)
    try:
        yield
    finally:
        _scaled.clear()


def _on_schedule(call: Invocation) -> Iterator[None]:
    """A scheduler takes a step when it is made."""
    scheduler, *rest = call.args
    epoch = rest[0] if rest else call.kwargs.get("epoch")
    tensors.schedulers[scheduler] = tensors.schedulers.get(scheduler) or bool(epoch)
    yield


def _patch_distributed_saves(saver: Any) -> None:
    def on_async_save(call: Invocation) -> Iterator[None]:
        steps.note_background_save()
        yield

    if hasattr(saver, "async_save"):
        wrap(saver, "async_save", on_async_save)


PATCHES = {
    "torch": patch,
    "torch.distributed.checkpoint.state_dict_saver": _patch_distributed_saves,
}
