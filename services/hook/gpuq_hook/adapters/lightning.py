"""Resumes Lightning's Trainer, and has it save when gpuq asks."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

from gpuq_hook import calls, channel, program
from gpuq_hook.asking import Asker, Wish
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.state import verdicts

BYTES_PER_PARAMETER = 12
MID_EPOCH = "mid-epoch.ckpt"
_askers: weakref.WeakKeyDictionary[Any, Asker] = weakref.WeakKeyDictionary()


def _on_fit(invocation: Invocation) -> Iterator[None]:
    trainer, model = invocation.args[0], invocation.get("model")
    if any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
        return  # It is the Tuner's search.
    settings = [type(model).__name__, calls.floats_among(model.hparams)]
    settings += [trainer.max_epochs, trainer.max_steps]
    details = [dict(model.hparams), os.environ.get("PL_GLOBAL_SEED")]
    with calls.begin("Lightning", settings, details) as call:
        if save := call.newest_save():
            invocation.set("ckpt_path", save.path)
            is_mid_epoch = save.path.endswith(MID_EPOCH)
            call.resumes(save, "; its data loader begins anew" if is_mid_epoch else "")
            is_unset = invocation.takes("weights_only") and invocation.get("weights_only") is None
            if is_unset and program.may_load_in_full(save.path):
                invocation.set("weights_only", False)
        try:
            yield
            verdicts.judge_without_a_step()
        finally:
            if (asker := _askers.pop(trainer, None)) is not None:
                asker.listen(False)


def _on_callbacks(invocation: Invocation) -> Iterator[None]:
    """Saves at the two places at which a ModelCheckpoint does, and after it."""
    trainer, name = invocation.args[:2]
    if name not in ("on_train_start", "on_train_batch_end", "on_train_epoch_end"):
        return
    if (call := calls.current()) is None:
        return
    has_stepped = call.step != trainer.global_step
    call.step = trainer.global_step
    if name == "on_train_start":
        trained = (each.numel() for each in trainer.lightning_module.parameters())
        _askers[trainer] = Asker(call, trainer.world_size, BYTES_PER_PARAMETER * sum(trained))
        _askers[trainer].listen(True)
        return
    yield
    asker = _askers[trainer]
    if name == "on_train_batch_end":
        # A resume in mid-epoch restarts the data loader, so that is only for when it cannot wait.
        is_in_time = trainer.is_last_batch and not trainer.enable_validation
        if has_stepped and not is_in_time and (wish := asker.after_step()) >= Wish.OVERDUE:
            _save(trainer, wish, MID_EPOCH)
        return
    is_after_checkpoints = invocation.kwargs.get("monitoring_callbacks")
    if is_after_checkpoints and not _is_ending(trainer) and (wish := asker.look()):
        _save(trainer, wish, "epoch-end.ckpt")


def _is_ending(trainer: Any) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(trainer.should_stop or is_last_epoch or trainer.global_step == trainer.max_steps)


def _save(trainer: Any, wish: Wish, name: str) -> None:
    asker = _askers.pop(trainer)

    def write(folder: str) -> str:
        # A rank whose write fails must still meet the others at Lightning's barrier.
        strategy, original = trainer.strategy, trainer.strategy.save_checkpoint
        strategy.save_checkpoint = lambda *args, **kwargs: channel.carefully(
            partial(original, *args, **kwargs)
        )
        try:
            trainer.save_checkpoint(path := os.path.join(folder, name))
        finally:
            del strategy.save_checkpoint
        return path

    try:
        asker.save(wish, trainer.global_step, write)
    finally:
        _askers[trainer] = asker


def _on_own_save(invocation: Invocation) -> Iterator[None]:
    trainer, call = invocation.args[0], calls.current()
    yield
    path = str(invocation.get("filepath"))
    is_whole = not invocation.get("weights_only") and trainer.state.fn == "fit"
    if call is not None and trainer in _askers and is_whole and calls.is_kept(path):
        call.note_save(path, trainer.global_step)
        _askers[trainer].note_save(trainer.global_step)


def _on_checkpoint_state(invocation: Invocation) -> Iterator[None]:
    """Each run has a new folder, and a ModelCheckpoint would then forget its best score."""
    call = calls.current()
    if call is not None and call.how:
        state = invocation.get("state_dict")
        invocation.set("state_dict", {**state, "dirpath": invocation.args[0].dirpath})
    yield


def patch(package: Any) -> None:
    wrap(import_module(f"{package.__name__}.trainer.call"), "_call_callback_hooks", _on_callbacks)
    wrap(package.callbacks.ModelCheckpoint, "load_state_dict", _on_checkpoint_state)
    wrap(package.Trainer, "save_checkpoint", _on_own_save)
    wrap(package.Trainer, "fit", _on_fit)


PATCHES = {"lightning.pytorch": patch}
