"""What the demos share: a throwaway home for gpuq, and commands that are shown as they run."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

BIN = Path(sys.executable).parent


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def gpuqctl(*arguments: str, show: bool = True) -> str:
    if show:
        print(f"$ gpuqctl {shlex.join(arguments)}", flush=True)
    done = subprocess.run(
        [BIN / "gpuqctl", *arguments], stdout=subprocess.PIPE, text=True, timeout=700
    )
    print(done.stdout * show, end="", flush=True)
    if done.returncode:
        sys.exit(f"gpuqctl {arguments[0]} exited with {done.returncode}")
    return done.stdout.strip()


def run(demo: Callable[[ExitStack, Path], None]) -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpuq-demo-") as scratch, ExitStack() as cleanup:
        os.environ.pop("GPUQ_JOIN", None)
        os.environ["GPUQ_HOME"] = scratch
        demo(cleanup, Path(scratch))
    print(f"The demo took {time.monotonic() - began:.0f} s.")
