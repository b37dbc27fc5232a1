"""Remembers a program's parsers for options.py. Many short programs load this, so it imports little."""

from __future__ import annotations

from gpuq_hook import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def patch(argparse: Any) -> None:
    original = argparse.ArgumentParser.parse_known_args

    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        parsed = original(self, args, namespace)
        if args != [] and len(imports.parsers) < imports.MAX_PARSERS:
            imports.parsers.append((self, parsed[0]))
        return parsed

    argparse.ArgumentParser.parse_known_args = parse_known_args


PATCHES = {"argparse": patch}
