"""Captures against real writers, in processes of their own."""

import fcntl
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.tree import Tree
from gpuq_worker.checkpoint.capture import staging
from gpuq_worker.checkpoint.capture import watch as watch_module
from gpuq_worker.checkpoint.capture.staging import Deferred, Stager
from gpuq_worker.checkpoint.capture.watch import Watch
from gpuq_worker.checkpoint.capture.writers import Writers
from tests.rig import until
from tests.unit.sdk.snapshot.snapshots import Bucket
from tests.unit.worker.checkpoint import saver


class Bench:
    """A folder, with the product's capture and snapshot code on it."""

    def __init__(self, folder, quiet, leases=True):
        self.folder, self.output = folder, folder / "output"
        self.output.mkdir()
        self.job_pid = 0
        writers = Writers(folder, lambda: self.job_pid)
        assert writers.has_leases
        writers.has_leases = leases
        self.watch = Watch(os.fsencode(self.output), quiet, writers, Tree())
        self.stager = Stager(self.watch, writers, folder, folder / "save.lock", lambda size: None)
        self.bucket, self.parents = Bucket(), []

    def attempt(self):
        """The files of a checkpoint, if one can be taken now."""
        if self.watch.poll() or not self.stager.has_news:
            return None
        with suppress(Deferred):
            self.staged = self.stager.take()
            self.stager.accept(self.staged)
            with self.bucket.writer(*self.parents) as writer:
                self.staged.write(writer)
                self.parents = [writer.finish()]
            restored = self.bucket.restore(self.parents[0], self.folder / "restored")
            files = {
                str(f.relative_to(restored)): f.read_bytes()
                for f in restored.rglob("*")
                if f.is_file()
            }
            remove_tree(restored)
            remove_tree(self.staged.folder)
            return files
        return None

    def capture(self, patience=120):
        deadline = time.monotonic() + patience
        while (files := self.attempt()) is None and time.monotonic() < deadline:
            time.sleep(0.004)
        return files

    @contextmanager
    def job(self, *arguments):
        # Under a shell, which stands where the keeper does.
        command = ["sh", "-c", '"$@"; true', "sh", sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, cwd=self.output, start_new_session=True) as process:
            self.job_pid = process.pid
            try:
                yield
            finally:
                os.killpg(process.pid, 9)


def check_whole(bench, files, style):
    """False if the machine stalled the writer between two files, where gpuq promises nothing."""
    saves = {}
    for path, content in files.items():
        assert content == content[:8] * (1 if path.endswith(".json") else saver.SIZE // 8), (
            f"{path} is torn"
        )
        saves.setdefault(os.path.dirname(path), {})[os.path.basename(path)] = int(content[:8])
    names = {*saver.FILES} if style in ("several", "rotate") else {"model.pt"}
    if all(steps.keys() == names and len({*steps.values()}) == 1 for steps in saves.values()):
        return True
    step, file = max(max(steps.values()) for steps in saves.values()), bench.folder / "durations"
    until(lambda: file.exists() and file.read_text().count("\n") >= step)
    assert len(names) > 1 and float(file.read_text().split()[step - 1]) > 0.05, f"mixed: {saves}"
    return False


@pytest.mark.faults
def test_a_thousand_captures_of_five_kinds_of_writer_are_whole(tmp_path):
    with ExitStack() as jobs:
        benches, taken = {}, dict.fromkeys(saver.STYLES, 0)
        for style in saver.STYLES:
            (tmp_path / style).mkdir()
            benches[style] = bench = Bench(tmp_path / style, quiet=0.15)
            jobs.enter_context(bench.job(saver.__file__, style, ".", 0.2))
        taken_at = dict.fromkeys(benches, time.monotonic())
        while min(taken.values()) < 200:
            assert time.monotonic() < min(taken_at.values()) + 60, f"a writer starves: {taken}"
            time.sleep(0.01)
            for style, bench in benches.items():
                if (files := bench.attempt()) and check_whole(bench, files, style):
                    taken[style], taken_at[style] = taken[style] + 1, time.monotonic()


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.parametrize("style", ["stall", "several", "rotate"])
def test_saves_faster_than_the_quiet_period_do_not_starve_captures(tmp_path, style, leases):
    bench = Bench(tmp_path, quiet=0.6, leases=leases)
    with bench.job(saver.__file__, style, ".", 0.3):
        whole = 0
        while whole < 5:
            whole += check_whole(bench, bench.capture(), style)


def test_a_file_open_for_writing_defers_everything_however_long_it_is_still(tmp_path, monkeypatch):
    monkeypatch.setattr(watch_module, "HELD_OPEN_SECONDS", 0.05)
    bench = Bench(tmp_path, quiet=0.01)
    (bench.output / "state.json").write_text("new")
    with (bench.output / "model.safetensors").open("wb", buffering=0) as file:
        file.write(b"half")
        assert bench.capture(patience=0.5) is None
        file.write(b" and whole")
    assert bench.capture() == {"state.json": b"new", "model.safetensors": b"half and whole"}


