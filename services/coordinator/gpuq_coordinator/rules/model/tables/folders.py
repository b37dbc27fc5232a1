"""A table whose keys are paths."""

from typing import TypeVar

from sortedcontainers import SortedDict

T = TypeVar("T")


class Folders(SortedDict[str, T]):
    """Finds the records below a path without looking at the others."""

    def below(self, path: str) -> dict[str, T]:
        # "0" is the character that follows "/".
        return {key: self[key] for key in self.irange(f"{path}/", f"{path}0", (True, False))}
