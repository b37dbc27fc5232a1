"""What a file's name and size say about how it is written."""

import re
from enum import Enum, auto

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot.tree import FileStat, Tree

_CHECKPOINT = re.compile(
    rb"\.(pt|pth|ckpt|safetensors|bin|npz|npy|pkl|pickle|joblib|h5|hdf5|keras|msgpack|distcp|onnx"
    rb"|gguf|pb|tar|pdparams|index|data-\d+-of-\d+)([._-]?(tmp|temp|part)\w*)?$",
    re.I,
)
_LOG = re.compile(
    rb"\.(log(\.\d+)?|out|err|csv|tsv|jsonl|ndjson|wandb)$|tfevents|^(log|std(out|err)(\.txt)?)$"
    rb"|(^|[._-])logs?([._-].*)?\.txt$",
    re.I,
)
_TABLE = re.compile(rb"\.(csv|tsv|jsonl|ndjson)$", re.I)
_MAPPED = re.compile(rb"\.(npy|h5|hdf5|bin)$", re.I)
_DATABASE = re.compile(rb"\.(db|sqlite3?)(-wal|-shm|-journal)?$", re.I)
_TRAINER_FOLDER = re.compile(rb"((?:.*/)?)checkpoint-\d+", re.S)
_TRAINER_STATE = b"/trainer_state.json"
_BEFORE_TRAINER_STATE = (b"/training_args.bin", b"/optimizer.pt")


class FileKind(Enum):
    """How a capture treats a file."""

    LOG = auto()
    """The file only grows, so any prefix of it is a valid copy."""
    OPEN = auto()
    """The job keeps the file open throughout, so it is copied as it is and flagged as open."""
    HEAVY = auto()
    """The file is large or in a checkpoint format, and must be still for the quiet period."""
    LIGHT = auto()


SAVED = (FileKind.HEAVY, FileKind.LIGHT)
"""The kinds that are captured only whole, and only together."""


def is_checkpoint_format(path: bytes) -> bool:
    return _CHECKPOINT.search(path) is not None


def is_event_file(path: bytes) -> bool:
    """Whether TensorBoard would read the file."""
    return b"tfevents" in path and b"tfevents" in path.rpartition(b"/")[2]


def is_table(path: bytes) -> bool:
    """Whether the file is a table such as a CSV, which a program may append to or rewrite."""
    return _TABLE.search(path) is not None


def may_be_mapped(path: bytes) -> bool:
    """Whether the file has a checkpoint format that programs may keep open and change in place."""
    return _MAPPED.search(path) is not None


def by_name(path: bytes, node: FileStat) -> FileKind:
    if is_checkpoint_format(path):
        return FileKind.HEAVY
    if _LOG.search(path.rpartition(b"/")[2]):
        return FileKind.LOG
    if _DATABASE.search(path):
        return FileKind.OPEN
    return FileKind.HEAVY if node.size > MIB else FileKind.LIGHT


def without_unfinished_saves(tree: Tree) -> Tree:
    """Leaves out a checkpoint-N/ that a Hugging Face Trainer has not finished.

    The Trainer writes trainer_state.json last, and resumes from the highest N without a check.
    A folder from Trainer.save_model() has neither that file nor an optimizer, and is kept.
    """
    nodes = tree.nodes
    matches = (_TRAINER_FOLDER.fullmatch(path) for path in nodes if b"checkpoint-" in path)
    folders = [(match[0], match[1]) for match in matches if match and not nodes[match[0]].is_file]
    trainers = {
        home
        for path, home in folders
        if path + _TRAINER_STATE in nodes or all(path + f in nodes for f in _BEFORE_TRAINER_STATE)
    }
    unfinished = tuple(
        path + b"/"
        for path, home in folders
        if home in trainers and path + _TRAINER_STATE not in nodes
    )
    if not unfinished:
        return tree
    kept = {path: node for path, node in nodes.items() if not (path + b"/").startswith(unfinished)}
    return Tree(kept, deleted=tree.deleted)
