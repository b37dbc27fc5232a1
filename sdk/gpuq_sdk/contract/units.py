"""Durations and sizes, as people type and read them."""

import re
from contextlib import suppress

from gpuq_sdk.errors import InvalidArgumentError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_NUMBER = r"(\d{1,15}(?:\.\d+)?|\.\d+)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_BYTES = {None: 1, "k": KIB, "m": MIB, "g": GIB, "t": 1024 * GIB}
_DURATION_PART = re.compile(rf"{_NUMBER}\s*(ms|[dhms])\s*")
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b?)|b)?")


def parse_duration(value: str | float) -> float:
    """Seconds in `90`, `90s`, `5m`, `1h30m` or `2d`."""
    if not isinstance(value, str):
        return float(value)
    text = value.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not 0 < len(text) < 100 or _DURATION_PART.sub("", text):
        raise InvalidArgumentError(
            f"{value[:40]!r} is not a duration; write it like 90, 90s, 5m, 1h30m or 2d"
        )
    return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(text))


def parse_size(value: str | int) -> int:
    """Bytes in `512M`, `24G`, `24GB` or `24GiB`. All units are binary."""
    if not isinstance(value, str):
        return value
    if match := _SIZE.fullmatch(value.strip().lower()):
        size = int(float(match[1]) * _BYTES[match[2]])
        if size < 1 << 63:
            return size
    raise InvalidArgumentError(f"{value[:40]!r} is not a size; write it like 512M, 24G or 24GiB")


def format_duration(seconds: float) -> str:
    """The two largest units, in a form that parse_duration reads."""
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1 if size < 100 else None):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def format_number(value: float) -> str:
    """A metric's value, to five digits. Whole numbers are written out."""
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.5g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def id_runs(ids: list[int]) -> list[list[int]]:
    """The first and the last of each run of consecutive ids."""
    runs: list[list[int]] = []
    for job_id in sorted(set(ids)):
        if runs and runs[-1][1] == job_id - 1:
            runs[-1][1] = job_id
        else:
            runs.append([job_id, job_id])
    return runs


def format_ids(ids: list[int], most: int = 6) -> str:
    """`job 7`, or `jobs 2-6, 9 and 12`."""
    runs = id_runs(ids)
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    if rest := sum(last - first + 1 for first, last in runs[most:]):
        parts.append(f"{rest:,} more")
    listed = ", ".join(parts[:-1]) + " and " + parts[-1] if len(parts) > 1 else "".join(parts)
    return ("job " if len(set(ids)) == 1 else "jobs ") + listed


def format_dollars(amount: float) -> str:
    """Such as $1.49. Amounts under ten cents get one more digit."""
    return f"${amount:.3f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def parse_dollars(value: str | float) -> float:
    """Reads an amount such as 1.50 or $1.50."""
    with suppress(ValueError):
        if 0 <= (amount := float(str(value).strip().removeprefix("$"))) < 1e12:
            return amount
    raise InvalidArgumentError(f"{str(value)[:40]!r} is not an amount; write it like 1.50")
