"""Which files of a job's folder are kept, and how a snapshot lays them out."""

import os
import random
import shutil
import stat
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuq_sdk.errors import DamagedError
from gpuq_sdk.snapshot import layout
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_SYMLINK, Entry, Manifest
from gpuq_worker.checkpoint import advice, kinds, repairs, verdict, written
from gpuq_worker.checkpoint.selection import Selection
from gpuq_worker.checkpoint.written import Written
from tests.rig.projects import make_files
from tests.unit.sdk.snapshot.snapshots import Bucket, restore

SHIPPED = {"train.py": "", "pretrained.pt": "old", "configs/a.yaml": "", "out/README": ""}


def start(folder, save=(), exclude=(), shipped=SHIPPED):
    (make_files(folder, shipped) / "output").mkdir()
    (folder / "input").mkdir()
    root, selection = os.fsencode(folder), Selection(save, exclude)
    return Written(root, selection, Written(root, selection, {}).take_baseline())


def names(tree):
    return {os.fsdecode(p) for p, node in tree.nodes.items() if not stat.S_ISDIR(node.mode)}


def write(folder, *paths):
    make_files(folder, dict.fromkeys(paths, "written"))


OWN = {"out/a.pt", "runs/1/a.pt", "runs/1/b.txt", "top.pt", "configs/a.yaml", "output/log.csv"}
NOT_OWN = ("input/x", ".venv/pyvenv.cfg", ".venv/lib/x.pt", "__pycache__/a.pyc")


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        ([], OWN),
        (["."], OWN),
        (["out"], {"out/README", "out/a.pt"}),
        (["runs/1/b.txt", "absent/x"], {"runs/1/b.txt"}),
        (["*.pt"], {"pretrained.pt", "top.pt"}),
        (["r*/*/*.pt"], {"runs/1/a.pt"}),
        (["**/a.pt", "**/x.pt"], {"out/a.pt", "runs/1/a.pt"}),
        (["output"], set()),
    ],
)
def test_save_limits_the_checkpoints_and_only_save_output_the_result(tmp_path, save, expected):
    files = start(tmp_path, save)
    write(tmp_path, *OWN, *NOT_OWN)
    files.sweep()
    assert names(files.scan()) == (expected := expected | {"output/log.csv"})
    assert names(files.result()) == (expected if save == ["output"] else expected | OWN)


@pytest.mark.parametrize(
    ("exclude", "gone", "back"),
    [
        (["runs/"], {"runs/1/a.pt", "runs/1/b.txt"}, set()),
        (["*.pt", "!top.pt"], {"out/a.pt", "runs/1/a.pt"}, set()),
        (["/a.pt", "top.pt/"], set(), set()),
        (["output/*.csv"], {"output/log.csv"}, set()),
        (["!/.venv", "!input"], set(), {".venv/pyvenv.cfg", ".venv/lib/x.pt"}),
    ],
)
def test_exclude_has_the_syntax_of_gitignore(tmp_path, exclude, gone, back):
    files = start(tmp_path, exclude=exclude)
    write(tmp_path, *OWN, *NOT_OWN)
    assert names(files.result()) == OWN - gone | back


def test_no_path_reaches_outside_through_a_link(tmp_path):
    write(tmp_path, "outside/secret.pt")
    files = start(job := tmp_path / "job", ["link", "link/secret.pt", "*/*.pt", "**/secret.pt"])
    (job / "link").symlink_to("../outside")
    assert names(files.result()) == {"link"}


FOLDERS = ("", "out", "output", "data", "tmp", "cache", "src", "runs/a", "mlruns/0", "scratch")
FILES = ("model.json", "model.txt", "ppo.zip", "a.nemo", "unet.pth", "results.csv", "n.ipynb")
FILES += ("token_to_id.json", ".env", "key.pem", "x.tmp", "no suffix", "train.py", "caf\udce9")


def change_something(rng, job, count):
    """Writes, appends to, renames or deletes something, as a job might."""
    folder = job / rng.choice(FOLDERS)
    file, action = folder / rng.choice(FILES), rng.random()
    folder.mkdir(parents=True, exist_ok=True)
    if action < 0.6:
        with file.open(rng.choice("wa")) as opened:
            opened.write(f"change {count};")
    elif action < 0.7 and file.exists():
        file.replace(job / rng.choice(FILES))
    elif action < 0.8:
        file.unlink(missing_ok=True)
    elif folder not in (job, job / "output"):
        if action < 0.9:
            shutil.rmtree(folder)
        else:
            folder.rename(job / f"moved{count}")


