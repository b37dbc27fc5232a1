"""Has a resumed job go on with its Weights & Biases runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from gpuq_hook import calls
from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.trackers import Tracker

_tracker = Tracker("wandb")


def patch(wandb: Any) -> None:
    def on_init(call: Invocation) -> Iterator[None]:
        is_chosen = any(call.get(name) for name in ("resume_from", "fork_from"))
        is_chosen |= call.get("resume") in ("must", "never")
        if is_chosen or "WANDB_RUN_ID" in os.environ or "WANDB_SWEEP_ID" in os.environ:
            return
        if call.get("id") or (wandb.run is not None and not call.get("reinit")):
            return  # The job names its run itself, or gets the one that is open.
        config = call.get("config")
        numbers = calls.floats_among(config) if isinstance(config, dict) else None
        settings = [*(str(call.get(name)) for name in ("project", "name", "job_type")), numbers]
        if earlier := _tracker.earlier_id(settings):
            call.set("id", earlier)
            call.set("resume", "allow")
        yield
        _tracker.note(settings, call.result.id)

    wrap(wandb, "init", on_init)


PATCHES = {"wandb": patch}
