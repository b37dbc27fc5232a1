"""Leads a job's libraries to its user's cache on the node, so that models and kernels outlast the job."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FOLDER = "GPUQ_CACHE_DIR"


@dataclass(frozen=True)
class _Kind:
    """One library's cache."""

    variable: str
    usual: str
    """Where the library keeps it, below the home folder."""
    others: tuple[tuple[str, str], ...] = ()
    """The other variables that move it, each with its place below their folder."""


_KINDS = (
    _Kind(
        "HF_HUB_CACHE",
        ".cache/huggingface/hub",
        (
            ("HUGGINGFACE_HUB_CACHE", ""),
            ("TRANSFORMERS_CACHE", ""),
            ("HF_HOME", "hub"),
            ("XDG_CACHE_HOME", "huggingface/hub"),
        ),
    ),
    _Kind(
        "HF_DATASETS_CACHE",
        ".cache/huggingface/datasets",
        (("HF_HOME", "datasets"), ("XDG_CACHE_HOME", "huggingface/datasets")),
    ),
    _Kind("TORCH_HOME", ".cache/torch", (("XDG_CACHE_HOME", "torch"),)),
    _Kind("TRITON_CACHE_DIR", ".triton/cache", (("TRITON_HOME", ".triton/cache"),)),
    _Kind("TORCHINDUCTOR_CACHE_DIR", ".cache/torchinductor"),
    _Kind("CUDA_CACHE_PATH", ".nv/ComputeCache"),
)
USUAL_PLACES = [kind.usual for kind in _KINDS]


def own_places(given: Mapping[str, str], is_filled: Callable[[str], bool]) -> dict[str, str]:
    """The caches that these variables name, or that their home folder already has, by variable."""
    found = {}
    for kind in _KINDS:
        named = (
            os.path.join(given[name], below)
            for name, below in ((kind.variable, ""), *kind.others)
            if given.get(name)
        )
        usual = os.path.join(given.get("HOME", "/nowhere"), kind.usual)
        if place := next(named, usual if is_filled(usual) else ""):
            found[kind.variable] = os.path.normpath(place)
    return found


def managed(folder: Path, taken: Mapping[str, str]) -> dict[str, str]:
    """The variables for the caches that are not taken. `folder` is laid out like ~/.cache."""
    places = {k.variable: folder / k.usual.removeprefix(".cache/").lstrip(".") for k in _KINDS}
    return {FOLDER: str(folder)} | {name: str(places[name]) for name in places if name not in taken}


def is_filled(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entry.is_dir() for entry in entries)
    return False
