"""Sends a workdir or an input to the store."""

import os
import stat
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3
from pathspec import GitIgnoreSpec

from gpuq_sdk.connection import Connection
from gpuq_sdk.contract import WORKDIR
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.units import GIB, format_size
from gpuq_sdk.v1.snapshot_service_pb2 import Scope

LARGE_WORKDIR = GIB
STORE_PATIENCE = 120
Note = Callable[[str], None]


@dataclass(frozen=True)
class Input:
    name: str
    root: bytes
    tree: Tree
    single_file: bool

    @property
    def label(self) -> str:
        return "the workdir" if self.name == WORKDIR else f"the input {self.name}"


def scan(name: str, path: Path, note: Note) -> Input:
    root = os.fsencode(path)
    if path.is_file():
        folder, file = os.path.split(root)
        found = Input(name, folder, Tree({file: trees.Node.of(root)}), single_file=True)
    else:
        keep = _WorkdirFilter(root, note) if name == WORKDIR else None
        found = Input(name, root, trees.scan(root, keep), single_file=False)
    for relative in found.tree.skipped[:5]:
        note(f"{found.label}: {os.fsdecode(relative)} is a socket, FIFO or device, and is left out")
    _check_files(found, note)
    if name == WORKDIR and found.tree.size > LARGE_WORKDIR:
        sizes: Counter[bytes] = Counter()
        for relative, node in found.tree.nodes.items():
            sizes[relative.partition(b"/")[0]] += node.size
        parts = ", ".join(f"{os.fsdecode(n)} ({format_size(s)})" for n, s in sizes.most_common(3))
        note(
            f"the workdir holds {format_size(found.tree.size)}, most of it in {parts}; every job "
            "copies it, so send data with --input, and list the rest in .gpuqignore"
        )
    return found


def send(
    connection: Connection,
    job_id: int,
    source: Input,
    note: Note,
    progress: Callable[[str, int, int], None],
) -> None:
    # The same place, or the same names and sizes, are likely to hold the same bytes as last time.
    place = blake3(os.uname().nodename.encode() + source.root)
    shape = blake3()
    for relative, node in source.tree.nodes.items():
        shape.update(b"%s %d\0" % (b"" if source.single_file else relative, node.size))
        place.update(relative * source.single_file)
    done, total = 0, source.tree.size

    with Remote(connection, STORE_PATIENCE) as remote:
        upload = remote.upload(
            Scope(job_id=job_id, input=source.name), hints=[place.digest(16), shape.digest(16)]
        )

        def advance(count: int) -> None:
            nonlocal done
            progress(source.label, done := done + count, total)
            upload.show_progress()

        with upload.writer(advance) as writer:
            for changed in trees.write(
                source.root, source.tree, writer, source.name * source.single_file
            ):
                note(f"{source.label}: {os.fsdecode(changed)} changed while it was being sent")
            upload.commit(writer.finish(source.single_file).snapshot)


def is_left_out(workdir: str, relative: str) -> bool:
    """Whether a path in a workdir, or a folder above it, is ignored."""
    keep, parts = _WorkdirFilter(os.fsencode(workdir), lambda note: None), Path(relative).parts
    paths = ("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    return not all(keep(os.fsencode(path), Path(workdir, path).is_dir()) for path in paths)


def _check_files(source: Input, note: Note) -> None:
    outside = []
    for relative, node in source.tree.nodes.items():
        path = os.path.join(source.root, relative)
        if stat.S_ISREG(node.mode) and not os.access(path, os.R_OK):
            raise InvalidArgumentError(f"cannot read {os.fsdecode(path)}; allow it or leave it out")
        if stat.S_ISLNK(node.mode):
            target = os.path.normpath(os.path.join(os.path.dirname(relative), node.target))
            if target.startswith((b"/", b"../")):
                outside.append(os.fsdecode(relative))
    if outside:
        more = f" and {len(outside) - 1} more" if len(outside) > 1 else ""
        note(
            f"{source.label}: links travel as links, so {outside[0]}{more} will lead nowhere; "
            "send what lies outside with --input"
        )


class _WorkdirFilter:
    """Leaves out .git, and what each folder's .gitignore and .gpuqignore name."""

    def __init__(self, root: bytes, note: Note) -> None:
        self._root, self._note = root, note
        self._rules: dict[bytes, GitIgnoreSpec | None] = {}

    def __call__(self, relative: bytes, is_folder: bool) -> bool:
        parts = relative.split(b"/")
        if parts[-1] == b".git":
            return False
        for depth in range(len(parts) - 1, -1, -1):
            if rules := self._rules_in(b"/".join(parts[:depth])):
                rest = os.fsdecode(b"/".join(parts[depth:])) + "/" * is_folder
                if (ignored := rules.check_file(rest).include) is not None:
                    if ignored:
                        return False
                    break
        if relative in (b"input", b"output"):
            self._note(
                f"the workdir's own {relative.decode()}/ is left out: gpuq makes that folder"
            )
            return False
        return True

    def _rules_in(self, folder: bytes) -> GitIgnoreSpec | None:
        if folder not in self._rules:
            lines: list[str] = []
            for name in (b".gitignore", b".gpuqignore"):
                file = Path(os.fsdecode(os.path.join(self._root, folder, name)))
                if file.is_file():
                    content = file.read_bytes()
                    wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
                    text = content.decode("utf-16" if wide else "utf-8-sig", "surrogateescape")
                    lines += filter(_is_pattern, text.splitlines())
            self._rules[folder] = GitIgnoreSpec.from_lines(lines) if lines else None
        return self._rules[folder]


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
