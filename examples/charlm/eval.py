"""Scores a checkpoint of train.py: how often it guesses the next character of other text."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import model

_, weights, _ = pickle.loads(Path(sys.argv[1]).read_bytes())
windows = model.encode(inspect.getdoc(json))
guesses = model.forward(weights, windows)[2].argmax(axis=1)
score = json.dumps({"accuracy": round(float((guesses == windows[:, -1]).mean()), 4)})
Path("score.json").write_text(score + "\n")
print(score)
