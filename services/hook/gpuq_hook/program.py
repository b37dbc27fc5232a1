"""Tells which of a job's programs this process belongs to, so that a save goes back only to its writer.

A job may run one script many times, as in a loop over seeds. Two runs are the same if their arguments,
their folder and the variables that the script names are, and as many such runs have come before each.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
import re
import sys
from contextlib import suppress
from typing import Any, NamedTuple, Sequence

from gpuq_hook import channel, names
from gpuq_hook.imports import ARGUMENTS, FIRST_FOLDER, FIRST_VARIABLES

RUN_VARIABLE = "GPUQ_HOOK_RUN"
CALL_VARIABLE = "GPUQ_HOOK_CALL"
MAX_SCRIPT = 1 << 20
# These differ between the ranks of one run, or between its attempts.
_PLACE_OPTION = re.compile(
    r"--((local|node|machine|global)[-_])?rank|--(master|main[-_]process|dist|rdzv)[-_]\w+"
)
_PLACE_VARIABLE = re.compile(
    r"\w*(RANK|WORLD_SIZE|PORT|ADDR|THREADS)|(GPUQ|CUDA|NCCL|TORCHELASTIC|CONDA)_\w+|SHLVL|_"
)


class Run(NamedTuple):
    """One run of a program, with all its ranks."""

    id: str
    script: str
    entry: str
    """The name of the script's file, or else -m or -c."""
    way: str = ""
    """The arguments that gpuq has added, as status shows them, with {checkpoint} not filled in."""
    how: str = ""
    """The same with the save's path."""
    ways: Sequence[Any] = ()
    """That way, and then the others that were found. A program no longer offers what it has been given."""


_run: Run | None = None
handed_over = ""
"""The path of the save that gpuq has given this process."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def job_folder() -> str:
    folder: str = channel.orders()["folders"][0]
    return folder


def in_job_folder(path: Any) -> str | None:
    """The path relative to the job's folder, or None if it lies elsewhere."""
    whole = os.path.abspath(os.fspath(path))
    folders = channel.orders()["folders"]
    for each, root in itertools.product((whole, os.path.realpath(whole)), folders):
        for top in (root, os.path.realpath(root)):
            if (each + "/").startswith(top + "/"):
                return str(os.path.relpath(each, top))
    return None


def place() -> tuple[int, int]:
    """The process's rank, and how many ranks there are."""
    group: Any = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return int(os.environ.get("RANK") or 0), 1


def is_helper() -> bool:
    """Whether another process of the same run has started this one, as a rank or a data loader."""
    is_spawned = ARGUMENTS[0] == "-c" and _program().startswith("from multiprocessing")
    return is_spawned or ({CALL_VARIABLE, "LOCAL_RANK"} <= FIRST_VARIABLES.keys())


def current() -> Run:
    global _run
    if _run is None and is_helper() and RUN_VARIABLE in FIRST_VARIABLES:
        _run = Run(*json.loads(FIRST_VARIABLES[RUN_VARIABLE]))
    if _run is None:
        command = digest(_script(), in_job_folder(FIRST_FOLDER), _arguments(), _variables())
        become(Run(f"{command}-{_count_run(command)}", _script(), os.path.basename(ARGUMENTS[0])))
    assert _run is not None
    return _run


def is_own(record: dict[str, Any]) -> bool:
    """The user has asked for another job's checkpoint, so for that the script need only be the same."""
    run = current()
    return bool(
        record["script"] == run.script if record["is_borrowed"] else record["run"] == run.id
    )


def may_load_in_full(path: Any) -> bool:
    """Since 2.6, PyTorch refuses a save with an object in it, such as a program's arguments, unless it
    is told otherwise. That guards against strangers' files, and not against a user's own saves.
    """
    is_path = isinstance(path, (str, os.PathLike))
    if not (handed_over and is_path and channel.orders()["trusts_saves"]):
        return False
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(handed_over)}/")


def way_id(way: str) -> str:
    return digest(current().id, way)


def is_declined(way: str) -> bool:
    return way_id(way) in channel.orders()["declined"]


def become(run: Run) -> None:
    global _run
    _run = run
    os.environ[RUN_VARIABLE] = json.dumps(run)


@functools.cache
def command_line() -> list[str]:
    """With Python's own name and options."""
    if hasattr(sys, "orig_argv"):
        return list(sys.orig_argv)
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def _program() -> str:
    """The script's path, or what follows -m or -c."""
    return command_line()[-len(ARGUMENTS)] if ARGUMENTS[0] in ("-m", "-c") else ARGUMENTS[0]


def _script() -> str:
    if ARGUMENTS[0] in ("-m", "-c"):
        return digest(_program())
    path = os.path.join(FIRST_FOLDER, _program())
    return in_job_folder(path) or os.path.basename(path)


def _arguments() -> list[str]:
    """Those that are the same on every rank and in every attempt."""
    words = ARGUMENTS[1:]
    added = channel.orders()["added"]
    for index in reversed(range(len(words)) if added else range(0)):
        if words[index : index + len(added)] == added:
            del words[index : index + len(added)]
            break
    kept = []
    rest = iter(words)
    for word in rest:
        name, has_value, _ = word.partition("=")
        if _PLACE_OPTION.fullmatch(name):
            if not has_value:
                next(rest, None)
            continue
        for folder in channel.orders()["folders"]:
            word = word.replace(folder, ".")
        kept.append(word)
    return kept


def _variables() -> list[tuple[str, str]]:
    """The variables that the script names, and that the job's own shell lines have set."""
    named: set[str] = set()
    with suppress(OSError, ValueError), open(os.path.join(FIRST_FOLDER, _program()), "rb") as file:
        named = set(re.findall(r"[\"'](\w+)[\"']", file.read(MAX_SCRIPT).decode("latin-1")))
    own = named.intersection(FIRST_VARIABLES).difference(channel.orders()["variables"])
    found = ((name, FIRST_VARIABLES[name]) for name in own if not _PLACE_VARIABLE.fullmatch(name))
    return sorted((name, value) for name, value in found if not value.startswith("/"))


def _count_run(command: str) -> int:
    """Returns how many runs of this command have come before in this attempt, on this rank."""
    rank = FIRST_VARIABLES.get("RANK", "") or FIRST_VARIABLES.get("LOCAL_RANK", "")
    count = 0
    while True:
        marker = channel.path_of(f"{names.WRITABLE}/run-{digest(command, rank)}-{count}")
        try:
            os.mkdir(marker)
            return count
        except FileExistsError:
            count += 1
