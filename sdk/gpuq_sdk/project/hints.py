"""Tells the submitter about likely mistakes that only their own machine can see."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from gpuq_sdk.contract.units import GIB, MIB, format_size
from gpuq_sdk.project import documents, git
from gpuq_sdk.project.workdir import Workdir
from gpuq_sdk.tool_folders import is_tool_folder

LARGE_WORKDIR = GIB
LARGE_IGNORED = MIB
# At most this many files of an ignored folder are measured, since a dataset can have millions.
MOST_MEASURED = 2000
_IMPORT = re.compile(r"^\s*(?:from|import)\s+([A-Za-z_]\w*)", re.M)
_DATA_FILE = re.compile(rb"\.(bin|npy|npz|pt|pth|pkl|ckpt|safetensors|h5|parquet|arrow|csv|jsonl)$")
_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_SIZES = range(120, 145)
_BRING_BACK = "name it after a ! in .gpuqignore, or send it with --input"


def about_workdir(root: Path, workdir: Workdir) -> Iterator[str]:
    tree = workdir.tree
    if tree.size > LARGE_WORKDIR:
        sizes: Counter[bytes] = Counter()
        for path, node in tree.nodes.items():
            sizes[path.partition(b"/")[0]] += node.size
        yield (
            f"the workdir holds {format_size(tree.size)}, most of it in {_largest(sizes)}; every "
            "job copies it, so send data with --input, and list the rest in .gpuqignore"
        )
    yield from _missing_from_clone(root, workdir)
    ignored = {path: _size(os.path.join(os.fsencode(root), path)) for path in workdir.left_out}
    notable = {
        p: s for p, s in ignored.items() if s >= LARGE_IGNORED or (s and _DATA_FILE.search(p))
    }
    if notable:
        yield f"ignored, and not sent: {_largest(Counter(notable))}; if the job needs one, {_BRING_BACK}"


def _missing_from_clone(root: Path, workdir: Workdir) -> Iterator[str]:
    if empty := git.empty_submodules(root):
        yield (
            f"the submodule {empty[0]} is empty here, and so on the node; if the job needs it, run "
            "`git submodule update --init --recursive`"
        )
    attributes = root / ".gitattributes"
    if attributes.is_file() and b"filter=lfs" in attributes.read_bytes():
        small = (p for p, node in workdir.tree.nodes.items() if node.size in _LFS_POINTER_SIZES)
        files = (root / os.fsdecode(path) for path in small)
        if pointer := next((f for f in files if f.read_bytes().startswith(_LFS_POINTER)), None):
            yield (
                f"{pointer.relative_to(root)} is only a pointer of Git LFS; if the job needs the file "
                "itself, run `git lfs pull`"
            )


def about_arguments(
    arguments: Sequence[str], root: Path | None, workdir: Workdir | None
) -> Iterator[str]:
    """Arguments that name files here which the job will not have."""
    for argument in arguments:
        path = argument.partition("=")[2] if argument.startswith("-") else argument
        if path in ("", ".", "..") or path.split("/")[0] in ("input", "output"):
            continue
        if os.path.isabs(path):
            continue
        if root is not None and not path.startswith("..") and os.path.exists(root / path):
            if workdir and os.fsencode(os.path.normpath(path)) not in workdir.tree.nodes:
                yield (
                    f"{path} is ignored in the workdir, and will not travel; if the job reads it, "
                    f"{_BRING_BACK}"
                )
        elif os.path.exists(path) and root is None:
            yield f"{path} is a file here, and will not travel with the job; add --workdir ."
        elif os.path.exists(path):
            yield f"{path} is a file here, but not in --workdir {root}, where the job starts"


def about_lone_script(script: Path, content: bytes) -> Iterator[str]:
    """A script that is sent without a workdir, but imports a module beside it."""
    modules = _IMPORT.findall(documents.decode(content)) if script.suffix == ".py" else []
    for name in dict.fromkeys(modules):
        if script.with_name(f"{name}.py").is_file() or any(script.parent.glob(f"{name}/*.py")):
            yield (
                f"{script.name} imports {name}, which lies beside it and will not travel; add "
                f"--workdir {script.parent}"
            )
            return


def _largest(sizes: Counter[bytes]) -> str:
    named = [f"{os.fsdecode(path)} ({format_size(size)})" for path, size in sizes.most_common(3)]
    return ", ".join(named) + (f" and {len(sizes) - 3:,} more" if len(sizes) > 3 else "")


def _size(path: bytes) -> int:
    """The size of a file, or of a folder's first files. Environments and caches count as nothing."""
    if os.path.isdir(path) and is_tool_folder(path):
        return 0
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    files = islice(inside, MOST_MEASURED) if os.path.isdir(path) else [path]
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
