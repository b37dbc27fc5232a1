"""Trains a small character-level language model with NumPy, on the text of Python's own manual.

It shows all that a job must do to survive its node: save to output/, and load from there.
"""

import argparse
import os
import pickle
import time
from pathlib import Path
from pydoc_data.topics import topics

# The matrices are tiny, and two jobs whose threads spin on the same cores all but stop each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

CONTEXT, EMBEDDING, HIDDEN, BATCH = 6, 16, 128, 128

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=6000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--save-every", type=int, default=500)
arguments = parser.parse_args()

text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode("ascii", "ignore")
data = np.frombuffer(text, dtype=np.uint8)
output = Path(os.environ.get("GPUQ_OUTPUT_DIR", "output"))
output.mkdir(exist_ok=True)
checkpoint = output / "checkpoint.pkl"

if checkpoint.exists():
    step, weights, random = pickle.loads(checkpoint.read_bytes())
    print(f"resumed from step {step}")
else:
    step, random = 0, np.random.default_rng(arguments.seed)
    shapes = {
        "embed": (128, EMBEDDING),
        "hidden": (CONTEXT * EMBEDDING, HIDDEN),
        "out": (HIDDEN, 128),
    }
    weights = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    print(f"starting on {len(data):,} characters")


def train_step() -> float:
    windows = data[random.integers(len(data) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)]
    before, following = windows[:, :-1], windows[:, -1]
    embedded = weights["embed"][before].reshape(BATCH, -1)
    hidden = np.tanh(embedded @ weights["hidden"])
    odds = np.exp(hidden @ weights["out"])
    error = odds / odds.sum(axis=1, keepdims=True)
    loss = -np.log(error[np.arange(BATCH), following]).mean()

    error[np.arange(BATCH), following] -= 1
    error *= 0.3 / BATCH
    hidden_error = error @ weights["out"].T * (1 - hidden**2)
    embedding_error = hidden_error @ weights["hidden"].T
    weights["out"] -= hidden.T @ error
    weights["hidden"] -= embedded.T @ hidden_error
    np.subtract.at(weights["embed"], before, embedding_error.reshape(BATCH, CONTEXT, -1))
    return float(loss)


while step < arguments.steps:
    began = time.monotonic()
    loss, step = train_step(), step + 1
    time.sleep(max(0.002 - (time.monotonic() - began), 0))  # Slow enough to watch on any machine.
    if step % arguments.save_every == 0:
        # The random generator is part of the state: with it, a resumed run is bit for bit the same.
        checkpoint.write_bytes(pickle.dumps((step, weights, random)))
        print(f"step {step:5}  loss {loss:.3f}")

np.save(output / "weights.npy", np.concatenate([each.ravel() for each in weights.values()]))
print("done")
