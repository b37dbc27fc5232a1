import math
import os
import struct
import time

import pytest

from gpuq_sdk.contract.patterns import compile_pattern
from gpuq_sdk.contract.series import MAX_POINTS, MAX_SERIES
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1.event_file_pb2 import BoardEvent
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.keeper import spool
from gpuq_worker.metrics.curves import Curves
from gpuq_worker.metrics.event_files import EventFiles
from gpuq_worker.metrics.event_reader import EventReader
from gpuq_worker.metrics.log_reader import LogReader
from tests.rig.events import record, scalar
from tests.rig.projects import make_files


class Printing:
    """A job's log as the keeper writes it, and one pattern's reader."""

    def __init__(self, folder, pattern, secrets=()):
        log, times, compiled = folder / "log", folder / "times", compile_pattern("m", pattern)
        log.write_bytes(b"--setup printed loss 99\n")
        self.spool = spool.Spool(str(log), secrets, times=str(times))
        self.curve = Curves().named("m", not compiled.step_group)
        self.reader = LogReader(compiled, self.curve, log, times, started_at=0)

    def print(self, data, seconds=60, is_last=False):
        self.spool.write(data)
        if is_last:
            self.spool.close()
        self.reader.read(seconds, is_last)
        return [(point.step, point.value) for point in self.curve.points()]


@pytest.mark.parametrize(
    ("printed", "values"),
    [
        (b"loss 1.5\nloss -2e-3, acc 1\r\nloss 7%]\n", [1.5, -0.002, 7]),
        (b"\rloss 3\rloss 2\rloss 1", [3, 2, 1]),
        (b"\x1b[1mloss\x1b[0m \x1b[32m0.5\x1b(B\x1b[m\n", [0.5]),
        (b"\xff\xfe loss 4 \xc3\nloss 1,234.5\n", [4, 1234.5]),
        (b"loss inf\nloss none\nloss information\nloss nanoGPT\nloss\n5\n", [math.inf]),
        (b"loss '0.5',\nloss tensor(0.25,\nloss [3]\n", [0.5, 0.25, 3]),
        (b"loss 1.5k\nloss 2M,\nloss 3kg\n", [1500, 2e6, 3]),
        (b"loss 123456\nloss 2\n", [2]),
    ],
)
def test_values_are_read_as_jobs_print_them(tmp_path, printed, values):
    job = Printing(tmp_path, r"loss\s(\S+)", secrets=["123456"])
    assert job.print(printed, is_last=True) == list(enumerate(values, 1))


def test_a_line_that_arrives_in_parts_counts_once_it_is_whole(tmp_path):
    job = Printing(tmp_path, r"^step (?P<step>\S+) loss (\S+)$")
    assert job.print(b"step 1,000 loss 0.5\nstep 2,000 loss 0.") == [(1000, 0.5)]
    assert job.print(b"25\n", is_last=True) == [(1000, 0.5), (2000, 0.25)]


def test_a_step_that_is_printed_again_replaces_what_followed_it(tmp_path):
    job = Printing(tmp_path, r"(?P<step>\d+):(\d+)")
    assert job.print(b"1:1\n2:2\n3:3\n2:7\n2:8\n3:9\n", is_last=True) == [(1, 1), (2, 8), (3, 9)]


def test_each_point_has_the_time_at_which_it_was_printed(tmp_path, monkeypatch):
    job = Printing(tmp_path, r"loss (\d+)")
    for second in range(1, 10_001):  # That is several windows of marks.
        monkeypatch.setattr(spool.time, "time", lambda second=second: second)
        job.spool.write(b"\x1b[1m" * (40 if second < 300 else 0) + b"loss %d\n" % second)
    job.print(b"", is_last=True)
    assert all(point.time == point.value for point in job.curve.points())


@pytest.mark.parametrize("seconds", [60, 0.01], ids=["in time", "too slow"])
def test_a_flood_is_thinned_evenly_and_keeps_its_last_value(tmp_path, seconds):
    job = Printing(tmp_path, r"loss (\d+)")
    points = job.print(
        b"".join(b"loss %06d\n" % i for i in range(1, 200_001)), seconds, is_last=True
    )
    assert (300 if seconds > 1 else 40) <= len(points) <= MAX_POINTS and job.curve.is_thinned
    assert points[0] == (1, 1) and points[-1][1] == 200_000
    assert all(abs(step - value) < 2000 for step, value in points)
    assert any(90_000 < value < 110_000 for _, value in points)


def test_a_pattern_that_would_backtrack_for_ever_gets_through_an_endless_line(tmp_path):
    job = Printing(tmp_path, r"(?:a+)+b(\d)|(a)(?:.*z)?")
    assert job.print(b"a" * 5_000_000 + b"\nab7\n", seconds=0.05, is_last=True)[-1][1] == 7


@pytest.mark.parametrize(
    ("name", "pattern", "error"),
    [
        ("loss", "loss (", "does not compile"),
        ("loss", r"(?<=loss )(\d+)", "no look-around"),
        ("loss", r"loss \d+", "has no group"),
        ("loss", r"(?P<step>\d+)", "has no group"),
        ("loss", "(a)" * 400, "shorten"),
        ("loss", "(" + ".{0,1000}" * 50 + ")", "too complex"),
        ("-loss", "(a)", "cannot name"),
        ("a\nb", "(a)", "cannot name"),
    ],
)
def test_a_bad_pattern_is_refused_with_the_remedy(name, pattern, error):
    with pytest.raises(GpuqError, match=error):
        compile_pattern(name, pattern)


