"""Tells which of a job's programs this process belongs to, so that a save goes back only to its writer.

A run's outline is its script, its folder, its arguments and the variables that the script names. Its
details are all the variables that the job's own shell lines have set. See identity.py.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import sys
from contextlib import suppress
from typing import Any, NamedTuple, Sequence

from gpuq_hook import channel, names
from gpuq_hook.identity import Identity, digest
from gpuq_hook.imports import ARGUMENTS, FIRST_FOLDER, FIRST_VARIABLES

RUN_VARIABLE = "GPUQ_HOOK_RUN"
CALL_VARIABLE = "GPUQ_HOOK_CALL"
MAX_SCRIPT = 1 << 20
# These differ between the ranks of one run, or between its attempts.
_PLACE_OPTION = re.compile(
    r"--(local|node|machine|global)[-_]rank|--(master|main[-_]process)[-_](addr|ip|port)"
    r"|--dist[-_]url|--rdzv[-_]\w+"
)
_PLACE_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)|\w+_NUM_THREADS"
    r"|(GPUQ|CUDA|NCCL|TORCHELASTIC|_?CONDA)_\w+|SHLVL|(OLD)?PWD|HOME|HOSTNAME|(PYTHON|LD_LIBRARY_)?PATH|_"
)


class Run(NamedTuple):
    """One run of a program, with all its ranks."""

    identity: Identity
    script: str
    is_first_of_script: bool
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
        identity, *rest = json.loads(FIRST_VARIABLES[RUN_VARIABLE])
        _run = Run(Identity(*identity), *rest)
    if _run is None:
        variables = _variables()
        named = _names_in_script()
        outline: list[Any] = [_script(), in_job_folder(FIRST_FOLDER), _arguments()]
        outline.append([each for each in variables if each[0] in named])
        identity = Identity.of(outline, variables, _count_run)
        is_first = not _count_run(_script())
        become(Run(identity, _script(), is_first, os.path.basename(ARGUMENTS[0])))
    assert _run is not None
    return _run


def about_run() -> dict[str, str]:
    """The fields by which is_own() knows a record."""
    run = current()
    return {"run": run.identity.exact, "first_run": run.identity.first, "script": run.script}


def is_own(record: dict[str, Any]) -> bool:
    run = current()
    if run.identity.is_same_as(record["run"], record["first_run"]):
        return True
    return (
        run.is_first_of_script
        and record["script"] == run.script
        and is_sole_borrowed(record, "run")
    )


def is_sole_borrowed(record: dict[str, Any], field: str) -> bool:
    """The user has asked for another job's checkpoint, and may have changed the command. That leaves no
    doubt only if that job has trained once with this script.
    """
    if not record["is_borrowed"]:
        return False
    alike = (each for each in channel.records("fingerprint") if each["script"] == record["script"])
    return (
        len({each[f"first_{field}"] or each[field] for each in alike if each["is_borrowed"]}) <= 1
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
    return digest(current().identity.lasting, way)


def is_declined(way: str) -> bool:
    return way_id(way) in channel.orders()["declined"]


def become(run: Run) -> None:
    global _run
    _run = run
    os.environ[RUN_VARIABLE] = json.dumps(run)


@functools.lru_cache(maxsize=None)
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
        name, has_value, value = word.partition("=")
        # --rank may also be that of an adapter or a factorization.
        if _PLACE_OPTION.fullmatch(name) or (
            name == "--rank" and "GPUQ_NODE_ADDRESSES" in FIRST_VARIABLES
        ):
            value = value if has_value else next(rest, "")
            if name == "--rank" and value not in map(
                FIRST_VARIABLES.get, ("RANK", "GPUQ_NODE_RANK")
            ):
                kept += [name, value]
        else:
            kept.append(without_places(word))
    return kept


def without_places(text: str) -> str:
    """Leaves out the paths that differ from node to node."""
    for folder in channel.orders()["folders"]:
        text = text.replace(folder, ".")
    home = FIRST_VARIABLES.get("HOME", "/")
    return text if home == "/" else text.replace(home, "~")


def _variables() -> list[list[str]]:
    own = FIRST_VARIABLES.keys() - channel.orders()["variables"]
    chosen = sorted(name for name in own if not _PLACE_VARIABLE.fullmatch(name))
    return [[name, without_places(FIRST_VARIABLES[name])] for name in chosen]


def _names_in_script() -> set[str]:
    with suppress(OSError, ValueError), open(os.path.join(FIRST_FOLDER, _program()), "rb") as file:
        return set(re.findall(r"[\"'](\w+)[\"']", file.read(MAX_SCRIPT).decode("latin-1")))
    return set()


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
