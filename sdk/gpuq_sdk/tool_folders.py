"""Tells environments and caches, which tools can make again, from a project's own folders."""

import os

_NAMES = frozenset(
    (
        *(b".git", b".hg", b"__pycache__", b"node_modules", b"site-packages", b".eggs", b".tox"),
        *(b".cache", b".mypy_cache", b".pytest_cache", b".ruff_cache", b".ipynb_checkpoints"),
        *(b".nv", b".triton", b"torch_compile_debug", b".pixi"),
    )
)
# A virtual environment, a conda environment, and a cache that follows the tagging standard.
_MARKS = (b"pyvenv.cfg", b"conda-meta", b"CACHEDIR.TAG")


def is_tool_folder(path: bytes) -> bool:
    name = os.path.basename(path)
    if name in _NAMES or name.endswith(b".egg-info"):
        return True
    if name.startswith((b"models--", b"datasets--")):  # Downloads in a Hugging Face cache.
        return True
    return any(os.access(os.path.join(path, mark), os.F_OK) for mark in _MARKS)
