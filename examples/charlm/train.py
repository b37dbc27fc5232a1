"""Trains the model on the text of Python's own manual, saves it under runs/, and goes on from there."""

import argparse
import os
import pickle
import time
from pathlib import Path
from pydoc_data.topics import topics

# The matrices are tiny, and two runs whose threads spin on the same cores all but stop each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import model
import numpy as np

BATCH = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=6000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lr", type=float, default=0.3)
parser.add_argument("--save-every", type=int, default=500)
arguments = parser.parse_args()

windows = model.encode(" ".join(topics[name] for name in sorted(topics)))
checkpoint = Path("runs/checkpoint.pkl")
if checkpoint.exists():
    step, weights, random = pickle.loads(checkpoint.read_bytes())
    print(f"resumed from step {step}")
else:
    step, random = 0, np.random.default_rng(arguments.seed)
    weights = {name: random.normal(0, 0.1, shape) for name, shape in model.SHAPES.items()}
    print(f"starting on {len(windows):,} characters")

checkpoint.parent.mkdir(exist_ok=True)
while step < arguments.steps:
    began, batch = time.monotonic(), windows[random.integers(len(windows), size=BATCH)]
    loss, step = model.train_step(weights, batch, arguments.lr), step + 1
    time.sleep(max(0.002 - (time.monotonic() - began), 0))  # Slow enough to watch on any machine.
    if step % arguments.save_every == 0 or step == arguments.steps:
        # The random generator is part of the state: with it, a resumed run is bit for bit the same.
        checkpoint.write_bytes(pickle.dumps((step, weights, random)))
        print(f"step {step:5}  loss {loss:.3f}")
print("done")
