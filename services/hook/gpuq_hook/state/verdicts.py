"""Gives the verdict on a resume, and stops a program that gpuq has resumed in a way that is not whole."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gpuq_hook import calls, channel, program
from gpuq_hook.state import compare
from gpuq_hook.state.compare import Description, Match

KILL_WAIT_SECONDS = 600
describe_loaded: Callable[[], Sequence[Description]] = list
"""An adapter sets this. It describes the optimizers whose state has been loaded and not judged yet."""
finds_its_own_save = False
_passed: set[str] = set()


def has_records() -> bool:
    return bool(channel.orders()["records"])


def note_training() -> None:
    """Call once a training has begun, and has been judged if it could be."""
    if not program.place()[0]:
        channel.tell("training")


def judge(present: Sequence[Description], training: int, *, is_final: bool) -> Match | None:
    """Call before the first step of a training. Returns the fingerprint that it goes on from."""
    global finds_its_own_save
    rank, ranks = program.place()
    way, how = _chosen_way()
    recorded = [each for each in channel.records("fingerprint") if each["rank"] == rank]
    comparable = [each for each in recorded if each["ranks"] == ranks]
    own = list(filter(_is_own, comparable))
    match = compare.best(own, present) or _match_of_another_run(comparable, present)
    is_one_of_several = not calls.current() and (training or any(each["training"] for each in own))
    if own and is_one_of_several and _begins_anew(match, own, training, way):
        match, own = None, []
    if match is None and way and (calls.current() or not own) and not _is_unjudged(recorded, ranks):
        _pass(way, how, is_told=not rank)
    elif match is None and way:
        why = "its state is laid out otherwise than at the save, so it cannot be checked"
        channel.tell("declined", way=program.way_id(way), why=why)
        _wait_to_be_killed()
    elif match is not None:
        finds_its_own_save = not (match.missing or way or channel.orders()["added"])
        announce(match, is_final=is_final or bool(match.missing))
    return match if match and match.has_anything else None


def _begins_anew(
    match: Match | None, own: Sequence[dict[str, Any]], training: int, way: str
) -> bool:
    """Of several models in one program, one that has no save yet rightly begins from nothing, or from
    the weights of the one before.
    """
    if match is None:
        return True
    if compare.WEIGHTS in match.missing:
        return bool(way) or all(each["training"] != training for each in own)
    return bool(match.missing) and match.fingerprint["training"] < training


def announce(match: Match, *, is_final: bool = True) -> None:
    way, how = _chosen_way(is_late=True)
    verdict = "partial" if match.has_anything else "started_over"
    verdict = verdict if match.missing else "whole"
    channel.tell(
        "verdict",
        verdict=verdict,
        step=match.fingerprint["step"] if match.has_anything else 0,
        missing=match.missing,
        matched=match.matched,
        fingerprint=match.fingerprint["id"],
        way=program.way_id(way) if way else "",
        how=how,
        is_final=is_final,
    )
    _passed.add(way)
    if way and match.missing:
        _wait_to_be_killed()


def judge_without_a_step() -> None:
    """Call when a program or a call ends. It may have had no step left, or never have trained."""
    way, how = _chosen_way()
    if not way:
        return
    rank, _ = program.place()
    own = [e for e in channel.records("fingerprint") if e["rank"] == rank and _is_own(e)]
    present = [{**each, "has_exact_rates": False, "schedules": []} for each in describe_loaded()]
    # By now the job may have loaded its best weights, so its optimizer's state is evidence enough.
    matches = (match for match in (compare.one(each, present) for each in own) if match)
    match = next((m for m in matches if m.has_anything and compare.OPTIMIZER in m.matched), None)
    may_end = calls.current() is not None or program.current().identity.has_ended
    # An option that leaves steps undone is no way to resume. The worker sees that no step has come.
    if match and (may_end or len(match.fingerprint["views"]) == 1):
        announce(match._replace(missing=[]))
    elif may_end:
        _pass(way, how, is_told=calls.current() is not None and not rank)
    elif own and len(own[0]["views"]) == 1 and not _has_children():
        channel.tell("declined", way=program.way_id(way), why="it ended without loading its save")


def give_up() -> None:
    """Call when a fault keeps the hook from seeing any step. The job then runs on, unchecked."""
    way, how = _chosen_way()
    if way:
        _pass(way, how, is_told=True)


def _has_children() -> bool:
    """Whether ranks that this process has spawned may have done the training."""
    return "multiprocessing.popen_spawn_posix" in sys.modules


def _chosen_way(*, is_late: bool = False) -> tuple[str, str]:
    """The way that gpuq has chosen, and its description. Unless `is_late`, only until it has passed."""
    call, run = calls.current(), program.current()
    way, how = (call.key, call.how) if call and call.how else (run.way, run.how)
    return (way, how) if is_late or way not in _passed else ("", "")


def _is_own(fingerprint: dict[str, Any]) -> bool:
    if (call := calls.current()) is not None:
        return call.owns(fingerprint)
    return not fingerprint["call"] and program.is_own(fingerprint)


def _is_unjudged(recorded: Sequence[dict[str, Any]], ranks: int) -> bool:
    """An option has been guessed, and the number of ranks has changed since the save."""
    return calls.current() is None and any(each["ranks"] != ranks for each in recorded)


def _match_of_another_run(
    fingerprints: Sequence[dict[str, Any]], present: Sequence[Description]
) -> Match | None:
    """A shell script may resume with other arguments, or skip what is done.

    A later stage that only starts from an earlier one's weights is no resume, unless it is told to be.
    """
    match = compare.best(fingerprints, present)
    if match is None or not match.missing:
        return match
    given = os.environ.get("GPUQ_CHECKPOINT")
    is_told = channel.orders()["added"] or (given and any(given in word for word in sys.argv))
    return match if is_told and match.has_anything and not _passed else None


def _pass(way: str, how: str, *, is_told: bool) -> None:
    """Nothing can be compared here. Rank 0 may have the fingerprint, or the way is the framework's own."""
    _passed.add(way)
    call = calls.current()
    channel.tell("passed", way=program.way_id(way))
    if is_told:
        channel.tell(
            "verdict", verdict="unchecked", step=call.step if call else None, how=how, is_final=True
        )


def _wait_to_be_killed() -> None:
    """The worker ends the whole attempt. If this process only exited, a shell might go on."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    time.sleep(KILL_WAIT_SECONDS)
    os._exit(1)
