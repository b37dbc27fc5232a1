"""The shortened quiet period: the real watch, on files and a clock that the test makes up."""

import bisect
import math
import os
import random
import stat
import time
from collections import defaultdict

import pytest

from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint.capture.watch import Watch
from gpuq_worker.checkpoint.capture.writers import Writers

QUIET = 10
BOTH = (b"model.pt", b"optimizer.pt")


class Job:
    """A plan of when each file is open for writing, and a watch on it."""

    def __init__(self, seconds, seed=1):
        self.seconds, self.now, self.luck = seconds, 0, random.Random(seed)
        self.writes, self.saves = defaultdict(list), []

    def saving(self, names, writing, between, pause):
        """`writing` is a time for each file, or for all."""
        at, durations = self.luck.uniform(0, min(pause, 20)), writing * len(names)
        while at < self.seconds:
            began = at
            for name, duration in zip(names, durations, strict=False):
                self.writes[name].append((at, ended := at + duration))
                at = ended + between
            self.saves.append((began, ended))
            at = ended + pause * self.luck.uniform(0.9, 1.1)
        return self

    def beside(self, pattern, writing, pause):
        at = 0
        while at < self.seconds:
            self.writes[pattern.format(len(self.writes)).encode()].append((at, at + writing))
            at += writing + pause * self.luck.uniform(0.8, 1.2)
        return self

    def captures(self, gaps=(0.2,)):
        """The times of the looks that find news, and nothing in the way."""
        watch, saved, times = Watch(b"", QUIET, self, Tree(), lambda: self.now), Tree(), []
        watch.scan_all = self.scan
        while self.now < self.seconds:
            if not watch.poll() and watch.tree != saved:
                saved = watch.tree
                times.append(self.now)
            self.now += self.luck.choice(gaps) * self.luck.uniform(0.7, 1.3)
        return times

    def mixed(self, times):
        return [at for at in times if any(began < at < ended for began, ended in self.saves)]

    def scan(self):
        tree = Tree()
        for inode, name in enumerate(self.writes):
            if (closed_at := self._closed_at(name)) is not None:
                changed = int(min(closed_at, self.now) * 1e9)
                tree.nodes[name] = FileStat(stat.S_IFREG, 1, changed, changed, inode)
        return tree

    def is_open(self, path):
        return self.now < self._closed_at(path[1:])

    def _closed_at(self, name):
        count = bisect.bisect(self.writes[name], (self.now, math.inf))
        return self.writes[name][count - 1][1] if count else None


@pytest.mark.parametrize(
    ("gaps", "names", "writing", "between", "pause"),
    [
        pytest.param([0.5], BOTH, [35], 1, 8, id="a save outlasts what is remembered"),
        pytest.param([0.2] * 50 + [100], BOTH, [0.1], 0.5, 8, id="the worker stalls"),
        pytest.param([25], BOTH, [0.1], 0.5, 8, id="a scan outlasts several saves"),
        pytest.param([5], [b"model.pt", b"a.json"], [20, 0], 0.3, 3, id="or outlasts the pause"),
    ],
)
def test_pauses_that_could_not_be_seen_shorten_no_wait(gaps, names, writing, between, pause):
    job = Job(20_000).saving(names, writing, between, pause)
    times = job.captures(gaps)
    assert len(times) > 30
    assert not job.mixed(times)


def test_a_file_that_is_nearly_always_open_is_captured_in_its_first_pauses():
    assert Job(70).saving([b"model.pt"], [20], 0, 1).captures()


@pytest.mark.parametrize(("name", "is_awaited"), [("preds.pkl", False), ("optim.pkl", True)])
def test_a_file_that_stays_open_holds_checkpoints_back_for_long_only_if_it_may_be_a_save(
    name, is_awaited
):
    job = Job(600).saving([b"model.pt"], [1], 0, 30).beside(name, 1000, 1)
    assert bool(job.captures()) != is_awaited


def test_a_side_file_that_holds_a_capture_back_does_not_hurry_it_into_a_save():
    for seed in range(30):
        job = Job(240, seed).saving(BOTH, [0.3], 1, 8).beside("preds-{}.npy", 0.01, 4)
        times = job.captures()
        assert times
        assert not job.mixed(times), seed


def test_busy_side_files_in_a_tree_that_is_slow_to_scan_leave_room_for_captures():
    job = Job(7200).saving(BOTH, [0.3], 0.1, 6)
    for name, pause in (("progress.json", 0.5), ("status.json", 1), ("metrics.json", 3)):
        job.beside(name, 0.001, pause)
    times = job.captures([20])
    assert len(times) > 25
    assert not job.mixed(times)


def test_shards_that_are_named_so_are_one_save_however_long_it_takes():
    shards = [b"model-%05d-of-00040.safetensors" % number for number in range(40)]
    job = Job(1100).saving(shards, [4], 0.5, 600)
    times = job.captures()
    assert len(times) == 2
    assert not job.mixed(times)


@pytest.mark.parametrize(("pattern", "count"), [(b"layer%d.pt", 12), (b"step-9/part%d.pt", 100)])
def test_a_save_that_is_written_steadily_for_many_quiet_periods_is_not_cut(pattern, count):
    job = Job(1500).saving([pattern % number for number in range(count)], [1], 3, 600)
    times = job.captures()
    assert times and not job.mixed(times)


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
