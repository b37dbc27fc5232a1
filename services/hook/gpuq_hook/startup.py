"""Runs as `sitecustomize` in every Python that a job starts, so even Python 2 must be able to read it."""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(__file__)
    try:
        if sys.version_info >= (3, 8) and "GPUQ_HOOK" in os.environ:
            from gpuq_hook import imports

            imports.start()
    except Exception:
        pass  # Without the hook the job runs as it always has, and its status says "unchecked".
    _leave_path(here)
    _run_other_sitecustomize()


def _leave_path(here):  # type: (str) -> None
    """Gives the program the sys.path that it would have had without the hook.

    If gpuq's folder was all of PYTHONPATH, then `PYTHONPATH=src:$PYTHONPATH` would have ended in an
    empty entry, which stands for the current folder.
    """
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if here in entries and len(entries) > 1 and "GPUQ_HOOK_NO_PYTHONPATH" in os.environ:
        last = max(index for index, entry in enumerate(sys.path) if entry == here)
        sys.path[last] = os.getcwd()
    sys.path[:] = [entry for entry in sys.path if entry != here]


def _run_other_sitecustomize():  # type: () -> None
    """Debian, conda or the job may have one, which this one has hidden."""
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    _start()
