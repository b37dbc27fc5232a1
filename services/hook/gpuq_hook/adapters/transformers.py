"""Resumes Hugging Face's Trainer, and so TRL's and PEFT's, and has it save when gpuq asks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpuq_hook import calls
from gpuq_hook.asking import Asker
from gpuq_hook.calls import Call
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.state import verdicts

STATE = "trainer_state.json"
BYTES_PER_PARAMETER = 12


class _Training:
    """One call of train()."""

    def __init__(self, trainer: Any, call: Call) -> None:
        self.trainer = trainer
        self.call = call
        self.is_finished = False
        """It has been resumed from the save of its last step."""
        self.step_seen = -1
        trained = (each.numel() for each in trainer.model.parameters() if each.requires_grad)
        self.asker = Asker(call, trainer.args.world_size, BYTES_PER_PARAMETER * sum(trained))


_trainings: dict[int, _Training] = {}


def _on_train(invocation: Invocation) -> Iterator[None]:
    trainer = invocation.args[0]
    if invocation.get("trial") is not None:
        return
    data = trainer.train_dataset
    settings = [calls.floats_among(vars(trainer.args)), trainer.args.max_steps]
    settings.append(len(data) if hasattr(data, "__len__") else None)
    with calls.begin("Trainer", settings, [trainer.args.seed, trainer.args.output_dir]) as call:
        save = call.newest_save()
        call.step = save.step if save else None
        training = _trainings[id(trainer)] = _Training(trainer, call)
        try:
            if save:
                invocation.set("resume_from_checkpoint", save.path)
                call.resumes(save)
                training.is_finished = save.is_last
            training.asker.listen(True)
            yield
            verdicts.judge_without_a_step()
        finally:
            del _trainings[id(trainer)]
            training.asker.listen(False)


def _after_logs_and_saves(invocation: Invocation) -> Iterator[None]:
    """The Trainer calls this after each step, and once more when an epoch has ended."""
    training = _trainings.get(id(invocation.args[0]))
    if training is None:
        return
    trainer, state = training.trainer, training.trainer.state
    is_epoch_end = training.step_seen == state.global_step
    training.call.step = training.step_seen = state.global_step
    yield
    # A resume from an epoch's last step would skip what the Trainer does when the epoch ends.
    awaits_epoch_end = float(state.epoch or 0).is_integer() and not is_epoch_end
    if trainer.control.should_training_stop or awaits_epoch_end or training.is_finished:
        return
    if wish := training.asker.look() if is_epoch_end else training.asker.after_step():
        model = invocation.get("model")

        def write(folder: str) -> str:
            with _saving_to(trainer, folder):
                trainer._save_checkpoint(model, None)
            return os.path.join(folder, f"checkpoint-{state.global_step}")

        training.asker.save(wish, state.global_step, write, STATE)


@contextmanager
def _saving_to(trainer: Any, folder: str) -> Iterator[None]:
    """The job's own rotation, its best checkpoint and its repository on the Hub are left alone."""
    wanted = {"output_dir": folder, "save_total_limit": None, "push_to_hub": False}
    wanted.update(save_only_model=False, save_strategy=type(trainer.args.save_strategy)("no"))
    before = {name: getattr(trainer.args, name) for name in wanted}
    training = _trainings.pop(id(trainer))
    vars(trainer.args).update(wanted)
    try:
        yield
    finally:
        vars(trainer.args).update(before)
        _trainings[id(trainer)] = training


def _on_own_save(invocation: Invocation) -> Iterator[None]:
    training = _trainings.get(id(invocation.args[0]))
    yield
    if training is not None and not training.trainer.args.save_only_model:
        trainer, step = training.trainer, training.trainer.state.global_step
        path = os.path.join(trainer.args.output_dir, f"checkpoint-{step}")
        if calls.is_kept(path):
            training.call.note_save(path, step, STATE, is_last=trainer.control.should_training_stop)
            training.asker.note_save(step)


def _on_batches(invocation: Invocation) -> Iterator[None]:
    """The Trainer would take one step too many after its last, and go on after an early stop."""
    training = _trainings.get(id(invocation.args[0]))
    if training is not None and training.is_finished:
        training.trainer.control.should_training_stop = True
        invocation.answer(([], None))
    yield


def _on_callback_state(invocation: Invocation) -> Iterator[None]:
    """By default the Trainer forgets how long an EarlyStoppingCallback has waited."""
    yield
    training = _trainings.get(id(invocation.args[0]))
    if training is not None and training.call.how:
        saved = training.trainer.state.stateful_callbacks
        for callback in training.trainer.callback_handler.callbacks:
            if isinstance(state := saved.get(type(callback).__name__), dict):
                vars(callback).update(state.get("attributes", {}))


def patch(module: Any) -> None:
    trainer = module.Trainer
    wrap(trainer, "_maybe_log_save_evaluate", _after_logs_and_saves)
    wrap(trainer, "_save_checkpoint", _on_own_save)
    wrap(trainer, "train", _on_train)
    if hasattr(trainer, "get_batch_samples"):
        wrap(trainer, "get_batch_samples", _on_batches)
    if hasattr(trainer, "_load_callback_state"):
        wrap(trainer, "_load_callback_state", _on_callback_state)


PATCHES = {"transformers.trainer": patch}
