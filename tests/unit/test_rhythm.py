"""The shortened quiet period, on a clock of the test's own."""

import itertools
import os
import random
import time

import pytest

from gpuq_sdk.snapshot.tree import Tree
from gpuq_worker.capture.rhythm import Rhythms
from gpuq_worker.capture.watch import Watch
from gpuq_worker.capture.writers import Writers

QUIET = 10


def captures(gaps, writing, between, pause, saves=500):
    """For each look that would capture, whether it falls between two files of one save.

    A save is two files, each open for `writing` seconds, `between` seconds apart.
    """
    period, rhythms, seen = 2 * writing + between + pause, Rhythms(), {}
    for now in itertools.takewhile(lambda t: t < saves * period, itertools.accumulate(gaps)):
        is_open, ages = False, []
        for name, offset in ((b"model.pt", 0), (b"optimizer.pt", writing + between)):
            age = (now - offset) % period - writing
            is_open |= age < 0
            ages.append(age)
            if (at := round(now - max(age, 0), 6)) != seen.get(name):
                rhythms.note_change(name, at, seen.get(name, at), small=False)
                seen[name] = at
        if is_open:
            rhythms.skip(now)
        elif rhythms.are_settled(now, QUIET):
            yield ages[0] < ages[1]


@pytest.mark.parametrize(
    ("gaps", "writing", "between", "pause"),
    [
        pytest.param([0.2], 20, 1, 8, id="a save outlasts what is remembered"),
        pytest.param([0.2] * 50 + [100], 0.1, 0.5, 8, id="the worker stalls"),
        pytest.param([25], 0.1, 0.5, 8, id="a scan outlasts several saves"),
    ],
)
def test_time_in_which_no_pause_could_be_seen_shortens_no_wait(gaps, writing, between, pause):
    luck = random.Random(1)
    looks = (luck.choice(gaps) * luck.uniform(0.7, 1.3) for _ in itertools.count())
    mixed = list(captures(looks, writing, between, pause))
    assert len(mixed) > 30
    assert not any(mixed)


@pytest.mark.parametrize("removed", ["model.pt", "step-1/model.pt", "step-1"])
def test_a_deletion_counts_from_when_it_happened_not_from_when_it_was_seen(tmp_path, removed):
    output, ahead = tmp_path / "output", [0]
    (output / "step-1").mkdir(parents=True)
    for name in ("base.pt", "model.pt", "step-1/model.pt"):
        (output / name).touch()
    writers = Writers(tmp_path, lambda: 0)
    watch = Watch(os.fsencode(output), 1000, writers, Tree(), lambda: time.time() + ahead[0])
    watch.poll()
    (output / removed).rename(tmp_path / "gone")
    ahead[0] = 1000
    assert not watch.poll()
