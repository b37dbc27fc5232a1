"""Turns what is known of a job's files into the messages of a handover, and back."""

from collections.abc import Iterable, Mapping

from gpuq_sdk.snapshot.tree import FileStat
from gpuq_sdk.v1.handover_pb2 import FileState


def pack(nodes: Mapping[bytes, FileStat]) -> list[FileState]:
    return [FileState(path=path, **node._asdict()) for path, node in nodes.items()]


def unpack(states: Iterable[FileState]) -> dict[bytes, FileStat]:
    return {
        each.path: FileStat(*(getattr(each, name) for name in FileStat._fields)) for each in states
    }
