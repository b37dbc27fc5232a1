"""Tells from their names which files hold a job's progress, and which save a trainer would load."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_worker.checkpoint import kinds
from gpuq_worker.checkpoint.kinds import FileKind

_ONLY_FOR_MODELS = re.compile(rb"\.(ckpt|safetensors|keras|distcp|onnx|gguf|pdparams)$", re.I)
_ARCHIVE_OR_BARE = re.compile(rb"(^[^.]+|\.zip|\.tar)$")
_NAMES_A_MODEL = re.compile(rb"model|ckpt|checkpoint|weights|\.pth?\.tar$", re.I)
_NAMES_PROGRESS = re.compile(rb"last|best|epoch|step|iter|policy|optim|state", re.I)
_EXPORTED = re.compile(rb"\.(onnx|gguf)$", re.I)
_HOLDS_ANY_DATA = re.compile(rb"\.(np[yz]|pkl|pickle|joblib)$", re.I)
_DATA_FOLDER = re.compile(rb"(^|/)_?(data|datasets?|cache|downloads?|te?mp)(_\w+)?/", re.I)
_DATA_FILE = re.compile(
    rb"(^|[/._-])(data|datasets?|corpus)[._-][^/]*$|\.(zip|tar|t?gz|xz|zst|bz2)$", re.I
)
# Trainers write these when they start, so they are no sign that anything has been saved.
_DESCRIBES_THE_RUN = re.compile(
    rb"(^|/)(\.hydra/.*|wandb/.*|\.git(\w+|/.*)|(config|hparams|args|opts?)\.(ya?ml|json|txt))$",
    re.S,
)
_NOT_LOADABLE = re.compile(
    rb"\.(png|jpe?g|gif|svg|pdf|html|md|py|sh|wav|mp4)$|[._-](te?mp|part)\w*$"
)
_COMPANION = re.compile(rb"^(optim|sched|scaler|rng|random_states|training_args)")
_WRITTEN_BEFORE_TRAINING = re.compile(rb"(^|/)(vocab|tokenizer|special_tokens)[^/]*$")
_SAVE_FOLDER = re.compile(
    rb"(checkpoint|ckpt|(global_?)?step|epoch|iter)[-_=]?\d+|last|latest|best|.*\.ckpt", re.I
)
_TRAINER_STATE = b"trainer_state.json"
_MARKS_A_SAVE_FOLDER = (_TRAINER_STATE, b".metadata", b"_CHECKPOINT_METADATA")


def is_model_file(path: bytes) -> bool:
    """Whether the path names a model. In a folder such as data/, most formats are not enough.

    Datasets use those formats too, so there the file must also be named like a save.
    """
    name = os.path.basename(path)
    if _ARCHIVE_OR_BARE.search(name):
        return bool(_NAMES_A_MODEL.search(name))
    if not kinds.is_checkpoint_format(name):
        return False
    if _ONLY_FOR_MODELS.search(name) or not _DATA_FOLDER.search(path):
        return True
    return is_named_like_a_save(path)


def is_likely_a_save(path: bytes) -> bool:
    """Whether it is a model file, and neither an export for inference nor possibly plain data."""
    if _HOLDS_ANY_DATA.search(path) or _DATA_FILE.search(path):
        return is_named_like_a_save(path)
    return is_model_file(path) and not _EXPORTED.search(path)


def is_likely_data(path: bytes) -> bool:
    return bool(_DATA_FOLDER.search(path) or _DATA_FILE.search(path))


def describes_the_run(path: bytes) -> bool:
    return _DESCRIBES_THE_RUN.search(path) is not None


def is_named_like_a_save(path: bytes) -> bool:
    return bool(_NAMES_A_MODEL.search(path) or _NAMES_PROGRESS.search(os.path.basename(path)))


def holds_progress(path: bytes, node: FileStat) -> bool:
    """Whether the file is neither a log nor a description of the run."""
    is_log = kinds.by_name(path, node) is FileKind.LOG
    return node.is_file and not is_log and not describes_the_run(path)


@dataclass(frozen=True)
class Save:
    """A restored save that a trainer could resume from."""

    path: bytes
    """The file, or the folder, to hand to the trainer."""
    is_model: bool
    alike: list[bytes]
    """The save's candidate files, newest first. A job that resumes reads at least one of them."""


def latest(files: Mapping[bytes, FileStat]) -> Save | None:
    """The save that was written last, among files that hold progress."""
    loadable = [
        path
        for path in files
        if not (_NOT_LOADABLE.search(path) or _WRITTEN_BEFORE_TRAINING.search(path))
    ]
    loadable.sort(key=lambda path: (files[path].mtime_ns, len(path), path), reverse=True)
    folders = _save_folders(files)
    homes = {path: _save_of(path, folders) for path in loadable}
    models = [path for path in loadable if is_likely_a_save(path) or homes[path] != path]
    alike = _preferring(
        models or loadable, lambda path: not _COMPANION.match(os.path.basename(path))
    )
    if not alike:
        return None
    # A Trainer also writes its final model beside its checkpoints, and cannot resume from that.
    chosen = _preferring(alike, lambda path: os.path.join(homes[path], _TRAINER_STATE) in files)
    chosen = _preferring(chosen, lambda path: is_model_file(path) or homes[path] != path)
    chosen = _preferring(chosen, lambda path: b"best" not in homes[path].lower())
    return Save(homes[chosen[0]], bool(models), alike)


def _preferring(paths: list[bytes], is_preferred: Callable[[bytes], bool]) -> list[bytes]:
    return [path for path in paths if is_preferred(path)] or paths


def _save_folders(files: Mapping[bytes, FileStat]) -> set[bytes]:
    """The folders that are one save each, such as checkpoint-500."""
    counts: Counter[bytes] = Counter()
    with_models: set[bytes] = set()
    for path in files:
        folders = ancestors(path)
        counts.update(folders)
        if is_model_file(path) or os.path.basename(path) in _MARKS_A_SAVE_FOLDER:
            with_models.update(folders)

    def is_one_save(folder: bytes) -> bool:
        name = os.path.basename(folder)
        if any(os.path.join(folder, mark) in files for mark in _MARKS_A_SAVE_FOLDER):
            return True
        several = counts[folder] > 1 or name.startswith(b"checkpoint")
        return several and bool(_SAVE_FOLDER.fullmatch(name))

    found = set(filter(is_one_save, with_models))
    # A folder that holds checkpoint-500/ is a whole run, and not one save. A folder that holds
    # DeepSpeed's global_step500/ is still one save.
    runs = {os.path.dirname(f) for f in found if os.path.basename(f).startswith(b"checkpoint-")}
    return found - runs


def _save_of(path: bytes, save_folders: set[bytes]) -> bytes:
    return next((folder for folder in ancestors(path) if folder in save_folders), path)
