"""Formats, sets of files, and generated writers that die at any byte, on a clock that tests set."""

import io
import json
import os
import pickle
import random
import struct
import tempfile
import time
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.tree import Tree
from gpuq_worker.checkpoint import kinds
from gpuq_worker.checkpoint.capture import formats, wholeness
from gpuq_worker.checkpoint.capture.resume import ended_between_saves
from gpuq_worker.checkpoint.capture.watch import HELD_OPEN_SECONDS, Watch
from gpuq_worker.keeper.run import Exit
from tests.rig.projects import make_files

QUIET = 10


def as_zip(payload):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("data", payload)
    return data.getvalue()


def as_safetensors(payload):
    header = json.dumps({"w": {"data_offsets": [0, len(payload)]}}).encode()
    return struct.pack("<Q", len(header)) + header + payload


def as_npy(payload):
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (%d,), }\n" % len(payload)
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + payload


def as_hdf5(payload):
    addresses = struct.pack("<QQQQI", 0, 2**64 - 1, 48 + len(payload), 48, 0)
    return b"\x89HDF\r\n\x1a\n" + bytes([2, 8, 8, 0]) + addresses + payload


FORMATS = {
    "pt": as_zip,
    "safetensors": as_safetensors,
    "npy": as_npy,
    "h5": as_hdf5,
    "pkl": pickle.dumps,
    "json": lambda payload: json.dumps([payload.decode()]).encode(),
}


@pytest.mark.parametrize("ending", FORMATS)
def test_a_format_tells_a_whole_file_from_every_shorter_one(tmp_path, ending):
    whole, file = FORMATS[ending](b"payload" * 20), tmp_path / f"a.{ending}"
    for size in range(formats.least_telling(os.fsencode(file)), len(whole) + 1):
        file.write_bytes(whole[:size])
        assert formats.is_cut_short(os.fsencode(file)) == (size < len(whole)), size


@given(
    st.sampled_from(sorted(FORMATS)), st.lists(st.tuples(st.integers(0, 90), st.binary(max_size=9)))
)
def test_no_damage_to_a_header_makes_the_check_fail(ending, damage):
    content = bytearray(FORMATS[ending](b"payload" * 20))
    for at, data in damage:
        content[at : at + len(data)] = data
    with tempfile.NamedTemporaryFile(suffix=f".{ending}", buffering=0) as file:
        file.write(content)
        assert formats.is_cut_short(os.fsencode(file.name)) in (True, False)


class Folder:
    """Real files under the real watch. Their times, and whether they are open, are made up."""

    def __init__(self, path):
        self.path, self.now, self.open, self._times = path, 1000.0, set(), {}
        self.watch = Watch(os.fsencode(path), QUIET, self, Tree(), lambda: self.now, self._scan)
        self.watch.last.version_of = lambda name: self._captured.nodes.get(name)
        self._captured, self.checkpoints = Tree(), [{}]

    def is_open(self, path):
        return os.path.basename(path).decode() in self.open

    def write(self, name, content):
        (self.path / name).write_bytes(content)
        self._times[name.encode()] = int(self.now * 1e9)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            if not self.watch.poll() and self.watch.tree != self._captured:
                self._captured, before = self.watch.tree, self.checkpoints[-1]
                self.checkpoints.append(
                    {
                        name: before[name]
                        if path in self.watch.left_out
                        else (self.path / name).read_bytes()
                        for path in self._captured.nodes
                        for name in [path.decode()]
                    }
                )

    def is_resumable_after_handler(self, names, status):
        told_at = self.now
        for name in names:
            self.write(name, as_zip(b"handler"))
        exit = Exit(True, status, self.now, asked=True, told_at=told_at, handled=True)
        return ended_between_saves(self.watch, self._captured, exit, 60)

    def _scan(self):
        nodes = trees.scan(os.fsencode(self.path)).nodes.items()
        return Tree(
            {p: n._replace(mtime_ns=self._times[p], ctime_ns=self._times[p]) for p, n in nodes}
        )


