"""One call of a framework's training function, and the saves that it can resume from.

A script may train several times, and skip what it has finished. So a call is known by where in the
script it is made, with the values of the loops around it, and by its settings.
"""

from __future__ import annotations

import ast
import inspect
import json
import linecache
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from gpuq_hook import channel, names, program
from gpuq_hook.imports import FIRST_VARIABLES

KEPT_CALLS = 3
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

    def __init__(self, framework: str, key: str, how: str = "") -> None:
        self.framework = framework
        self.key = key
        self.how = how
        """How gpuq has resumed it, if it has."""
        self.can_be_asked = False
        self.step: int | None = None
        """The framework's own count, which its adapter keeps up to date."""

    @property
    def own_folder(self) -> str:
        return os.path.join(program.job_folder(), names.OWN_SAVES, self.key)

    def owns(self, record: dict[str, Any]) -> bool:
        if record["is_borrowed"]:
            is_first = sum(_made.values()) <= 1
            return is_first and program.is_own(record) and record["framework"] == self.framework
        return bool(record["call"] == self.key)

    def newest_save(self) -> Save | None:
        """The save to resume from, unless the user has chosen a way or this one has been declined."""
        if not channel.orders()["may_choose"] or program.is_declined(self.key):
            return None
        for record in filter(self.owns, channel.records("save")):
            path = os.path.join(program.job_folder(), record["path"])
            if os.path.exists(os.path.join(path, record["marker"]).rstrip("/")):
                return Save(path, record["step"], record["is_last"])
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
        if (inside := program.in_job_folder(path)) is None or program.place()[0]:
            return
        run = program.current()
        record = {"kind": "save", "run": run.id, "script": run.script, "call": self.key}
        record.update({"framework": self.framework, "path": inside, "marker": marker})
        data = {**record, "step": step, "is_last": is_last}
        channel.tell("record", id=program.digest(data), series=f"save {self.key}", data=data)

    def delete_own_saves_but(self, kept: str) -> None:
        """Also deletes those of all but the last few calls."""
        top = os.path.dirname(self.own_folder)
        folders = sorted((each.path for each in os.scandir(top)), key=os.path.getmtime)
        doomed = [each for each in folders[:-KEPT_CALLS] if each != self.own_folder]
        doomed += [each.path for each in os.scandir(self.own_folder) if each.path != kept]
        for path in doomed:
            shutil.rmtree(path, ignore_errors=True)

    def _publish(self) -> None:
        os.environ[program.CALL_VARIABLE] = json.dumps([self.framework, self.key, self.how])


@contextmanager
def begin(framework: str, settings: Any) -> Iterator[Call]:
    """`settings` tell this call from others at the same place, and must be the same in every attempt."""
    global _active
    outer = _active
    alike = program.digest(framework, _place_in_script(), _plain(settings))
    _made[alike] += 1
    call = _active = Call(framework, program.digest(program.current().id, alike, _made[alike]))
    call._publish()
    try:
        yield call
    finally:
        _active = outer
        os.environ.pop(program.CALL_VARIABLE, None)


def current() -> Call | None:
    global _active
    is_inherited = program.CALL_VARIABLE in FIRST_VARIABLES and program.CALL_VARIABLE in os.environ
    if _active is None and is_inherited and not _made and program.is_helper():
        _active = Call(*json.loads(FIRST_VARIABLES[program.CALL_VARIABLE]))
    return _active


def is_kept(path: Any) -> bool:
    """Whether a save of the job's own will be in its checkpoints, so that gpuq need not ask for one."""
    return "://" not in str(path) and program.in_job_folder(path) is not None


def floats_among(settings: Any) -> dict[str, float]:
    """Such as a learning rate. Names and seeds are left out, since they may be made anew for each run."""
    return {str(name): value for name, value in dict(settings).items() if type(value) is float}


def _place_in_script() -> list[Any]:
    """The lines of the job's own code that lead to the call, with the variables of their loops."""
    place = []
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith("<") and "site-packages" not in file and program.in_job_folder(file):
            place.append([frame.f_code.co_name, frame.f_lineno, _loop_values(frame)])
        frame = frame.f_back
    return place


def _loop_values(frame: FrameType) -> list[Any]:
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    values = []
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For) and loop.lineno < frame.f_lineno <= (loop.end_lineno or 0):
            targets = (each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name))
            values += [_plain(frame.f_locals.get(name)) for name in targets]
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, (str, os.PathLike)):
        return os.fspath(value).replace(program.job_folder(), ".")
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, dict):
        return [[str(key), _plain(each)] for key, each in list(value.items())[:200]]
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value[:200]]
    if type(value).__module__ == "numpy" and hasattr(value, "flat"):
        return _plain(value.flat[:200].tolist())
    return getattr(value, "__name__", type(value).__name__)
