"""Scores a model from train.py: how often it guesses the next character of other text."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

_, weights, _ = pickle.loads(Path(sys.argv[1], "checkpoint.pkl").read_bytes())
context = len(weights["hidden"]) // weights["embed"].shape[1]
text = " ".join(inspect.getdoc(json).split()).encode("ascii", "ignore")
windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), context + 1)

hidden = np.tanh(weights["embed"][windows[:, :-1]].reshape(len(windows), -1) @ weights["hidden"])
guesses = (hidden @ weights["out"]).argmax(axis=1)
score = json.dumps({"accuracy": round(float((guesses == windows[:, -1]).mean()), 4)})
Path("output/score.json").write_text(score + "\n")
print(score)
