"""Tells which files hold a job's progress, and which save a trainer would load.

For the second, what a file holds counts before what it is named.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_worker.checkpoint import kinds
from gpuq_worker.checkpoint.contents import Contents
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
_COMPANION = re.compile(rb"^(optim|opt[\d_.-]|sched|scaler|rng|random_states|training_args)")
_AVERAGED = re.compile(rb"(^|[^a-z])(ema|swa)([^a-z][^/]*)?$", re.I)
_NUMBER = re.compile(rb"\d{1,15}")
_STEP = re.compile(rb"(?:step|iter\w*?|checkpoint|ckpt)[-_=]?(\d{1,15})", re.I)
_WHOLE_NUMBER = re.compile(rb"(?<![\d.])(?<![_-]v)\d{1,15}(?!\d|\.\d)")
_WRITTEN_BEFORE_TRAINING = re.compile(rb"(^|/)(vocab|tokenizer|special_tokens)[^/]*$")
_SAVE_FOLDER = re.compile(
    rb"(checkpoint|ckpt|(global_?)?step|epoch|iter)[-_=]?\d+|last|latest|best|.*\.ckpt", re.I
)
_TRAINER_STATE = b"trainer_state.json"
_MARKS_A_SAVE_FOLDER = (
    _TRAINER_STATE,
    b".metadata",
    b"_CHECKPOINT_METADATA",
    b"random_states_0.pkl",
)
MAX_LOOKED_INTO = 100
# Files are taken to be of one save if they were written this close together.
TOGETHER_NS = 60 * 10**9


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
    """The save's candidate files, with its own first. A job that resumes reads at least one of them."""
    step: int | None = None
    """Its number."""
    has_optimizer: bool = False


def latest(
    files: Mapping[bytes, FileStat],
    look_into: Callable[[bytes], Contents] = lambda path: Contents(),
) -> Save | None:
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
    looked_into = {*(models or loadable)[:MAX_LOOKED_INTO], *loadable[:MAX_LOOKED_INTO]}

    @cache
    def held(path: bytes) -> Contents:
        return look_into(path) if path in looked_into else Contents()

    holders = [path for path in loadable if held(path).has_optimizer]
    models = list(dict.fromkeys([*holders, *models]))
    alike = _preferring(models or loadable, lambda path: not held(path).is_pointer)
    alike = _preferring(alike, lambda path: not _COMPANION.match(os.path.basename(path)))
    if not alike:
        return None
    if holders:
        holder = _preferring(holders, lambda path: b"best" not in homes[path].lower())[0]
        file, path = _around_optimizer(holder, homes[holder], alike, files, held)
    else:
        file = _by_name(alike, homes, files)
        path = homes[file]
    others = (each for each in alike if each != file)
    return Save(path, bool(models), [file, *others], _number_of(path), bool(holders))


def _around_optimizer(
    holder: bytes,
    home: bytes,
    alike: list[bytes],
    files: Mapping[bytes, FileStat],
    held: Callable[[bytes], Contents],
) -> tuple[bytes, bytes]:
    """Returns a file of the save that this optimizer's state is part of, and that save's path."""
    folder, name = os.path.split(holder)
    if home != holder or (held(holder).has_weights and not _COMPANION.match(name)):
        return next((each for each in alike if each.startswith(home + b"/")), holder), home
    at = files[holder].mtime_ns
    beside = [
        p for p in alike if not held(p).has_optimizer and abs(files[p].mtime_ns - at) < TOGETHER_NS
    ]
    beside = _preferring(beside, lambda path: os.path.dirname(path) == folder)
    beside = _preferring(beside, lambda p: _NUMBER.findall(p) == _NUMBER.findall(holder))
    beside = _preferring(beside, lambda path: not (_AVERAGED.search(path) or b"best" in path))
    beside = _preferring(beside, lambda path: held(path).has_weights)
    model = min(beside, key=lambda path: abs(files[path].mtime_ns - at), default=holder)
    is_numbered = os.path.basename(folder).isdigit() and not _NUMBER.search(name)
    return model, folder if is_numbered else model


def _by_name(
    alike: list[bytes], homes: Mapping[bytes, bytes], files: Mapping[bytes, FileStat]
) -> bytes:
    # A Trainer also writes its final model beside its checkpoints, and cannot resume from that.
    chosen = _preferring(alike, lambda path: os.path.join(homes[path], _TRAINER_STATE) in files)
    chosen = _preferring(chosen, lambda path: is_model_file(path) or homes[path] != path)
    chosen = _preferring(chosen, lambda path: b"best" not in homes[path].lower())
    chosen = _preferring(chosen, lambda path: not _AVERAGED.search(homes[path]))
    # A list of losses is far smaller than the model that is written with it.
    together = [p for p in chosen if files[chosen[0]].mtime_ns - files[p].mtime_ns < TOGETHER_NS]
    largest = max(files[path].size for path in together)
    return next(path for path in together if 20 * files[path].size >= largest)


def _number_of(path: bytes) -> int | None:
    """The number in a save's name, which is the one after a word such as "step" if there is one."""
    name = os.path.basename(path)
    stem = name if name.isdigit() else re.sub(rb"(\.[a-z]\w*)+$", b"", name)
    numbers = _STEP.findall(stem) or _WHOLE_NUMBER.findall(stem)
    return int(numbers[-1]) if numbers else None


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