def test_logs_never_block_and_files_held_open_are_copied_and_flagged(tmp_path, monkeypatch):
    monkeypatch.setattr(watch_module, "HELD_OPEN_SECONDS", 0.2)
    bench = Bench(tmp_path, quiet=0.01)
    with (
        (bench.output / "metrics.csv").open("wb", 0) as log,
        (bench.output / "table.map").open("wb", 0),
    ):
        log.write(b"1\n")
        assert bench.capture() == {"metrics.csv": b"1\n", "table.map": b""}
        assert bench.parents[0].snapshot.open_files == 1
        log.write(b"2\n")
        assert bench.capture()["metrics.csv"] == b"1\n2\n"


@pytest.mark.parametrize(
    "how",
    [
        "open('progress', 'w').write('x' * 99)",
        "open('t', 'w').write('x' * 99); os.rename('t', 'progress')",
    ],
)
def test_a_small_file_rewritten_without_pause_starves_nothing(tmp_path, how):
    bench = Bench(tmp_path, quiet=0.2)
    (bench.output / "model.pt").write_bytes(bytes(20_000_000))
    (bench.output / "progress").write_text("x" * 99)
    with bench.job("-c", f"import os, time\nwhile True: {how}; time.sleep(0.001)"):
        for _ in range(5):
            assert bench.capture()["progress"] == b"x" * 99


def test_an_unfinished_trainer_folder_is_left_out_but_another_programs_is_not(tmp_path):
    bench = Bench(tmp_path, quiet=0.01)
    kept = [
        "hf/checkpoint-5/model.safetensors",
        "hf/checkpoint-5/trainer_state.json",
        "own/checkpoint-1/w.pt",
    ]
    for name in [*kept, "hf/checkpoint-10/model.safetensors"]:
        (bench.output / name).parent.mkdir(parents=True, exist_ok=True)
        (bench.output / name).touch()
    assert sorted(bench.capture()) == kept


def test_no_capture_is_taken_while_the_job_holds_the_save_lock(tmp_path):
    bench = Bench(tmp_path, quiet=0.01)
    with (tmp_path / "save.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (bench.output / "a.pt").write_text("1")
        assert bench.capture(patience=0.3) is None
        (bench.output / "b.pt").write_text("1")
    assert sorted(bench.capture()) == ["a.pt", "b.pt"]


def test_one_long_save_of_many_files_is_not_taken_for_many_quick_saves(tmp_path):
    now = [time.time()]
    writers = Writers(tmp_path, lambda: 0)
    (output := tmp_path / "output").mkdir()
    watch = Watch(os.fsencode(output), 10, writers, Tree(), clock=lambda: now[0])
    for shard in range(30):
        (output / f"shard-{shard}.safetensors").touch()
        for _ in range(3):
            now[0] += 1
            assert watch.poll()
    now[0] += 10
    assert not watch.poll()


SAVES = """
import itertools, pathlib, sys, threading, time
def side():
    for n in itertools.count():
        pathlib.Path(sys.argv[1].format(n)).write_text("x")
        time.sleep(float(sys.argv[2]))
threading.Thread(target=side, daemon=True).start()
for step in itertools.count():
    for name in ("state.json", "model.pt", "optimizer.pt"):
        pathlib.Path(name).write_text(str(step))
        time.sleep(0.1)
    time.sleep(1.2)
"""


@pytest.mark.parametrize(
    "side", [("losses.npy", 0.03), ("sample-{}.npy", 0.01), ("{}.png", 0.01)], ids=str
)
def test_busy_side_files_neither_starve_captures_nor_hurry_them_into_a_save(tmp_path, side):
    bench = Bench(tmp_path, quiet=0.7)
    (bench.output / "base.pt").touch()
    with bench.job("-c", SAVES, *side):
        steps = set()
        while len(steps) < 3:
            files = bench.capture()
            assert files["state.json"] == files["model.pt"] == files["optimizer.pt"]
            steps.add(files["model.pt"])


@pytest.mark.parametrize("name", ["model.bin", "optimizer.bin"])
def test_a_save_that_goes_on_during_the_copy_spoils_the_capture(tmp_path, monkeypatch, name):
    bench, copy = Bench(tmp_path, quiet=0.01), staging._copy_large
    (bench.output / "model.bin").write_bytes(b"1" * (2 << 20))
    # A file that has only just changed would be held with a lease, and the writer would wait.
    until(lambda: not bench.watch.poll() and bench.watch.tree.nodes[b"model.bin"].settled_stamp())

    def copy_and_save(*arguments):
        size = copy(*arguments)
        (bench.output / name).write_bytes(b"2" * (2 << 20))
        return size

    monkeypatch.setattr(staging, "_copy_large", copy_and_save)
    reason = "changed while it was being copied" if name == "model.bin" else "a save began"
    with pytest.raises(Deferred, match=reason):
        bench.stager.take()
