"""Tells from the start of a file what kind of state it holds. Nothing is unpickled or parsed.

torch.save() writes the names of all entries before any tensor, so they are found near the start.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from gpuq_sdk.contract.units import KIB, MIB
from gpuq_sdk.snapshot.tree import open_file

START = 64 * KIB
HEAD = 4 * MIB
_ZIP_OR_PICKLE = (b"PK", b"\x80")
_OPTIMIZER = (b"param_groups", b"exp_avg", b"momentum_buffer", b"opt_state")
_WEIGHTS = re.compile(rb"weight(?!_)|_metadata|kernel")
_ONE_LINE = re.compile(rb"[^\0\n{\[]*[./][^\0\n]*\n?")


class Contents(NamedTuple):
    """What a file was found to hold."""

    has_optimizer: bool = False
    has_weights: bool = False
    is_pointer: bool = False
    """It holds only the path of another file."""


def look_into(path: bytes) -> Contents:
    with suppress(OSError), open_file(path) as file:
        head = file.read(START) or b""
        if head.startswith(_ZIP_OR_PICKLE):
            head += file.read(HEAD - START) or b""
        if b"\0" not in head:  # It is text, in which those names would be settings.
            return Contents(is_pointer=len(head) < 4 * KIB and bool(_ONE_LINE.fullmatch(head)))
        return Contents(any(name in head for name in _OPTIMIZER), bool(_WEIGHTS.search(head)))
    return Contents()
