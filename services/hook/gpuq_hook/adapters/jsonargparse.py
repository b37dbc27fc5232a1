"""Remembers jsonargparse's parsers for options.py, as argparse.py does."""

from __future__ import annotations

from typing import Any, Iterator

from gpuq_hook import imports
from gpuq_hook.patching import Invocation, wrap


def _on_parse(call: Invocation) -> Iterator[None]:
    yield
    imports.parsers.insert(0, (call.args[0], call.result))
    del imports.parsers[imports.MAX_PARSERS :]


def patch(module: Any) -> None:
    wrap(module.ArgumentParser, "parse_args", _on_parse)


PATCHES = {"jsonargparse": patch}
