"""A save goes back only to the call of train() that wrote it, whatever the next attempt skips."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import os, sys, time
from argparse import Namespace
from gpuq_hook import calls

def train(name, details=None):
    if name in os.environ["GPUQ_DONE"]:
        return
    with calls.begin("Trainer", [0.1], details) as call:
        save = call.newest_save()
        print(name, save and os.path.basename(save.path))
        open(name, "w").close()
        call.note_save(name, 1)
        if name == os.environ["GPUQ_LOST_IN"]:
            os._exit(0)
"""
PROGRAMS = {
    "for": "for name in 'abc':\n    train(name)",
    "objects": "for each in [Namespace(name=name) for name in 'abc']:\n    train(each.name)",
    "comprehension": "[train(name) for name in 'abc']",
    "while": "names = iter('abc')\nwhile True:\n    train(next(names))",
    "timestamps": "for name in 'abc':\n    train(name, time.time())",
    "variable": "train(os.environ['LORA' + '_RANK'])",
}


def attempt(folder, number, records, **variables):
    """Returns the save that each training was given, and the records with those that were added."""
    (home := folder / str(number)).mkdir()
    (home / "hook").mkdir()
    (home / "hook/events").touch()
    orders = {"folders": [str(folder)], "added": [], "variables": [], "declined": []}
    (home / "hook-orders.json").write_text(
        json.dumps(orders | {"may_choose": True, "records": records})
    )
    env = {"GPUQ_HOOK": str(home), "GPUQ_DONE": "", "GPUQ_LOST_IN": "", **variables}
    printed = ""
    for name in "abc" if "LORA" in (folder / "train.py").read_text() else "a":
        if name not in env["GPUQ_DONE"] or "LORA" not in (folder / "train.py").read_text():
            command = [sys.executable, "-u", "train.py"]
            done = subprocess.run(
                command, cwd=folder, env=env | {"LORA_RANK": name}, capture_output=True
            )
            printed += done.stdout.decode()
        if name == env["GPUQ_LOST_IN"]:
            break
    events = map(json.loads, (home / "hook/events").read_text().splitlines())
    added = [each["data"] | {"is_borrowed": False} for each in events if "data" in each]
    return dict(map(str.split, printed.splitlines())), records + added


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("skipped", ["", "a"])
def test_the_training_that_was_lost_gets_its_save_and_none_gets_anothers(
    tmp_path, program, skipped
):
    (tmp_path / "train.py").write_text(SCRIPT + PROGRAMS[program])
    _, records = attempt(tmp_path, 1, [], GPUQ_LOST_IN="b")
    given, _ = attempt(tmp_path, 2, records, GPUQ_DONE=skipped)
    assert (given["b"], given["c"]) == ("b", "None") and given.get("a") in (None, "None", "a")


@pytest.mark.parametrize("program", ["while", "variable"])
def test_a_training_that_had_not_saved_does_not_get_the_save_of_the_one_that_is_skipped(
    tmp_path, program
):
    (tmp_path / "train.py").write_text(SCRIPT + PROGRAMS[program])
    _, records = attempt(tmp_path, 1, [], GPUQ_DONE="bc")
    given, _ = attempt(tmp_path, 2, records, GPUQ_DONE="a")
    assert given == {"b": "None", "c": "None"}
