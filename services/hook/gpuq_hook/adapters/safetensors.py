"""Counts a safetensors file as a save, as torch.py does for torch.save()."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpuq_hook.patching import Invocation, wrap


def _on_save(call: Invocation) -> Iterator[None]:
    from gpuq_hook.adapters.torch import before_save

    before_save()
    yield


def patch(module: Any) -> None:
    wrap(module, "save_file", _on_save)


PATCHES = {"safetensors.torch": patch}
