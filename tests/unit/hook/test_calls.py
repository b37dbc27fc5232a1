"""A save goes back only to the call of train() that wrote it."""

import json
import subprocess
import sys

SCRIPT = """
import json, os
from gpuq_hook import calls

def train(rate):
    with calls.begin("Trainer", [rate]) as call:
        return call.key

keys = {}
for fold, rows in enumerate([[1, 2], [3, 4], [5, 6]]):
    if str(fold) not in os.environ["GPUQ_DONE"]:
        keys[f"fold {fold}"] = train(0.1)
keys["again"] = train(0.1)
keys["seeded"] = os.environ["SEED"] and train(0.2)
print(json.dumps(keys))
"""


def attempt(folder, name, *runs):
    """Each run is its seed, the folds that it skips, and its arguments."""
    (folder / name / "hook").mkdir(parents=True)
    orders = {"folders": [str(folder)], "added": [], "variables": []}
    (folder / name / "hook-orders.json").write_text(json.dumps(orders))
    (folder / "train.py").write_text(SCRIPT)
    for seed, done, *arguments in runs:
        env = {"GPUQ_HOOK": str(folder / name), "SEED": seed, "GPUQ_DONE": done}
        command = [sys.executable, "train.py", *arguments]
        yield json.loads(subprocess.check_output(command, cwd=folder, env=env))


def test_every_call_differs_and_stays_the_same_when_others_are_skipped(tmp_path):
    runs = [("1", ""), ("1", ""), ("2", ""), ("2", "", "--lr=1", "--local-rank=0")]
    first = list(attempt(tmp_path, "1", *runs))
    assert len({key for keys in first for key in keys.values()}) == 4 * 5
    second = attempt(tmp_path, "2", ("2", "01"), ("2", "0", "--lr=1", "--local-rank", "3"))
    for later, earlier in zip(second, first[2:], strict=True):
        assert "fold 0" not in later and later.items() < earlier.items()
