"""Reads the fields of messages, and gives a model as `gpuqctl --json` prints it."""

import math
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self


class OpenEnum(StrEnum):
    """An enum that keeps a newer coordinator's unknown value as its number, in a string."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not (isinstance(value, str) and value.isdigit()):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = value
        return unknown


def to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [to_json(each) for each in value]
    if isinstance(value, dict):
        return {name: to_json(each) for name, each in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has neither NaN nor infinity.
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if is_dataclass(value):
        shown = (each.name for each in fields(value) if each.metadata.get("json", True))
        return {name: to_json(getattr(value, name)) for name in shown}
    return value


def name_of(enum: Any, number: int, prefix: str) -> str | None:
    """Returns an enum value's name, its number as text if it is unknown, or None for 0."""
    value = enum.DESCRIPTOR.values_by_number.get(number)
    return (value.name.removeprefix(prefix) if value else str(number)) if number else None


def optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def time_of(message: Any, name: str) -> datetime | None:
    stamp = optional(message, name)
    return None if stamp is None else datetime.fromtimestamp(stamp.seconds + stamp.nanos / 1e9, UTC)
