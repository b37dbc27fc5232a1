"""The job of `gpuqctl pool try --no-torch`. It fits one number, and finds its own save."""

import pickle
import time
from pathlib import Path

SAVE = Path("checkpoint.pkl")

done, weight = pickle.loads(SAVE.read_bytes()) if SAVE.exists() else (0, 0.0)
for step in range(done + 1, 7):
    weight -= 0.25 * 2 * (weight - 3)
    print(f"step {step}: loss {(weight - 3) ** 2:.3f}")
    SAVE.write_bytes(pickle.dumps((step, weight)))
    time.sleep(2)
