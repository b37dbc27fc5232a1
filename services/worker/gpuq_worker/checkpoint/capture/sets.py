"""Learns which files a job always saves together, to tell when it has written only some of them.

Files are known by their families: step-100/model.pt and step-200/model.pt are of one, while the
shards rank0.pt and rank1.pt are of two.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

MAX_SETS = 100
MAX_FAMILIES_IN_SAVE = 5000
_SHARD_OR_NUMBER = re.compile(
    rb"((?:rank|shard|rng_state|random_states|__)[-_]?\d+|\d+-of-\d+)|\d+(?:\.\d+)?", re.I
)
_STEP_NUMBER = re.compile(rb"(epoch|step|iter|checkpoint|ckpt|[-_=/]|^)#", re.I)
# Files named "best" join no set, since only some saves write them.
_SOMETIMES = re.compile(rb"best", re.I)

Save = Mapping[bytes, bool]
"""The families that were written, and for each whether it is a checkpoint format or large."""


def family(path: bytes) -> bytes:
    return _SHARD_OR_NUMBER.sub(lambda match: match[1] or b"#", path)


def _has_step(name: bytes) -> bool:
    return _STEP_NUMBER.search(name) is not None


@dataclass(frozen=True)
class Missing:
    """A family that a save lacks. `is_sure` if it is heavy, and has been in at least two saves."""

    family: bytes
    is_sure: bool


@dataclass
class _Set:
    """Families that have always been written together, each with whether it is heavy."""

    members: dict[bytes, bool]
    times_seen: int


class Sets:
    """Each family is in one set, whose members have so far been written all together or not at all."""

    def __init__(self) -> None:
        self._sets: list[_Set] = []

    def learn(self, save: Save) -> None:
        if not save or len(save) > MAX_FAMILIES_IN_SAVE:
            return
        new = {name: heavy for name, heavy in save.items() if not _SOMETIMES.search(name)}
        written, others = [], []
        for known in self._sets:
            inside = {name: new.pop(name) for name in known.members if name in new}
            outside = {name: heavy for name, heavy in known.members.items() if name not in inside}
            written.append(_Set(inside, known.times_seen + 1))
            others.append(_Set(outside, known.times_seen))
        sets = [*others, *written, _Set(new, 1)]
        self._sets = [each for each in sets if each.members][-MAX_SETS:]

    def missing_from(self, save: Save, heavy_only: bool = False) -> Missing | None:
        """Returns a family that belongs with a heavy file of this save but was not written.

        With `heavy_only`, a missing light file is ignored.
        """
        for known in self._sets:
            # Only families that agree in having a step number belong together: epoch3.pt beside
            # last.pt is a separate copy.
            numbered = {_has_step(name) for name in known.members if save.get(name)}
            for name, heavy in known.members.items():
                # A small file may have been written with the first save by chance.
                counts = heavy or (known.times_seen > 1 and not heavy_only)
                if counts and name not in save and _has_step(name) in numbered:
                    return Missing(name, is_sure=heavy and known.times_seen > 1)
        return None
