"""A job that saves again and again, in one of the ways that real ones do: saver.py STYLE FOLDER.

Every file of a save repeats that save's number, so a torn or mixed copy shows.
"""

import itertools
import os
import random
import shutil
import sys
import time
from pathlib import Path

SIZE = 200_000
FILES = ("model.pt", "optimizer.pt", "state.json")


def write(path, step, stall=0.0, mode="wb"):
    content = (b"%07d\n" % step) * (SIZE // 8 if path.suffix != ".json" else 1)
    with open(path, mode, buffering=0) as file:
        file.write(content[: len(content) // 2])
        time.sleep(stall)
        file.write(content[len(content) // 2 :])


def overwrite(folder, step):
    write(folder / "model.pt", step, 0.002, "r+b" if step > 1 else "wb")


def stall(folder, step):
    write(folder / "model.pt", step, random.choice([0, 0.01, 0.15]))


def several(folder, step):
    for name in random.sample(FILES, len(FILES)):
        write(folder / name, step, 0.001)
        time.sleep(0.002)


def rename(folder, step):
    write(folder / "model.pt.tmp", step, 0.003)
    os.rename(folder / "model.pt.tmp", folder / "model.pt")


def rotate(folder, step):
    (folder / f"step-{step}").mkdir()
    several(folder / f"step-{step}", step)
    shutil.rmtree(folder / f"step-{step - 2}", ignore_errors=True)


STYLES = {each.__name__: each for each in (overwrite, stall, several, rename, rotate)}

if __name__ == "__main__":
    for step in itertools.count(1):
        began = time.monotonic()
        STYLES[sys.argv[1]](Path(sys.argv[2]), step)
        with Path(sys.argv[2], "../durations").open("a") as durations:
            durations.write(f"{time.monotonic() - began}\n")
        time.sleep(random.uniform(float(sys.argv[3]), 1.3 * float(sys.argv[3])))