class Logging:
    def __init__(self, root):
        self.root, self.curves, self.readers = root, Curves(), {}

    def write(self, folder, data, name="events.out.tfevents.1"):
        (file := self.root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as opened:
            opened.write(data)
        new = EventReader(
            bytes(self.root), f"{folder}/{name}".encode(), self.curves, time.time() - 1, {"taken"}
        )
        self.readers.setdefault(file, new).read(math.inf, math.inf)
        return {each.name: list(each.values) for each in self.curves.pack().series}


def test_an_event_file_is_read_as_it_grows_whatever_else_it_holds(tmp_path):
    job, second = Logging(tmp_path), scalar("loss", 0.1, 2)
    junk = record(b"\xff" * 30) + record(bytes(3_000_000)) + scalar("taken", 1, 1)
    assert job.write("runs/a", scalar("loss", 2, 1) + junk + second[:-9]) == {"loss": [2]}
    assert job.write("runs/a", second[-9:]) == {"loss": [2, 0.1]}
    assert job.write("runs/a", b"\xff" * 100 + scalar("loss", 5, 3)) == {"loss": [2, 0.1]}


def test_scalars_in_tensors_are_read_and_other_tensors_are_not(tmp_path):
    tensors = {
        "packed": {"dtype": 1, "content": struct.pack("<f", 0.5)},
        "listed": {"dtype": 2, "doubles": [0.25]},
        "histogram": {"dtype": 2, "shape": b"\x12\x02\x08\x02", "doubles": [1, 2]},
        "text": {"dtype": 7},
    }
    values = [{"tag": tag, "tensor": tensor} for tag, tensor in tensors.items()]
    event = BoardEvent(wall_time=time.time(), summary={"values": values})
    assert Logging(tmp_path).write("runs", record(event.SerializeToString())) == {
        "packed": [0.5],
        "listed": [0.25],
    }


def test_folders_tell_curves_apart_and_a_file_from_before_the_start_is_passed_over(tmp_path):
    job = Logging(tmp_path)
    job.write("old", scalar("loss", 9, 500, at=time.time() - 3600))
    job.write("logs/train", scalar("epoch_loss", 1, 1))
    job.write("logs/validation", scalar("epoch_loss", 2, 1))
    job.write("runs/x/a_b_test", scalar("a/b", 3, 1))
    job.write("runs/x", scalar("loss", 4, 1) + scalar("loss", 5, 2))
    assert job.write("runs/x", scalar("loss", 6, 1), "events.out.tfevents.rank1") == {
        "train/epoch_loss": [1],
        "validation/epoch_loss": [2],
        "a/b/test": [3],
        "loss": [4, 5],
    }


def test_two_runs_of_one_job_are_not_spliced_and_points_without_steps_are_numbered(tmp_path):
    job = Logging(tmp_path)
    job.write("runs/pretrain", b"".join(scalar("loss", i, i) for i in (1, 2, 3)))
    assert job.write(
        "runs/tune", scalar("loss", 9, 1) + b"".join(scalar("x", i, 0) for i in (4, 5, 6))
    ) == {
        "loss": [1, 2, 3],
        "tune/loss": [9],
        "x": [4, 5, 6],
    }
    assert not job.curves.rewound()
    assert job.write("runs/pretrain", scalar("loss", 7, 2))["loss"] == [1, 7]
    assert job.curves.rewound() == ["loss"]


def test_the_number_of_series_is_bounded_and_one_kind_cannot_take_all(tmp_path):
    job = Logging(tmp_path)
    layers = b"".join(scalar(f"grad_norm/{i}", 1, 1) for i in range(150))
    assert "val_loss" in job.write("runs", layers + scalar("val_loss", 1, 1))
    found = job.write("runs", b"".join(scalar(f"{'long' * 50}{i}", 1, 1) for i in range(500)))
    assert len(found) == MAX_SERIES and job.curves.turned_away


def test_event_files_are_found_unless_they_are_excluded_or_in_a_cache_or_behind_a_link(tmp_path):
    names = ["runs/1.tfevents", "output/.cache/2.tfevents", "old/3.tfevents", "runs/4.tfevents.bak"]
    make_files(tmp_path / "job", dict.fromkeys([*names, ".cache/5.tfevents"], ""))
    (tmp_path / "job/link").symlink_to(make_files(tmp_path / "other", {"6.tfevents": ""}))
    files = EventFiles(bytes(tmp_path / "job"), lambda path: True)
    assert files.find(Selection()) == [name.encode() for name in names]
    assert files.find(Selection(exclude=["old/", "*.bak"])) == [n.encode() for n in names[:2]]


def test_an_event_file_is_not_read_once_its_folder_leads_out_of_the_jobs(tmp_path):
    def is_own(path):
        return os.path.realpath(path).startswith(bytes(tmp_path / "job"))

    for folder in ("job", "other"):
        (tmp_path / folder).mkdir()
    (tmp_path / "other/1.tfevents").write_bytes(scalar("secret", 1, 1))
    (tmp_path / "job/runs").symlink_to(tmp_path / "other")
    curves = Curves()
    reader = EventReader(bytes(tmp_path / "job"), b"runs/1.tfevents", curves, 0, (), is_own)
    with pytest.raises(FileNotFoundError):
        reader.read(math.inf, math.inf)
    assert not curves.latest()
