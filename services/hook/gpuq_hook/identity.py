"""Decides whether a run of a program, or a call of a training function, is one of an earlier attempt.

A job may train many times, and skip what it has finished when it resumes. A save that went to the wrong
training would pass every check, so in doubt it goes to none.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any, Callable, NamedTuple

from gpuq_hook import channel


class Identity(NamedTuple):
    """Its *outline* is what never changes between attempts. Its *details* may, as a time in a name does."""

    exact: str
    """A digest of both, and of how many with both the same have come before."""
    first: str
    """A digest of the outline if none with that has come before, or else ""."""
    lasting: str
    """A digest of the outline, and of how many with that have come before."""

    @classmethod
    def of(cls, outline: Any, details: Any, count: Callable[[str], int]) -> Identity:
        """`count` returns how often it has been called with this text before."""
        rough, fine = digest(outline), digest(outline, details)
        before = count(rough)
        return cls(digest(fine, count(fine)), "" if before else rough, digest(rough, before))

    def is_same_as(self, exact: str, first: str) -> bool:
        """The outline is enough only for the first of its kind, while the job cannot have skipped that."""
        return exact == self.exact or (
            bool(first) and first == self.first and not _has_ended("first", first)
        )

    @property
    def has_ended(self) -> bool:
        return _has_ended("exact", self.exact)

    def note_end(self) -> None:
        data = {"kind": "end", "exact": self.exact, "first": self.first}
        channel.tell("record", id=f"end-{self.exact}", series=f"end {self.exact}", data=data)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def _has_ended(field: str, value: str) -> bool:
    return any(record[field] == value for record in channel.records("end"))
