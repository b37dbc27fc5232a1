"""Has Keras 3 save for gpuq when an epoch ends, and resumes fit() from there, on any backend."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpuq_hook import calls, channel
from gpuq_hook.asking import Asker
from gpuq_hook.calls import Call, Save
from gpuq_hook.identity import digest
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.state import fingerprints, verdicts
from gpuq_hook.state.compare import Description

WEIGHTS = "model.weights.h5"
BEST = "best-weights.npz"
PROGRESS = "progress.json"
SAMPLES_IN_TENSOR = 256
BYTES_PER_PARAMETER = 12
# What ModelCheckpoint, EarlyStopping and ReduceLROnPlateau remember, and Keras does not save.
_REMEMBERED = ("best", "wait", "best_epoch", "cooldown_counter")


class _Fit:
    """One call of fit()."""

    def __init__(self, model: Any, call: Call, callbacks: list[Any], save: Save | None) -> None:
        self._model = model
        self._call = call
        self._callbacks = callbacks
        self._save = save
        self._asker: Asker | None = None
        self.epoch = self._progress()["epoch"] if save else 0

    def begin(self) -> None:
        """The model has been built by now, and the job's callbacks have reset themselves."""
        model = self._model
        if self._save:
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(os.path.join(self._save.path, WEIGHTS))
            self._restore_callbacks(self._save.path)
        if verdicts.has_records():
            verdicts.judge([_describe(model)], 0, is_final=True)
        verdicts.note_training()
        self._asker = Asker(self._call, 1, BYTES_PER_PARAMETER * model.count_params())

    def end_epoch(self, epoch: int, logs: dict[str, Any], epochs: int) -> None:
        if self._asker is None or self._model.stop_training or epoch + 1 >= epochs:
            return
        if wish := self._asker.look():
            step = self._call.step = int(_array(self._model.optimizer.iterations))
            self._asker.save(wish, step, lambda folder: self._write(folder, epoch, logs), PROGRESS)

    def _write(self, folder: str, epoch: int, logs: dict[str, Any]) -> str:
        model = self._model
        fingerprint = fingerprints.record([_describe(model)], self._call.step or 0)
        fingerprints.tell_plan(fingerprint, lacks_optimizer=False)
        model.save_weights(os.path.join(folder, WEIGHTS))
        for index, callback in enumerate(self._callbacks):
            if getattr(callback, "best_weights", None) is not None:
                best = os.path.join(folder, f"{index}-{BEST}")
                import_module("numpy").savez(best, *callback.best_weights)
        # Keras adds this epoch to the history only after the job's callbacks.
        history = {name: [*model.history.history.get(name, ()), logs[name]] for name in logs}
        progress = {
            "epoch": epoch + 1,
            "epochs": [*model.history.epoch, epoch],
            "history": history,
            "callbacks": [
                {name: getattr(each, name) for name in _REMEMBERED if hasattr(each, name)}
                for each in self._callbacks
            ],
        }
        with open(os.path.join(folder, PROGRESS), "w") as file:
            json.dump(progress, file, default=lambda value: _array(value).tolist())
        return folder

    def _progress(self) -> Any:
        assert self._save is not None
        with open(os.path.join(self._save.path, PROGRESS)) as file:
            return json.load(file)

    def _restore_callbacks(self, folder: str) -> None:
        for index, (callback, state) in enumerate(
            zip(self._callbacks, self._progress()["callbacks"])
        ):
            vars(callback).update(state)
            if os.path.exists(best := os.path.join(folder, f"{index}-{BEST}")):
                with import_module("numpy").load(best) as arrays:
                    callback.best_weights = [arrays[name] for name in arrays.files]

    def restore_history(self) -> None:
        if self._save and not self._model.history.epoch:
            self._model.history.epoch = self._progress()["epochs"]
            self._model.history.history = self._progress()["history"]


def _array(value: Any) -> Any:
    return import_module("keras").ops.convert_to_numpy(value)


def _digest(variables: list[Any]) -> list[str]:
    found = hashlib.sha256()
    for variable in variables:
        flat = _array(variable).reshape(-1)
        found.update(flat[:: flat.size // SAMPLES_IN_TENSOR | 1].tobytes())
    return [found.hexdigest()[:12]]


def _describe(model: Any) -> Description:
    return {
        "shape": digest([list(each.shape) for each in model.weights]),
        "weights": _digest(model.weights),
        "state": _digest([each for each in model.optimizer.variables if each.shape]),
        "has_state": any(each.shape for each in model.optimizer.variables),
        "rates": [float(_array(model.optimizer.learning_rate))],
        "has_exact_rates": True,
        "prior_rates": [],
        "first_rates": [],
        "schedules": [],
    }


def _leave_alone(why: str) -> None:
    """Leaves this fit() unchecked. The worker must still hear of it, or it counts no file as a save."""
    channel.tell("aside", why=why)
    verdicts.note_training()


def _on_fit(invocation: Invocation) -> Iterator[None]:
    keras = import_module("keras")
    model, given = invocation.args[0], invocation.get("callbacks") or []
    callbacks = [given] if isinstance(given, keras.callbacks.Callback) else given
    if model.optimizer is None:
        return
    if not isinstance(callbacks, (list, tuple)):
        _leave_alone("gpuq cannot add to the CallbackList that Keras's fit() was given")
        return
    if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks):
        _leave_alone("gpuq cannot check what Keras's BackupAndRestore loads")
        return
    epochs = invocation.get("epochs", 1)
    settings = [calls.floats_among(model.optimizer.get_config()), epochs, len(model.layers)]
    with calls.begin("Keras", [*settings, invocation.get("initial_epoch", 0)]) as call:
        save = call.newest_save()
        fit = _Fit(model, call, list(callbacks), save)

        def begin(logs: Any) -> None:
            if (
                save
            ):  # If the save cannot be loaded, the epochs that it stands for must not be skipped.
                fit.begin()
            else:
                channel.carefully(fit.begin)

        follower = keras.callbacks.LambdaCallback(
            on_train_begin=begin,
            on_epoch_begin=lambda epoch, logs: channel.carefully(fit.restore_history),
            on_epoch_end=lambda epoch, logs: channel.carefully(fit.end_epoch, epoch, logs, epochs),
        )
        invocation.set("callbacks", [*callbacks, follower])
        if save:
            invocation.set("initial_epoch", fit.epoch)
            call.resumes(save)
            for each in callbacks:
                if isinstance(each, keras.callbacks.CSVLogger):
                    each.append = True
        yield


def patch(keras: Any) -> None:
    if not keras.__version__.startswith("3."):
        raise ValueError(f"it knows Keras 3, and this is {keras.__version__}")
    channel.tell("framework")
    wrap(next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind)), "fit", _on_fit)


PATCHES = {"keras": patch}
