"""Sends the worker a fingerprint for each save, and says from the first how the job will resume."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from gpuq_hook import calls, channel, options, program
from gpuq_hook.state import verdicts
from gpuq_hook.state.compare import Description

_plan = ""


def record(view: Sequence[Description], step: int, training: int = 0) -> dict[str, Any]:
    """`training` counts the models that the program has trained before this one."""
    run, call = program.current(), calls.current()
    rank, ranks = program.place()
    # An option would hand the save to the program's first training.
    takes_options = not (training or verdicts.finds_its_own_save)
    fingerprint = {
        "kind": "fingerprint",
        "id": os.urandom(6).hex(),
        "run": run.id,
        "script": run.script,
        "entry": run.entry,
        "call": call.key if call else "",
        "framework": call.framework if call else "",
        "training": training,
        "rank": rank,
        "ranks": ranks,
        "step": step if call is None or call.step is None else call.step,
        "views": [list(view)],
        "ways": (run.ways or options.ways()) if takes_options else [],
    }
    send(fingerprint)
    return fingerprint


def send(fingerprint: dict[str, Any]) -> None:
    """It replaces what has been sent under the same id."""
    owner = fingerprint["call"] or fingerprint["run"]
    series = f"fingerprint {owner} {fingerprint['rank']}"
    channel.tell("record", id=fingerprint["id"], series=series, data=fingerprint)


def tell_plan(fingerprint: dict[str, Any], *, lacks_optimizer: bool) -> None:
    global _plan
    if lacks_optimizer:
        plan = (
            "not whole, since its saves so far lack the optimizer's state; have it save "
            "optimizer.state_dict() too, or give --on-resume to go on from its weights alone"
        )
    else:
        plan = _describe(fingerprint)
    if plan != _plan and not fingerprint["rank"]:
        _plan = plan
        is_warning = lacks_optimizer and not channel.orders()["has_on_resume"]
        channel.tell("plan", text=plan, is_warning=is_warning)


def _describe(fingerprint: dict[str, Any]) -> str:
    call = calls.current()
    if channel.orders()["has_on_resume"]:
        return "with its --on-resume, which gpuq will check"
    if call and not program.is_declined(call.key):
        asks = ", which also saves when gpuq asks" if call.can_be_asked else ""
        return f"through {call.framework}{asks}"
    if verdicts.finds_its_own_save:
        return "it finds its own save"
    for way in fingerprint["ways"]:
        if not program.is_declined(label := options.show(way)):
            trust = "has checked" if label == program.current().way else "has found and will check"
            return f"with {label}, which gpuq {trust}"
    return (
        "only if it finds its own save, since gpuq has found no option that resumes it whole; "
        "otherwise it needs --on-resume, and --rehearse shows which"
    )
