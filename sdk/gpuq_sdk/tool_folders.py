"""Tells environments and caches, which tools can make again, from a project's own folders."""

import os

_REMADE = frozenset(
    (
        *(b"__pycache__", b"node_modules", b"site-packages", b".eggs", b".tox", b".pixi"),
        *(b".cache", b".mypy_cache", b".pytest_cache", b".ruff_cache", b".nv", b".triton"),
    )
)
_OTHERS = frozenset((b".git", b".hg", b".ipynb_checkpoints", b"torch_compile_debug"))
# A virtual environment, a conda environment, and a cache that follows the tagging standard.
_MARKS = (b"pyvenv.cfg", b"conda-meta", b"CACHEDIR.TAG")


def is_environment_or_cache(path: bytes) -> bool:
    name = os.path.basename(path)
    # The last two are downloads in a Hugging Face cache.
    if name in _REMADE or name.startswith((b"models--", b"datasets--")):
        return True
    return any(os.access(os.path.join(path, mark), os.F_OK) for mark in _MARKS)


def is_tool_folder(path: bytes) -> bool:
    """Whether the folder is no part of a project's source."""
    name = os.path.basename(path)
    return name in _OTHERS or name.endswith(b".egg-info") or is_environment_or_cache(path)
