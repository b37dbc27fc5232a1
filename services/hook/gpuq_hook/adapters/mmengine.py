"""Resumes mmengine's Runner, and so mmdetection and its relatives, as their --resume does."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from gpuq_hook import calls
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.state import verdicts


def _on_train(invocation: Invocation) -> Iterator[None]:
    runner = invocation.args[0]
    with calls.begin("mmengine", type(runner.model).__name__, runner.work_dir) as call:
        if (save := call.newest_save()) and not runner._has_loaded:
            runner._resume, runner._load_from = True, save.path
            call.resumes(save)
        yield
        verdicts.judge_without_a_step()


def _on_save(invocation: Invocation) -> Iterator[None]:
    runner, call = invocation.args[0], calls.current()
    if call is None:
        return
    counted = (invocation.get("meta") or {}).get("iter")
    call.step = counted or runner.iter + (0 if invocation.get("by_epoch", True) else 1)
    yield
    if invocation.get("save_optimizer", True):
        call.note_save(
            os.path.join(invocation.get("out_dir"), invocation.get("filename")), call.step
        )


def patch(module: Any) -> None:
    wrap(module.Runner, "save_checkpoint", _on_save)
    wrap(module.Runner, "train", _on_train)


PATCHES = {"mmengine.runner.runner": patch}
