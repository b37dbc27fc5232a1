"""A small character-level language model in NumPy."""

import numpy as np

CONTEXT, EMBEDDING, HIDDEN = 6, 16, 128
SHAPES = {"embed": (128, EMBEDDING), "hidden": (CONTEXT * EMBEDDING, HIDDEN), "out": (HIDDEN, 128)}
Weights = dict[str, np.ndarray]


def encode(text: str) -> np.ndarray:
    """Every run of CONTEXT characters, with the one that follows it."""
    codes = np.frombuffer(" ".join(text.split()).encode("ascii", "ignore"), np.uint8)
    return np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)


def forward(weights: Weights, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    embedded = weights["embed"][windows[:, :-1]].reshape(len(windows), -1)
    hidden = np.tanh(embedded @ weights["hidden"])
    odds = np.exp(hidden @ weights["out"])
    return embedded, hidden, odds / odds.sum(axis=1, keepdims=True)


def train_step(weights: Weights, windows: np.ndarray, rate: float) -> float:
    """Changes the weights in place, and returns the loss."""
    embedded, hidden, error = forward(weights, windows)
    right = np.arange(len(windows)), windows[:, -1]
    loss = -np.log(error[right]).mean()

    error[right] -= 1
    error *= rate / len(windows)
    hidden_error = error @ weights["out"].T * (1 - hidden**2)
    embedding_error = (hidden_error @ weights["hidden"].T).reshape(len(windows), CONTEXT, -1)
    weights["out"] -= hidden.T @ error
    weights["hidden"] -= embedded.T @ hidden_error
    np.subtract.at(weights["embed"], windows[:, :-1], embedding_error)
    return float(loss)
