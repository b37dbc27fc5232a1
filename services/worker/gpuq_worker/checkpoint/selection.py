"""What a job's --save and --exclude say about a path in its folder."""

import re
from collections.abc import Callable, Sequence

from gpuq_hook import names
from gpuq_sdk.snapshot.layout import INPUT, is_in_output

OWN_SAVES = names.OWN_SAVES.encode()


class Selection:
    """A *named* path is one in output/ or under a --save. It is kept whether or not the job wrote it."""

    def __init__(self, save: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.is_only_output = list(save) == ["output"]
        self._limits = bool(save) and "." not in save
        # A path such as run[1] also stands for itself.
        literal = (re.sub(r"[][\\*?]", r"\\\g<0>", path) for path in save)
        self._saved = _matcher([f"/{path}" for path in (*save, *literal) if path != "."])
        self.exclude = list(exclude)
        self._excluded = _matcher(exclude)

    def is_named(self, path: bytes) -> bool:
        return is_in_output(path) or bool(self._saved(path))

    def is_for_checkpoints(self, path: bytes) -> bool:
        return not self._limits or self.is_named(path) or path.partition(b"/")[0] == OWN_SAVES

    def excludes(self, path: bytes, is_folder: bool) -> bool | None:
        """Returns False if a pattern with ! names the path, and None if no pattern does."""
        return path == INPUT or self._excluded(path + b"/" if is_folder else path)


def _matcher(patterns: Sequence[str]) -> Callable[[bytes], bool | None]:
    if not patterns:
        return lambda path: None
    from pathspec import GitIgnoreSpec  # Most jobs have no pattern, and need not wait for this.

    def is_valid(pattern: str) -> bool:
        try:
            return bool(GitIgnoreSpec.from_lines([pattern]))
        except (ValueError, re.error):  # A path such as run[z-a] stands only for itself.
            return False

    spec = GitIgnoreSpec.from_lines(filter(is_valid, patterns))
    return lambda path: spec.check_file(path.decode(errors="replace")).include
