"""What a job's folder held when its command started, to tell later what the job has written."""

import os
import stat
from collections.abc import Collection, Iterator

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.layout import INPUT, OUTPUT
from gpuq_sdk.snapshot.tree import Node, Tree
from gpuq_sdk.tool_folders import is_tool_folder

OWN_FOLDERS = (INPUT, OUTPUT)
_REPLACED = Node(0, 0, 0, 0, 0)
"""No file that exists is like this one."""


def scan_project(root: bytes) -> Tree:
    """The job's folder, less input/, output/, environments and caches."""

    def keep(path: bytes, is_folder: bool) -> bool:
        if path in OWN_FOLDERS:
            return False
        return not (is_folder and is_tool_folder(os.path.join(root, path)))

    return trees.scan(root, keep)


class Baseline:
    """The workdir, the script, and what --setup made: all that the next attempt gets again anyway.

    It compares sizes and times with their earlier values, and never with a clock, which can step.
    """

    def __init__(self, nodes: dict[bytes, Node]) -> None:
        self.nodes = nodes

    @classmethod
    def of(
        cls, root: bytes, restored: Collection[bytes] = (), replaced: Collection[bytes] = ()
    ) -> "Baseline":
        """`restored` are the paths that a checkpoint restored, which count as written by the job.
        `replaced` are the workdir's paths that the restore overwrote or deleted.
        """
        nodes = {p: node for p, node in scan_project(root).nodes.items() if p not in restored}
        return cls(nodes | dict.fromkeys(replaced, _REPLACED))

    def __contains__(self, path: bytes) -> bool:
        return path in self.nodes

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.nodes)

    def differs(self, path: bytes, node: Node) -> bool:
        return _identity(self.nodes.get(path, _REPLACED)) != _identity(node)


def _identity(node: Node) -> tuple[int, ...]:
    return () if stat.S_ISDIR(node.mode) else (node.size, node.mtime_ns, node.inode)
