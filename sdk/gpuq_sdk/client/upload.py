"""Sends a workdir or an input to the store."""

import os
import socket
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.manifest import check_count
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1.snapshot_service_pb2 import Scope

STORE_RETRY_SECONDS = 120
Note = Callable[[str], None]


@dataclass(frozen=True)
class Input:
    """A workdir or an input on the user's machine, scanned and ready to send."""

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
        found = Input(name, folder, Tree({file: trees.FileStat.of(root)}), single_file=True)
    else:
        found = Input(name, root, Tree(), single_file=False)
        if followed := _add_folder(found.tree, root, b"", [root]):
            note(
                f"{found.label}: links that lead outside it travel as what they point to: "
                f"{_first_of(followed)}"
            )
    _check_files(found, note)
    return found


def of_workdir(root: Path, tree: Tree, note: Note) -> Input:
    found = Input(WORKDIR, os.fsencode(root), tree, single_file=False)
    _check_files(found, note)
    return found


def send(
    connection: Connection,
    job_id: int,
    source: Input,
    note: Note,
    progress: Callable[[str, int, int], None],
) -> None:
    # The hints name earlier inputs from the same place, or with the same names and sizes, which are
    # likely to hold the same bytes.
    place = blake3(socket.gethostname().encode() + source.root)
    shape = blake3()
    for relative, node in source.tree.nodes.items():
        shape.update(b"%s %d\0" % (b"" if source.single_file else relative, node.size))
        if source.single_file:
            place.update(relative)
    done, total = 0, source.tree.size

    with Remote(connection, STORE_RETRY_SECONDS) as remote:
        upload = remote.upload(
            Scope(job_id=job_id, input=source.name), hints=[place.digest(16), shape.digest(16)]
        )

        def advance(count: int) -> None:
            nonlocal done
            progress(source.label, done := done + count, total)
            upload.show_progress()

        with upload.writer(advance) as writer:
            rename = source.name if source.single_file else ""
            for changed in trees.write(source.root, source.tree, writer, rename):
                note(f"{source.label}: {os.fsdecode(changed)} changed while it was being sent")
            upload.commit(writer.finish(source.single_file).snapshot)


def _add_folder(tree: Tree, folder: bytes, prefix: bytes, above: list[bytes]) -> list[bytes]:
    """Adds a folder's contents under `prefix`, and returns the links that it followed.

    A relative link that leads outside the folder would be dead on the node, so what it points to
    takes its place. That is how a Hugging Face snapshot, all links into ../../blobs, arrives whole.
    `above` are the folders being added, so that a link back to one of them is not followed.
    """
    found, followed = trees.scan(folder), []
    tree.skipped += (prefix + path for path in found.skipped)
    for path, node in found.nodes.items():
        source, place = os.path.join(folder, path), prefix + path
        if node.target and not os.path.isabs(node.target) and _leads_outside(path, node):
            target = os.path.realpath(source)
            is_loop = any(os.path.commonpath([target, each]) == target for each in above)
            if os.path.isfile(target) or (os.path.isdir(target) and not is_loop):
                source, node = target, trees.FileStat.of(target)
                followed.append(place)
        tree.nodes[place] = node
        if node.is_file and source != os.path.join(above[0], place):
            tree.sources[place] = source
        if followed[-1:] == [place] and stat.S_ISDIR(node.mode):
            followed += _add_folder(tree, source, place + b"/", [*above, source])
    check_count(len(tree.nodes))
    return followed


def _leads_outside(path: bytes, link: trees.FileStat) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(path), link.target))
    return (target + b"/").startswith((b"/", b"../"))


def _check_files(source: Input, note: Note) -> None:
    for path in source.tree.skipped[:5]:
        note(f"{source.label}: {os.fsdecode(path)} is a socket, FIFO or device, and is left out")
    outside = []
    for relative, node in source.tree.nodes.items():
        path = os.path.join(source.root, relative)
        if node.is_file and not os.access(path, os.R_OK):
            raise InvalidArgumentError(f"cannot read {os.fsdecode(path)}; allow it or leave it out")
        if node.target and _leads_outside(relative, node):
            outside.append(relative)
    if outside:
        note(
            f"{source.label}: links travel as links, so {_first_of(outside)} will lead nowhere; "
            "send what lies outside with --input"
        )


def _first_of(paths: list[bytes]) -> str:
    return os.fsdecode(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
