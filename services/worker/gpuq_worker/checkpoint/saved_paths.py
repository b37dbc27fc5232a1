"""Decides which files of a job's folder are kept: output/, and what --save names or gpuq finds.

Paths are relative to the job's folder. They are found by walking down from there, through no
symlink but output/ itself, so no --save can name anything outside that folder.
"""

import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.layout import OUTPUT, is_in_output
from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.tree import Node, Tree, look_up
from gpuq_sdk.tool_folders import is_tool_folder
from gpuq_sdk.units import GIB, format_size
from gpuq_worker.checkpoint import saves
from gpuq_worker.checkpoint.baseline import OWN_FOLDERS, Baseline, scan_project
from gpuq_worker.checkpoint.capture import kinds
from gpuq_worker.checkpoint.capture.kinds import FileKind
from gpuq_worker.checkpoint.credentials import Credentials
from gpuq_worker.checkpoint.model_search import ModelSearch

EVERYTHING = "."
MAX_FOUND = 50 * GIB
_WILDCARD = re.compile(rb"[*?\[]")


def covers(patterns: Sequence[str], path: bytes) -> bool:
    """Whether one of these --save patterns names the path, or a folder above it."""

    def matches(wanted: list[bytes], parts: list[bytes]) -> bool:
        if not (wanted and parts):
            return not wanted
        if wanted[0] == b"**":
            return matches(wanted[1:], parts) or matches(wanted, parts[1:])
        return _matches(parts[0], wanted[0]) and matches(wanted[1:], parts[1:])

    parts = path.split(b"/")
    return any(each == EVERYTHING or matches(each.encode().split(b"/"), parts) for each in patterns)


class SavedPaths:
    """Lists one job's saved files, and words the warnings about what is not kept."""

    def __init__(
        self,
        root: bytes,
        patterns: Sequence[str],
        baseline: Baseline,
        may_keep_models: bool = True,
        resumes: bool = False,
        secrets: Sequence[str] = (),
    ) -> None:
        self._root, self._patterns, self._baseline = root, patterns, baseline
        self._search = ModelSearch(root, baseline)
        self.keeps_found_models = may_keep_models and not patterns
        self._shipped = [path for path in baseline if covers(patterns, path)] if patterns else []
        """What the workdir has under the saved paths, so that a deletion can be recorded."""
        self._resumes, self._why_not_kept = resumes, ""
        self._credentials = Credentials(root, secrets)
        self._withheld: list[bytes] = []
        """The credentials that the last scan left out."""
        self._stored: set[bytes] = set()
        """The paths outside output/ that the newest checkpoint has."""
        self._saved_event_files: list[bytes] = []

    @property
    def event_files(self) -> list[bytes]:
        """The TensorBoard files that the last search and the last scan saw, whether or not they are kept."""
        return sorted({*self._search.event_files, *self._saved_event_files})

    def note_stored(self, tree: Tree) -> None:
        self._stored = {path for path in tree.nodes if not is_in_output(path)}

    def is_optional(self, path: bytes) -> bool:
        """Whether the file is kept only to be fetched, and would not be restored to the next attempt."""
        return self.keeps_found_models and not self._resumes and not is_in_output(path)

    @property
    def models(self) -> dict[bytes, Node]:
        """What the last search found, whether or not it is kept."""
        return self._search.models

    def search(self) -> bool:
        """Looks for model files, and returns whether their paths differ from the last search's.

        `scan` sees only the folders where the last search found one.
        """
        before = self._search.models.keys()
        if EVERYTHING not in self._patterns:
            self._search.run()
        return self._search.models.keys() != before

    def scan(self) -> Tree:
        tree = scan_output(self._root)
        for pattern in self._patterns:
            if pattern == EVERYTHING:
                changed = scan_project(self._root).nodes.items()
                add_with_folders(
                    tree, self._root, (each for each in changed if self._baseline.differs(*each))
                )
            else:
                for path in self._glob(b"", pattern.encode().split(b"/")):
                    if node := look_up(self._root, path):
                        _add_whole(tree, self._root, path, node)
        if self.keeps_found_models and self._search.models:
            self._add_found_models(tree)
        gone = (path for path in self._shipped if path not in tree.nodes)
        tree.deleted = [path for path in gone if look_up(self._root, path) is None]
        self._saved_event_files = list(filter(kinds.is_event_file, tree.nodes))
        return tree

    def warnings(self) -> list[str]:
        """What the job writes, or points to, that will not be kept."""
        if not (self._search.models or self._patterns):
            doubtful = self.keeps_found_models and self._search.taken_for_data
            return [_about_data(doubtful)] if doubtful and not self._has_output() else []
        found = [self._about_link(pattern) for pattern in self._patterns]
        if self._search.models:
            kept = self.scan().nodes
            unkept = [p for p in self._search.models if p not in kept and look_up(self._root, p)]
            found.append(self._about_unkept(unkept) if unkept else "")
            found.append(self._about_credentials() if self._withheld else "")
        return [warning for warning in found if warning]

    def _has_output(self) -> bool:
        return any(node.is_file for node in scan_output(self._root).nodes.values())

    def _about_unkept(self, paths: list[bytes]) -> str:
        largest = max(paths, key=lambda path: self._search.models[path].size)
        more = f" and {len(paths) - 1:,} more" if paths[1:] else ""
        top = os.fsdecode(largest.partition(b"/")[0])
        return (
            f"gpuq does not keep the model file {os.fsdecode(largest)}{more}{self._why_not_kept}; "
            f"to keep that too, submit with --save {shlex.quote(top)}"
        )

    def _about_credentials(self) -> str:
        more = f" and {len(self._withheld) - 1:,} more" if self._withheld[1:] else ""
        return (
            f"gpuq does not keep {os.fsdecode(min(self._withheld))}{more} with the model, since "
            "that may be a credential; files that --save names are kept whatever they hold"
        )

    def _about_link(self, pattern: str) -> str:
        for path in (*ancestors(pattern.encode()), pattern.encode()):
            if (node := look_up(self._root, path)) and node.target:
                target = os.path.normpath(os.path.join(os.path.dirname(path), node.target))
                if target.rpartition(b"/")[2] != OUTPUT and not covers(self._patterns, target):
                    return (
                        f"{os.fsdecode(path)} is a link, and gpuq does not keep what it points to; "
                        "have the job write to a real folder inside its own"
                    )
        return ""

    def _add_found_models(self, tree: Tree) -> None:
        if self._is_saving_to_output(tree):
            self._why_not_kept = ", since output/ holds a model or a large file"
            return
        found = self._search.with_companions()
        self._withheld = [
            path
            for path, node in found.items()
            if not saves.is_model_file(path) and self._credentials.is_one(path, node)
        ]
        for path in self._withheld:
            del found[path]
        if sum(node.size for node in found.values()) > MAX_FOUND:
            self._why_not_kept = f", since the model files take over {format_size(MAX_FOUND)}"
            # Keep the files that are already stored. Otherwise checkpoints without a model would
            # push out the last ones that have one.
            found = {path: node for path, node in found.items() if path in self._stored}
        add_with_folders(tree, self._root, found.items())

    def _is_saving_to_output(self, output: Tree) -> bool:
        """Whether output/ holds the job's saves, so that models found elsewhere need not be kept.

        Any heavy file counts, but once found models have been stored, only a likely save does.
        """
        if self._resumes:
            return False
        files = [(path, node) for path, node in output.nodes.items() if node.is_file]
        if self._stored:
            return any(saves.is_likely_a_save(path) for path, _ in files)
        return any(kinds.by_name(path, node) is FileKind.HEAVY for path, node in files)

    def _glob(self, folder: bytes, parts: list[bytes]) -> Iterator[bytes]:
        if not parts or parts == [b"**"]:
            yield from [folder] if folder else self._glob(b"", [b"*"])
            return
        whole = os.path.join(self._root, folder)
        if folder and (os.path.islink(whole) or not os.path.isdir(whole)):
            return
        wanted, rest = parts[0], parts[1:]
        if wanted == b"**":
            yield from self._glob(folder, rest)
            names = [
                n
                for n in _names_in(whole, folders_only=True)
                if not is_tool_folder(os.path.join(whole, n))
            ]
            rest = parts
        elif _WILDCARD.search(wanted):
            names = [name for name in _names_in(whole) if _matches(name, wanted)]
        else:
            names = [wanted]
        for name in names:
            if (path := os.path.join(folder, name)) not in OWN_FOLDERS:
                yield from self._glob(path, rest)