@pytest.mark.parametrize("seed", range(60))
def test_the_workdir_and_the_result_together_are_the_folder_less_what_was_excluded(
    tmp_path, monkeypatch, seed
):
    rng, job, bucket = random.Random(seed), tmp_path / "job", Bucket()
    monkeypatch.setattr(written, "MAX_ACTIVE", rng.choice([0, 2000]))
    monkeypatch.setattr(written, "ACTIVE_NS", 0)
    shipped = {f"{folder}/{name}": "shipped" for folder in ("src", "data") for name in FILES[:5]}
    save, exclude = (
        rng.choice([[], [], ["out"], ["*.zip"]]),
        rng.choice([[], ["scratch/", "*.tmp"]]),
    )
    files = start(job, save, exclude, shipped)
    for count in range(80):
        change_something(rng, job, count)
        rng.choice([files.scan, files.sweep, lambda: files.sweep(True), lambda: None])()
    result = files.result()
    with bucket.writer(of_job=Manifest()) as writer:
        trees.write(os.fsencode(job), result, writer)
        reader = Reader(writer.finish().snapshot, bucket)
    (stored := tmp_path / "stored").mkdir()
    restore(reader, stored, layout.in_job_folder(reader.manifest))

    def is_kept(path):
        return not (exclude and (path.startswith("scratch/") or path.endswith(".tmp")))

    left = {path: text for path, text in shipped.items() if os.fsencode(path) not in result.deleted}
    expected = {path: text for path, text in texts(job).items() if is_kept(path)}
    assert left | texts(stored) == expected


def texts(folder):
    return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}


def test_odd_entries_are_stored_or_named(tmp_path):
    files = start(tmp_path)
    write(tmp_path, "model.json", "/".join(["d" * 200] * 16) + "/deep.txt")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")
    (note,) = repairs.make_storable(os.fsencode(tmp_path), files)
    kept = names(files.result())
    (deep,) = kept - {"model.json", "dangling"}
    assert deep.startswith("too-long/") and deep.endswith("deep.txt") and "too-long/" in note
    assert len(kept) == 3
    assert advice.about_unkept(files) == [f"gpuq does not keep pipe, which {written.SPECIAL}"]


def test_a_folder_of_too_many_files_is_named_and_the_rest_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(written, "MAX_ENTRIES", 20)
    files = start(tmp_path)
    write(tmp_path, "model.pt", "runs/last.pt", *(f"frames/{n}.png" for n in range(30)))
    assert names(files.result()) == {"model.pt", "runs/last.pt"}
    assert "does not keep frames" in advice.about_unkept(files)[0]


@pytest.mark.parametrize("count", [100, 1000])
def test_a_scan_costs_the_same_however_many_files_the_workdir_has(tmp_path, monkeypatch, count):
    files = start(tmp_path, shipped={f"src/{index}.py": "" for index in range(count)})
    write(tmp_path, "out/model.pt")
    time.sleep(2 * trees.CLOCK_TICK_NS / 1e9)  # Until then, a folder's time cannot be trusted.
    files.sweep()
    looks = []
    for name in ("stat", "lstat", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, **k: looks.append(a) or real(*a, **k))
    assert names(files.scan()) == {"out/model.pt"}
    assert 0 < len(looks) < 15


@pytest.mark.parametrize(
    ("changed", "is_redone", "expected"),
    [
        ("train.log", False, api.VERDICT_LOGS),
        ("config.json wandb/run/a.json", False, api.VERDICT_LOGS),
        ("results.csv", False, api.VERDICT_RESULTS),
        ("results.csv", True, api.VERDICT_LOGS),
        ("sample.png", False, api.VERDICT_RESULTS),
        ("last.pt train.log", False, api.VERDICT_SAVED),
        ("ckpt/7/_CHECKPOINT_METADATA ckpt/7/d/e8b7", False, api.VERDICT_SAVED),
        ("last.pt", True, api.VERDICT_REDONE),
    ],
)
def test_a_snapshot_gets_one_verdict(tmp_path, changed, is_redone, expected):
    files = start(tmp_path)
    make_files(tmp_path, dict.fromkeys(["last.pt", "results.csv", "train.log"], "1"))
    before = files.result()
    write(tmp_path, *changed.split())
    assert verdict.judge(before, files.result(), kinds.by_name, lambda _: is_redone) == expected


NAMES = st.sampled_from(["a", "b", "output", "outside-output.a"])


@given(st.lists(st.lists(NAMES, min_size=1, max_size=3).map("/".join), max_size=8))
def test_a_fetch_and_a_restore_lose_no_file_whatever_clashes(paths):
    with tempfile.TemporaryDirectory() as scratch:
        job, bucket, files = Path(scratch, "job"), Bucket(), {}
        saved = start(job, shipped={"train.py": ""})
        for path in paths:
            if not (job / path).exists() and not any(
                each.is_file() for each in (job / path).parents
            ):
                files |= {path: path}
                make_files(job, {path: path})
        with bucket.writer(of_job=Manifest()) as writer:
            trees.write(os.fsencode(job), saved.result(), writer)
            stored = writer.finish()

        fetched = texts(bucket.restore(stored, Path(scratch, "fetched")))
        assert sorted(fetched.values()) == sorted(files)
        assert all(fetched[p[7:]] == p for p in files if p.startswith("output/"))
        reader = Reader(stored.snapshot, bucket)
        (again := Path(scratch, "again")).mkdir()
        restore(reader, again, layout.in_job_folder(reader.manifest))
        assert texts(again) == files


@pytest.mark.parametrize("home", [b"../x", b"/x", b"input/x", b"output/x", b"link/x", b"a//x"])
def test_a_manifest_cannot_put_a_file_outside_the_jobs_folder(home):
    link = Entry(path=b"l", home=b"link", kind=ENTRY_KIND_SYMLINK, target=b"/tmp")
    with pytest.raises(DamagedError):
        layout.in_job_folder(
            Manifest(entries=[link, Entry(path=b"x", home=home, kind=ENTRY_KIND_FILE)])
        )
