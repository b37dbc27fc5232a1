"""Resumes Ultralytics from its last.pt, as `yolo train resume` does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpuq_hook import calls
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.state import tensors


def _on_train(invocation: Invocation) -> Iterator[None]:
    model, given = invocation.args[0], invocation.kwargs
    settings = [calls.floats_among(given), *(str(given.get(name)) for name in ("data", "epochs"))]
    with calls.begin("Ultralytics", settings, given) as call:
        # When it ends, Ultralytics strips last.pt of all that a resume needs.
        if not call.identity.has_ended and (save := call.newest_save()):
            call.resumes(save, ", whose weights are averaged and rounded")
            call.step = None  # Ultralytics counts only epochs.
            model._load(save.path, task=model.task)
            given["resume"] = True
        yield


def _on_setup(invocation: Invocation) -> Iterator[None]:
    """last.pt holds the moving average of the weights, and a resume trains on from that."""
    yield
    trainer = invocation.args[0]
    trained = getattr(trainer.model, "module", trainer.model)
    pairs = zip(trained.parameters(), (trainer.ema.ema if trainer.ema else trained).parameters())
    tensors.stand_ins.clear()
    tensors.stand_ins.update((id(parameter), average) for parameter, average in pairs)


def _on_save(invocation: Invocation) -> Iterator[None]:
    yield
    trainer = invocation.args[0]
    if (call := calls.current()) is not None:
        call.note_save(trainer.last, trainer.epoch + 1)


def _patch_trainer(module: Any) -> None:
    wrap(module.BaseTrainer, "_setup_train", _on_setup)
    wrap(module.BaseTrainer, "save_model", _on_save)


def _patch_model(module: Any) -> None:
    wrap(module.Model, "train", _on_train)


PATCHES = {"ultralytics.engine.trainer": _patch_trainer, "ultralytics.engine.model": _patch_model}
