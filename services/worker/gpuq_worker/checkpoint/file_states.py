"""Turns what is known of a job's files into the messages of a handover, and back."""

from collections.abc import Iterable, Mapping

from gpuq_sdk.snapshot.tree import Node
from gpuq_sdk.v1.handover_pb2 import FileState


def pack(nodes: Mapping[bytes, Node]) -> list[FileState]:
    return [FileState(path=path, **node._asdict()) for path, node in nodes.items()]


def unpack(states: Iterable[FileState]) -> dict[bytes, Node]:
    return {each.path: Node(*(getattr(each, name) for name in Node._fields)) for each in states}