@settings(max_examples=60, derandomize=True)
@given(st.integers(0, 2**32))
def test_no_torn_or_mixed_save_is_captured_and_no_whole_one_is_passed_over(seed):
    luck = random.Random(seed)
    stems = luck.sample(["model", "optimizer", "rank0", "rank1", "ema"], luck.randint(1, 4))
    endings = {stem: luck.choice(sorted(FORMATS.keys() - {"json"})) for stem in stems}

    def files_of(step):
        return {f"{s}.{e}": FORMATS[e](b"step %3d" % step * 9) for s, e in endings.items()}

    with tempfile.TemporaryDirectory() as scratch:
        folder, whole = Folder(Path(scratch)), []
        for step in range(8):
            files = list(files_of(step).items())
            # The first two saves show the set. Later ones may pause for long, or die.
            dies_in = luck.randrange(len(files)) if step > 1 and luck.random() < 0.4 else None
            for index, (name, content) in enumerate(files):
                if index == dies_in:
                    if luck.random() < 0.7:
                        folder.write(name, content[: luck.randrange(len(content))])
                    break
                folder.write(name, content)
                folder.wait(luck.choice([0, 1, 3] if step < 2 else [0, 3, 4 * QUIET]))
            folder.wait(luck.randint(2 * QUIET, 4 * QUIET))
            if dies_in is not None:
                break
            whole.append(dict(files))
        assert folder.checkpoints[1:] == whole


def test_a_job_that_changes_what_it_saves_is_waited_for_only_once(tmp_path):
    folder = Folder(tmp_path)
    folder.write("features.npy", as_npy(b"once"))
    for step, pause in enumerate([2, wholeness.SHORT_WAIT + 2, 2]):
        folder.write("model.pt", content := as_zip(b"%d" % step))
        folder.wait(pause * QUIET)
        assert folder.checkpoints[-1]["model.pt"] == content


def test_a_file_that_stays_cut_short_is_left_out_with_its_save_and_stops_no_other(tmp_path):
    folder = Folder(tmp_path)
    for content in (as_zip(b"1"), as_zip(b"2")[:50]):
        folder.write("optimizer.pt", as_zip(content))
        folder.write("model.pt", content)
        folder.wait(2 * QUIET)
    folder.write("notes.txt", b"goes on")
    folder.wait((wholeness.LONG_WAIT + 2) * QUIET)
    assert folder.checkpoints[-1] == folder.checkpoints[1] | {"notes.txt": b"goes on"}


def test_a_later_whole_save_does_not_wait_for_an_earlier_one_that_was_cut_short(tmp_path):
    folder = Folder(tmp_path)
    for step, size in enumerate([None, 50, None]):
        folder.write(f"step-{step}.pt", as_zip(b"weights")[:size])
        folder.wait(2 * QUIET)
    assert folder.checkpoints[-1].keys() == {"step-0.pt", "step-2.pt"}


def test_a_stream_that_is_called_json_stops_nothing(tmp_path):
    folder = Folder(tmp_path)
    for lines in (1, 2, 3):
        folder.write("metrics.json", content := b'{"loss": 1}\n' * lines)
        folder.wait(2 * QUIET)
        assert folder.checkpoints[-1] == {"metrics.json": content}


def test_a_mapped_array_does_not_stop_the_checkpoints_of_a_model(tmp_path):
    folder = Folder(tmp_path)
    folder.open.add("buffer.npy")
    folder.write("buffer.npy", as_npy(b"replay"))
    folder.write("model.pt", as_zip(b"1"))
    folder.wait(int(HELD_OPEN_SECONDS) + 2 * QUIET)
    assert folder.checkpoints[-1].keys() == {"buffer.npy", "model.pt"}


def test_a_table_that_is_being_rewritten_is_no_log(tmp_path):
    folder = Folder(tmp_path)
    folder.write("results.csv", rows := b"row\n" * 100)
    folder.wait(2)
    folder.open.add("results.csv")
    folder.write("results.csv", rows[:8])
    folder.wait(2 * QUIET)
    assert folder.checkpoints[-1] == {"results.csv": rows}


