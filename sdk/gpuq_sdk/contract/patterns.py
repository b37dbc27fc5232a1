"""The patterns of --metric. They are RE2's, whose matching takes time in proportion to the text."""

from typing import Any, NamedTuple

from gpuq_sdk.contract.series import MAX_NAME
from gpuq_sdk.errors import InvalidArgumentError, LimitError

MAX_PATTERNS = 16
MAX_PATTERN = 1000
# The time to compile grows with the square of the result's size, and no other thread runs meanwhile.
# So a first try gets this many bytes. The second gets more, which the matching uses as a cache.
MAX_COMPILED = 32_000
_EXAMPLE = "'loss=loss ([0-9.e+-]+)'"


class Pattern(NamedTuple):
    """A compiled pattern, which searches bytes and never matches across lines."""

    regex: Any
    value_group: int
    step_group: int
    """0 if it has no group named `step`."""


def compile_pattern(name: str, text: str) -> Pattern:
    import re2

    if not 0 < len(name) <= MAX_NAME or not name.isprintable() or name.startswith("-"):
        raise InvalidArgumentError(
            f"{name[:40]!r} cannot name a metric; use up to {MAX_NAME} printable characters, "
            "without a dash in front"
        )
    if len(text) > MAX_PATTERN:
        raise LimitError(f"the pattern of {name} is over {MAX_PATTERN:,} characters; shorten it")
    trial, options = re2.Options(), re2.Options()
    trial.max_mem, trial.log_errors = MAX_COMPILED, False
    options.never_nl, options.log_errors = True, False
    try:
        re2.compile(text.encode(), trial)
        regex = re2.compile(b"(?m)" + text.encode(), options)
    except re2.error as error:
        why = error.args[0].decode(errors="replace")[:200]
        if "too large" in why:
            raise LimitError(
                f"the pattern of {name} is too complex; write * or + in place of large counts like {{500}}"
            ) from None
        raise InvalidArgumentError(
            f"the pattern of {name} does not compile ({why}); write it like {_EXAMPLE}, in RE2's "
            "syntax, which has no look-around and no back-references"
        ) from None
    step = regex.groupindex.get(b"step", 0)
    value = 2 if step == 1 else 1
    if regex.groups < value:
        raise InvalidArgumentError(
            f"the pattern of {name} has no group for the value; put the number in parentheses, "
            f"like {_EXAMPLE}"
        )
    return Pattern(regex, value, step)
