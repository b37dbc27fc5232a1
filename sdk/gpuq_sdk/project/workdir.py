"""Decides which files of a workdir travel with the job.

Inside a checkout that is git's own answer, so whatever rule keeps a key out of the repository also
keeps it off a rented machine. Elsewhere, the folder's .gitignore files are read here. A .env file
travels only if git tracks it. Then .gpuqignore has the last word: its lines leave more out, and its
! lines bring files back.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from pathspec import GitIgnoreSpec

from gpuq_sdk.contract.values import is_ignore_pattern
from gpuq_sdk.project import documents, git
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.tool_folders import is_tool_folder

RESERVED = (b"input", b"output")
_ENV_FILE = re.compile(rb"\.envrc|\.env(\.(?!example|sample|template).+)?")


class _Patterns:
    """The ignore files of one name throughout a workdir. The nearest that has a match decides."""

    def __init__(self, root: bytes, name: bytes) -> None:
        self._root = root
        self._name = name
        self._by_folder: dict[bytes, GitIgnoreSpec | None] = {}

    def ignores(self, path: bytes, is_folder: bool) -> bool | None:
        """False if a ! line names the path, and None if no line does."""
        for spec, rest in self._above(path):
            verdict = spec.check_file(os.fsdecode(rest) + ("/" if is_folder else "")).include
            if verdict is not None:
                return verdict
        return None

    def may_bring_back(self, folder: bytes) -> bool:
        """Whether a ! line could name something inside this folder."""
        specs = (spec for spec, _ in self._above(folder + b"/"))
        return any(pattern.include is False for spec in specs for pattern in spec.patterns)

    def _above(self, path: bytes) -> list[tuple[GitIgnoreSpec, bytes]]:
        """The files that apply to a path, nearest first, each with the path as seen from it."""
        parts = path.split(b"/")
        found = []
        for depth in reversed(range(len(parts))):
            folder = b"/".join(parts[:depth])
            if folder not in self._by_folder:
                self._by_folder[folder] = self._load(folder)
            if (spec := self._by_folder[folder]) is not None:
                found.append((spec, b"/".join(parts[depth:])))
        return found

    def _load(self, folder: bytes) -> GitIgnoreSpec | None:
        file = Path(os.fsdecode(os.path.join(self._root, folder, self._name)))
        if not file.is_file():
            return None
        lines = documents.read_text(file, "ignore file").split("\n")
        return GitIgnoreSpec.from_lines(filter(is_ignore_pattern, lines))


class Workdir:
    """A workdir as it was when this was made."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self._root = os.fsencode(path)
        self._note = note
        self._own = _Patterns(self._root, b".gpuqignore")
        self._gitignore: _Patterns | None = None
        self._ignored: set[bytes] = set()
        """What git ignores. It includes whatever has been seen inside such a folder."""
        self._searched: set[bytes] = set()
        """Ignored folders that were entered only to look for files to bring back."""
        self.left_out: list[bytes] = []
        """The ignored files and folders, without what is inside those."""
        self.env_files: list[bytes] = []
        """The .env files that were left out because git does not track them."""
        if git.is_in_checkout(path) and not git.is_installed():
            note("git is not installed, so only the .gitignore files inside the workdir count")
        if not self._ask_git(b""):
            self._gitignore = _Patterns(self._root, b".gitignore")
        self.tree = self._without_empty_searches(trees.scan(self._root, self._keeps))

    def _ask_git(self, folder: bytes) -> bool:
        path = Path(os.fsdecode(os.path.join(self._root, folder)))
        found = git.ignored_in(path) if git.is_in_checkout(path) and git.is_installed() else None
        self._ignored.update(os.path.join(folder, each) for each in found or ())
        return found is not None

    def _keeps(self, path: bytes, is_folder: bool) -> bool:
        if os.path.basename(path) == b".git":
            return False
        whole = os.path.join(self._root, path)
        by_git = self._git_ignores(path, is_folder)
        by_own = self._own.ignores(path, is_folder)
        ignored = by_git if by_own is None else by_own
        if path in RESERVED:
            if not ignored:
                self._note(
                    f"the workdir's own {path.decode()}/ is left out: gpuq makes that folder"
                )
            return False
        if ignored and is_folder and self._may_hold_exceptions(path) and not is_tool_folder(whole):
            self._searched.add(path)
        elif ignored:
            self.left_out.append(path)
            return False
        is_env_file = (
            by_own is None and not is_folder and _ENV_FILE.fullmatch(os.path.basename(path))
        )
        if is_env_file and not git.is_tracked(Path(os.fsdecode(whole))):
            self.env_files.append(path)
            return False
        if is_folder and not by_git and os.path.exists(whole + b"/.git"):
            self._ask_git(path)  # A submodule or a nested checkout has rules of its own.
        return True

    def _git_ignores(self, path: bytes, is_folder: bool) -> bool:
        if os.path.dirname(path) in self._ignored:
            self._ignored.add(path)
        if path in self._ignored:
            return True
        return self._gitignore is not None and bool(self._gitignore.ignores(path, is_folder))

    def _may_hold_exceptions(self, folder: bytes) -> bool:
        sources = [self._own, self._gitignore] if self._gitignore else [self._own]
        return any(each.may_bring_back(folder) for each in sources)

    def _without_empty_searches(self, tree: Tree) -> Tree:
        occupied: set[bytes] = set()
        for path in reversed(list(tree.nodes)):
            if path in self._searched and path not in occupied:
                del tree.nodes[path]
            else:
                occupied.add(os.path.dirname(path))
        return tree