def test_a_clock_that_steps_back_does_not_stop_captures(tmp_path, monkeypatch):
    folder, real = Folder(tmp_path), time.time
    watch = Watch(os.fsencode(tmp_path), 0.05, folder, Tree())
    monkeypatch.setattr(time, "time", lambda: real() + 3600)
    folder.write("model.pt", b"1")
    watch.poll()
    monkeypatch.setattr(time, "time", real)
    time.sleep(0.1)
    assert watch.poll() == ""


def test_the_folders_of_save_model_are_kept(tmp_path):
    names = [
        f"checkpoint-{n}/{f}" for n in (1, 2) for f in ("model.safetensors", "training_args.bin")
    ]
    tree = trees.scan(os.fsencode(make_files(tmp_path, dict.fromkeys(names, "x"))))
    assert kinds.without_unfinished_saves(tree) == tree


@pytest.mark.parametrize(
    ("periodic", "status", "is_resumable"),
    [
        (["epoch{}.pt"], 143, True),
        (["metrics.txt"], 143, True),
        (["optimizer.pt"], 0, True),
        (["optimizer.pt"], 1, False),
    ],
)
def test_a_handler_may_save_less_than_the_periodic_save(tmp_path, periodic, status, is_resumable):
    folder = Folder(tmp_path)
    for step in range(3):
        for name in ["last.pt", *periodic]:
            folder.write(name.format(step), as_zip(b"%d" % step))
        folder.wait(2 * QUIET)
    assert folder.is_resumable_after_handler(["last.pt"], status) == is_resumable


def test_an_old_file_that_was_cut_short_does_not_spoil_a_handlers_save(tmp_path):
    folder = Folder(tmp_path)
    for step, size in enumerate([None, 50, None]):
        folder.write(f"step-{step}.pt", as_zip(b"weights")[:size])
        folder.wait(2 * QUIET)
    assert folder.is_resumable_after_handler(["step-3.pt"], 0)


@pytest.mark.parametrize("torn", ["progress.json", "step-2.pt"])
def test_no_checkpoint_is_left_without_weights(tmp_path, torn):
    folder, progress = Folder(tmp_path), b'{"step": 1234}'
    for step in (1, 2):
        files = {f"step-{step}.pt": as_zip(b"weights"), "progress.json": progress}
        for name, content in files.items():
            folder.write(name, content[:12] if (name, step) == (torn, 2) else content)
        (tmp_path / f"step-{step - 1}.pt").unlink(missing_ok=True)
        folder.wait(2 * QUIET)
    folder.wait((wholeness.LONG_WAIT + 2) * QUIET)
    assert as_zip(b"weights")[:4] in {content[:4] for content in folder.checkpoints[-1].values()}
    assert all(len(content) > 12 for content in folder.checkpoints[-1].values())


def test_a_tiny_pickle_is_whole(tmp_path):
    folder = Folder(tmp_path)
    for value in (list(range(50)), []):
        folder.write("pending.pkl", pickle.dumps(value))
        folder.wait(2 * QUIET)
        assert folder.checkpoints[-1] == {"pending.pkl": pickle.dumps(value)}


@pytest.mark.parametrize("trouble", [None, "killed", "cut off", "cut short"])
def test_a_save_that_the_stop_has_broken_off_is_not_resumed_from(tmp_path, trouble):
    folder, told_at = Folder(tmp_path), 1000.0
    # No check knows the format of the .bin file, so only the keeper can tell that it is unfinished.
    folder.write("model.bin", b"weights")
    folder.write("optimizer.pt", as_zip(b"state")[: -5 if trouble == "cut short" else None])
    exit = Exit(True, 0, told_at, asked=True, told_at=told_at, handled=True)
    exit.killed = trouble == "killed"
    exit.cut_off = [(tmp_path / "model.bin").stat().st_ino] if trouble == "cut off" else []
    assert ended_between_saves(folder.watch, Tree(), exit, 60) == (trouble is None)
