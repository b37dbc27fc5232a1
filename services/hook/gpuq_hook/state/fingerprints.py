"""Sends the worker a fingerprint for each save, and says from the first how the job will resume."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Sequence
from typing import Any

from gpuq_hook import calls, channel, options, program
from gpuq_hook.state import verdicts
from gpuq_hook.state.compare import Description

_NO_CALL = {"call": "", "first_call": "", "way": "", "framework": ""}
_plan = ""
_has_saved = False


def record(view: Sequence[Description], step: int, training: int = 0) -> dict[str, Any]:
    """`training` counts the models that the program has trained before this one."""
    global _has_saved
    run, call = program.current(), calls.current()
    rank, ranks = program.place()
    if not _has_saved:
        atexit.register(channel.carefully, _note_end)
    _has_saved = True
    # A path would hand the save to the program's first training. With a switch, the program decides.
    ways = [] if verdicts.finds_its_own_save else find_ways()
    ways = [way for way in ways if not training or options.names_no_save(way)]
    fingerprint = {
        "kind": "fingerprint",
        "id": os.urandom(6).hex(),
        **(call.about() if call else {**program.about_run(), **_NO_CALL}),
        "entry": run.entry,
        "training": training,
        "rank": rank,
        "ranks": ranks,
        "step": step if call is None or call.step is None else call.step,
        "views": [list(view)],
        "ways": ways,
    }
    send(fingerprint)
    return fingerprint


def find_ways() -> Sequence[Any]:
    """They are kept with the run, where the ranks that this process spawns find them too."""
    run = program.current()
    if not run.ways and (found := options.ways()):
        program.become(run._replace(ways=found))
    return program.current().ways


def _note_end() -> None:
    if not hasattr(sys, "last_value"):  # Python sets that when a program dies of an exception.
        program.current().identity.note_end()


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
        return call.plan
    if verdicts.finds_its_own_save:
        return "it finds its own save"
    for way in fingerprint["ways"]:
        if not program.is_declined(label := options.show(way)):
            trust = "has checked" if label == program.current().way else "has found and will check"
            return f"with {label}, which gpuq {trust}"
    if fingerprint["training"]:
        return "only if it finds its own saves, or is given --on-resume, since it trains several models"
    return (
        "only if it finds its own save, since gpuq has found no option that resumes it whole; "
        "otherwise it needs --on-resume, and --rehearse shows which"
    )
