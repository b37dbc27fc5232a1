"""Gives a resumed program the arguments that options.py found when the program last saved."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from gpuq_hook import channel, options, program
from gpuq_hook.state import verdicts

MAX_DECLINED_IF_ENDED = 3


def add_resume_arguments() -> None:
    """Adds to sys.argv the first way that has not been declined. The program has not begun yet."""
    if program.is_helper() or not channel.orders()["may_choose"]:
        return
    newest = next(filter(program.is_own, channel.records("fingerprint")), None)
    if newest is None or (newest["call"] and not program.is_declined(newest["way"])):
        return
    save = channel.orders()["saves"].get(newest["run"])
    # A run that has ended needs its save only to end again at once, which is not worth many tries.
    has_ended = program.current().identity.has_ended
    if has_ended and len(channel.orders()["declined"]) >= MAX_DECLINED_IF_ENDED:
        return
    for way in newest["ways"][: 1 if has_ended else None] if save else ():
        label = options.show(way)
        if not program.is_declined(label) and (added := _fill(way, save)):
            how = f"with {' '.join(added)}".replace(program.job_folder() + "/", "")
            went_on = len(newest["views"]) > 1 and not has_ended
            channel.tell("trying", way=program.way_id(label), how=how, needs_step=went_on)
            ways = [way, *(each for each in newest["ways"] if each != way)]
            program.become(program.current()._replace(way=label, how=how, ways=ways))
            program.handed_over = os.path.join(program.job_folder(), save["path"])
            place = 1 if way["goes_first"] else len(sys.argv)
            sys.argv[place:place] = added
            atexit.register(channel.carefully, verdicts.judge_without_a_step)
            return


def _fill(way: dict[str, Any], save: dict[str, Any]) -> list[str] | None:
    words: list[str] = way["arguments"]
    if save["step"] is None and any("{step}" in word for word in words):
        return None
    if "/" not in save["path"] and any("{folder}" in word for word in words):
        return None
    path = os.path.join(program.job_folder(), save["path"])
    values = {"checkpoint": path, "folder": os.path.dirname(path), "step": save["step"]}
    return [word.format_map(values) for word in words]
