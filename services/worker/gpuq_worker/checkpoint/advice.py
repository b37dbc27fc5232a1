"""Words what a job's status says about its files."""

import os
from collections import Counter
from collections.abc import Collection, Mapping

from gpuq_sdk.contract.units import format_size
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_worker.checkpoint import saves
from gpuq_worker.checkpoint.capture.bulk import MIN_BYTES
from gpuq_worker.checkpoint.capture.watch import Watch
from gpuq_worker.checkpoint.written import Written

MAX_SHOWN = 200


class Advisor:
    """Keeps the advice about a running job's files."""

    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self.advice: list[str] = []
        self._sized: object = None
        self._about_bulk: list[str] = []

    def look(self, written: Written, watch: Watch | None) -> None:
        is_set_aside = bool(watch and watch.bulk.files)
        # Adding up a large folder is too dear for every look, so it is done when the size has changed.
        if (sized := (written.size // MIN_BYTES, is_set_aside)) != self._sized:
            self._sized = sized
            self._about_bulk = about_bulk(self._job_id, written.scan().nodes, is_set_aside)
        unfinished = about_unfinished(list(watch.left_out) if watch else [])
        self.advice = [*about_unkept(written), *unfinished, *self._about_bulk]


def about_unkept(written: Written) -> list[str]:
    reasons: dict[str, list[bytes]] = {}
    for path, reason in written.unstorable.items():
        if not written.selection.is_only_output or written.selection.is_named(path):
            reasons.setdefault(reason, []).append(path)
    return [f"gpuq does not keep {_some(paths)}, which {why}" for why, paths in reasons.items()]


def about_caches(paths: Collection[bytes]) -> list[str]:
    if not (paths := [path for path in paths if not path.endswith(b"__pycache__")]):
        return []
    return [
        f"gpuq does not keep {_some(paths)}, which is an environment or a cache; to keep such a "
        f"folder, submit with --exclude '!/{_some([min(paths)])}'"
    ]


def about_unfinished(paths: Collection[bytes]) -> list[str]:
    if not paths:
        return []
    return [
        f"checkpoints go on without the newest version of {_some(paths)}, which the job has not "
        "finished writing"
    ]


def about_bulk(job_id: int, files: Mapping[bytes, FileStat], is_set_aside: bool) -> list[str]:
    """Names the file or folder at the top that holds most of these files, unless that is a save."""
    sizes: Counter[bytes] = Counter()
    for path, node in files.items():
        top, slash, _ = path.partition(b"/")
        if not saves.is_likely_a_save(path):
            sizes[top + slash] += node.size
    top, size = (sizes.most_common(1) or [(b"", 0)])[0]
    if size < MIN_BYTES or top == b"output/":
        return []
    name = _some([top])
    how = "is not in its checkpoints until it has been stored" if is_set_aside else "is kept too"
    return [
        f"{name} ({format_size(size)}) {how}; if the job can get that again, run "
        f"`gpuqctl update {job_id} --exclude /{name}`"
    ]


def _some(paths: Collection[bytes]) -> str:
    name = os.fsdecode(min(paths))
    name = name if len(name) <= MAX_SHOWN else name[:MAX_SHOWN] + "..."
    return name + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