def _about_data(path: bytes) -> str:
    name = os.fsdecode(path)
    return (
        f"gpuq takes {name} for data, and does not keep it; if it is a model, submit with "
        f"--save {shlex.quote(name)}"
    )


def scan_output(root: bytes) -> Tree:
    """Lists output/. It may be a link, which a job makes to have its own results folder kept."""
    tree = Tree()
    with suppress(FileNotFoundError, NotADirectoryError):
        _add_whole(tree, root, OUTPUT, Node.of(root + b"/" + OUTPUT + b"/."))
    return tree


def _add_whole(tree: Tree, root: bytes, path: bytes, node: Node) -> None:
    """Adds a file or a link, or a folder with all that is in it."""
    add_with_folders(tree, root, [(path, node)])
    if path in tree.nodes and stat.S_ISDIR(node.mode):
        inside = trees.scan(os.path.join(root, path))
        tree.nodes.update((path + b"/" + name, each) for name, each in inside.nodes.items())
        tree.skipped += (path + b"/" + name for name in inside.skipped)


def add_with_folders(tree: Tree, root: bytes, nodes: Iterable[tuple[bytes, Node]]) -> None:
    """Adds nodes to a tree, each after the folders above it."""
    for path, node in nodes:
        if not (node.is_file or node.target or stat.S_ISDIR(node.mode)):
            tree.skipped.append(path)
            continue
        for folder in ancestors(path):
            if folder not in tree.nodes:
                if (above := look_up(root, folder)) is None or not stat.S_ISDIR(above.mode):
                    break  # It has been deleted or replaced meanwhile.
                tree.nodes[folder] = above
        else:
            tree.nodes[path] = node


def _matches(name: bytes, pattern: bytes) -> bool:
    """A name such as run[1] also matches itself."""
    return name == pattern or fnmatchcase(name, pattern)


def _names_in(folder: bytes, folders_only: bool = False) -> list[bytes]:
    try:
        with os.scandir(folder) as entries:
            return [e.name for e in entries if not folders_only or e.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
