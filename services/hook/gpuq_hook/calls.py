"""One call of a framework's training function, and the saves that it can resume from.

A call's outline is its place in the script, with the values of the loops around it, and its numeric
settings. Its details are its other settings, and the arguments of the functions around it. See
identity.py.
"""

from __future__ import annotations

import ast
import inspect
import json
import linecache
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import PurePath
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from gpuq_hook import channel, names, program
from gpuq_hook.identity import Identity, digest
from gpuq_hook.imports import FIRST_VARIABLES

KEPT_CALLS = 3
MAX_ITEMS = 200
_made: Counter[str] = Counter()
_active: Call | None = None


class Save(NamedTuple):
    """What an adapter hands to its framework."""

    path: str
    step: int
    is_last: bool
    """The call was about to end when it wrote this."""


class Call:
    """A process that the framework starts for another rank finds it in a variable."""

    def __init__(self, framework: str, identity: Identity, how: str = "") -> None:
        self.framework = framework
        self.identity = identity
        self.key = identity.lasting
        """It names the way of resuming this call through its framework."""
        self.how = how
        """How gpuq has resumed it, if it has."""
        self.can_be_asked = False
        self.step: int | None = None
        """The framework's own count, which its adapter keeps up to date."""

    @property
    def own_folder(self) -> str:
        """It is the same on all ranks, whose details may differ. So each keeps its own records, too."""
        return os.path.join(program.job_folder(), names.OWN_SAVES, program.way_id(self.key))

    @property
    def plan(self) -> str:
        asks = ", which also saves when gpuq asks" if self.can_be_asked else ""
        return f"through {self.framework}{asks}"

    def about(self) -> dict[str, str]:
        """The fields by which owns() knows a record."""
        fields = {"call": self.identity.exact, "first_call": self.identity.first}
        return {**program.about_run(), **fields, "way": self.key, "framework": self.framework}

    def owns(self, record: dict[str, Any]) -> bool:
        if record["framework"] != self.framework or not program.is_own(record):
            return False
        if self.identity.is_same_as(record["call"], record["first_call"]):
            return True
        return _made[""] <= 1 and program.is_sole_borrowed(record, "call")

    def newest_save(self) -> Save | None:
        """The save to resume from, unless the user has chosen a way or this one has been declined."""
        if not channel.orders()["may_choose"] or program.is_declined(self.key):
            return None
        for record in filter(self.owns, channel.records("save")):
            path = os.path.join(program.job_folder(), record["path"])
            if os.path.exists(os.path.join(path, record["marker"]).rstrip("/")):
                # A job that goes on from another's may have been given more steps.
                return Save(path, record["step"], record["is_last"] and not record["is_borrowed"])
        return None

    def resumes(self, save: Save, remark: str = "") -> None:
        """Call once the framework has been told to load the save."""
        path = program.in_job_folder(save.path) or ""
        source = "a save that gpuq asked for" if path.startswith(names.OWN_SAVES) else path
        self.how = f"through {self.framework}, from {source}{remark}"
        self.step = save.step
        program.handed_over = save.path
        channel.tell("trying", way=program.way_id(self.key), how=self.how, needs_step=False)
        self._publish()

    def note_save(self, path: Any, step: int, marker: str = "", *, is_last: bool = False) -> None:
        """Call once a save with the whole training state has been written. `marker` is its last file."""
        if self.how:  # It is training, even if the hook cannot see its steps.
            channel.tell("passed", way=program.way_id(self.key))
        if (inside := program.in_job_folder(path)) is None:
            return
        data = {"kind": "save", **self.about(), "path": inside, "marker": marker, "step": step}
        series = f"save {self.identity.exact}"
        channel.tell("record", id=digest(data), series=series, data={**data, "is_last": is_last})

    def delete_own_saves_but(self, kept: str) -> None:
        """Also deletes those of all but the last few calls."""
        top = os.path.dirname(self.own_folder)
        folders = sorted((each.path for each in os.scandir(top)), key=os.path.getmtime)
        doomed = [each for each in folders[:-KEPT_CALLS] if each != self.own_folder]
        doomed += [each.path for each in os.scandir(self.own_folder) if each.path != kept]
        for path in doomed:
            shutil.rmtree(path, ignore_errors=True)

    def _publish(self) -> None:
        os.environ[program.CALL_VARIABLE] = json.dumps([self.framework, self.identity, self.how])


