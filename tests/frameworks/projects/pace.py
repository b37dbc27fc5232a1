"""Stands in for the time that a real model's step takes."""

import os
import time


def step(done, total, seconds=0.05):
    """The last third crawls while a test has yet to interrupt the job, so that it cannot end first."""
    is_held = done > total * 2 / 3 and os.path.exists(os.environ.get("HELD_BY", ""))
    time.sleep(seconds * (30 if is_held else 1))