@contextmanager
def begin(framework: str, settings: Any, details: Any = None) -> Iterator[Call]:
    """`settings` must be the same in every attempt, while `details` such as a seed may be made anew."""
    global _active
    outer = _active
    frames = _own_frames()
    run = program.current().identity
    outline = [
        framework,
        program.current().script,
        _plain(settings),
        [_place_of(each) for each in frames],
    ]
    own = Identity.of(outline, [run.exact, _plain(details), [*map(_arguments_of, frames)]], _count)
    _count("")
    first = own.first and digest(run.first or run.exact, own.first)
    call = _active = Call(framework, own._replace(first=first))
    call._publish()
    try:
        yield call
        call.identity.note_end()
    finally:
        _active = outer
        os.environ.pop(program.CALL_VARIABLE, None)


def current() -> Call | None:
    global _active
    is_inherited = program.CALL_VARIABLE in FIRST_VARIABLES and program.CALL_VARIABLE in os.environ
    if _active is None and is_inherited and not _made and program.is_helper():
        framework, identity, how = json.loads(FIRST_VARIABLES[program.CALL_VARIABLE])
        _active = Call(framework, Identity(*identity), how)
    return _active


def is_kept(path: Any) -> bool:
    """Whether a save of the job's own will be in its checkpoints, so that gpuq need not ask for one."""
    return "://" not in str(path) and program.in_job_folder(path) is not None


def floats_among(settings: Any) -> dict[str, float]:
    """Such as a learning rate. Names and seeds are left out, since they may be made anew for each run."""
    return {str(name): value for name, value in dict(settings).items() if type(value) is float}


def _count(text: str) -> int:
    _made[text] += 1
    return _made[text] - 1


def _own_frames() -> list[FrameType]:
    """Those on the stack that run the job's own code."""
    found = []
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith("<") and "site-packages" not in file and program.in_job_folder(file):
            found.append(frame)
        frame = frame.f_back
    return found


def _place_of(frame: FrameType) -> list[Any]:
    """Its line, and the values of the variables of each loop around that."""
    heads: list[ast.AST] = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if getattr(node, "lineno", 0) <= frame.f_lineno <= getattr(node, "end_lineno", 0):
            heads += [node.target] if isinstance(node, ast.For) else []
            heads += [node.test] if isinstance(node, ast.While) else []
            heads += [each.target for each in getattr(node, "generators", ())]
    variables = (each.id for head in heads for each in ast.walk(head) if isinstance(each, ast.Name))
    return [frame.f_lineno, [_plain(frame.f_locals.get(name)) for name in variables]]


def _arguments_of(frame: FrameType) -> list[Any]:
    return [_plain(frame.f_locals.get(name), depth=2) for name in inspect.getargvalues(frame).args]


def _plain(value: Any, depth: int = 4) -> Any:
    """As much of a value as is the same in another process, and can be read without running its code."""
    if isinstance(value, (str, PurePath)):
        return program.without_places(str(value))
    if value is None or isinstance(value, (int, float)):
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "flat"):
        value = value.flat[:MAX_ITEMS].tolist()
    elif isinstance(value, (type, FunctionType)):
        return value.__name__
    elif type(value).__name__ == "DictConfig":
        value = sys.modules["omegaconf"].OmegaConf.to_container(value)
    elif not isinstance(value, (dict, list, tuple)):
        fields = getattr(value, "__dict__", {})
        value = {name: each for name, each in fields.items() if not name.startswith("_")} or type(
            value
        )
    if not depth or isinstance(value, type):
        return getattr(value, "__name__", "")
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [[_plain(key, 0), _plain(each, depth - 1)] for key, each in islice(items, MAX_ITEMS)]
