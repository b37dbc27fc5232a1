"""Which files of a job's folder are kept, how a snapshot lays them out, and which save is resumed."""

import mmap
import os
import stat
import tempfile
import time
from pathlib import Path

import pytest
from gpuq_worker.checkpoint.baseline import Baseline
from gpuq_worker.checkpoint.saved_paths import SavedPaths
from hypothesis import given
from hypothesis import strategies as st

from gpuq_sdk.errors import DamagedError
from gpuq_sdk.snapshot import layout
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.tree import Node
from gpuq_sdk.units import MIB
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_SYMLINK, Entry, Manifest
from gpuq_worker.checkpoint import reads, saved_paths, saves
from tests.rig.projects import make_files
from tests.unit.sdk.snapshot.snapshots import Bucket, restore

SHIPPED = {"train.py": "", "pretrained.pt": "old", "configs/a.yaml": "", "out/README": ""}


def start(folder, *patterns, shipped=SHIPPED):
    (make_files(folder, shipped) / "output").mkdir()
    (folder / "input").mkdir()
    return SavedPaths(os.fsencode(folder), patterns, Baseline.of(os.fsencode(folder)))


def kept(saved):
    saved.search()
    nodes = saved.scan().nodes
    return {os.fsdecode(path) for path, node in nodes.items() if not stat.S_ISDIR(node.mode)}


def write(folder, *names):
    make_files(folder, dict.fromkeys(names, "written"))


WRITTEN = ("out/a.pt", "runs/1/a.pt", "runs/1/b.txt", "top.pt", "output/log.csv", "input/x")
WRITTEN += (".venv/pyvenv.cfg", ".venv/lib/x.pt", "__pycache__/a.pyc", "configs/a.yaml")


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["out"], {"out/README", "out/a.pt"}),
        (["runs/1/b.txt", "absent/x"], {"runs/1/b.txt"}),
        (["*.pt"], {"pretrained.pt", "top.pt"}),
        (["r*/*/*.pt"], {"runs/1/a.pt"}),
        (["**/a.pt", "**/x.pt"], {"out/a.pt", "runs/1/a.pt"}),
        (["."], {"out/a.pt", "runs/1/a.pt", "runs/1/b.txt", "top.pt", "configs/a.yaml"}),
        (["output"], set()),
    ],
)
def test_save_names_folders_files_and_globs_and_output_is_always_kept(tmp_path, patterns, expected):
    saved = start(tmp_path, *patterns)
    write(tmp_path, *WRITTEN)
    assert kept(saved) == expected | {"output/log.csv"}
    assert all(saved_paths.covers(patterns, os.fsencode(path)) for path in expected)


def test_no_saved_path_reaches_outside_through_a_link(tmp_path):
    write(tmp_path, "outside/secret.pt")
    saved = start(job := tmp_path / "job", "link", "link/secret.pt", "*/*.pt", "**/secret.pt")
    (job / "link").symlink_to("../outside")
    assert kept(saved) == {"link"}
    assert "link is a link, and gpuq does not keep what it points to" in saved.warnings()[0]


def test_without_save_model_files_are_kept_with_the_files_of_their_save(tmp_path):
    saved = start(tmp_path)
    save = {
        "out/checkpoint-5/model.safetensors",
        "out/checkpoint-5/1_Pooling/config.json",
        "out/latest",
    }
    write(tmp_path, *save, "notes.txt", "scratch/x.txt", "data/train.bin", ".cache/hub/w.pt")
    assert kept(saved) == save and not saved.warnings()
    write(tmp_path, "pretrained.pt")
    assert kept(saved) == save | {"pretrained.pt", "notes.txt"}


@pytest.mark.parametrize(
    "why", ["--save", "output/ holds a model", "output/ holds a model or a large", "take over"]
)
def test_model_files_that_are_not_kept_are_named(tmp_path, monkeypatch, why):
    saved = start(tmp_path, *(["output"] if why == "--save" else []))
    write(tmp_path, "runs/last.ckpt")
    if why == "take over":
        monkeypatch.setattr(saved_paths, "MAX_FOUND", 1)
    elif why != "--save":
        make_files(tmp_path, {"output/big" if "large" in why else "output/m.pt": bytes(2 * MIB)})
    assert "runs/last.ckpt" not in kept(saved)
    (warning,) = saved.warnings()
    assert "runs/last.ckpt" in warning and why in warning and "--save runs" in warning


def test_a_save_made_of_several_folders_is_kept_whole_but_not_a_dataset_beside_it(tmp_path):
    saved = start(tmp_path)
    save = {"out/unet/m.safetensors", "out/index.json", "out/scheduler/config.json"}
    write(tmp_path, *save, "out/data/a.txt", *(f"out/frames/{n}.png" for n in range(1001)))
    assert kept(saved) == save


def test_credentials_beside_a_model_stay_on_the_node_and_are_named(tmp_path):
    (tmp_path / "output").mkdir()
    root = os.fsencode(tmp_path)
    saved = SavedPaths(root, [], Baseline.of(root), secrets=["hunter2secret", "1"])
    save = {"out/model.pt", "out/special_tokens_map.json", "out/tokenizer.json"}
    write(tmp_path, *save, "out/gcp-key.json", "out/server.pem", "out/.env")
    make_files(tmp_path, {"out/db.ini": "password = hunter2secret", "out/step": "1"})
    assert kept(saved) == save | {"out/step"}
    (warning,) = saved.warnings()
    assert "out/.env and 3 more" in warning and "credential" in warning


@pytest.mark.parametrize("later", ["a large file in output/", "too many models"])
def test_a_model_that_has_been_stored_stays_in_later_checkpoints(tmp_path, monkeypatch, later):
    saved = start(tmp_path)
    write(tmp_path, "out/1.pt")
    assert kept(saved) == {"out/1.pt"}
    saved.note_stored(saved.scan())
    if later == "too many models":
        monkeypatch.setattr(saved_paths, "MAX_FOUND", 10)
        write(tmp_path, "out/2.pt")
    else:
        make_files(tmp_path, {"output/samples.png": bytes(2 * MIB)})
    assert kept(saved) - {"output/samples.png"} == {"out/1.pt"}


@pytest.mark.parametrize("count", [100, 1000])
def test_a_repeated_search_costs_the_same_however_many_files_the_workdir_has(
    tmp_path, monkeypatch, count
):
    saved = start(tmp_path, shipped={f"src/{index}.py": "" for index in range(count)})
    write(tmp_path, "out/model.pt")
    time.sleep(2 * trees.CLOCK_TICK_NS / 1e9)  # Until then, a folder's time cannot be trusted.
    saved.search()
    looks = []
    for name in ("stat", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, **k: looks.append(a) or real(*a, **k))
    assert kept(saved) == {"out/model.pt"}
    assert len(looks) < 15


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("out/ckpt.pt", "out/ckpt.pt"),
        ("last.pt best.pt", "last.pt"),
        ("checkpoint.pth.tar model_best.pth.tar", "checkpoint.pth.tar"),
        ("best.pt", "best.pt"),
        ("model.pt optimizer.pt rng.pt sample.png", "model.pt"),
        (
            "v/version_0/checkpoints/a.ckpt v/version_1/checkpoints/b.ckpt",
            "v/version_1/checkpoints/b.ckpt",
        ),
        ("last.ckpt last-v1.ckpt next.ckpt.tmp", "last-v1.ckpt"),
        ("seed/0/model.pt seed/0/optimizer.pt", "seed/0/model.pt"),
        ("step_9/model.safetensors step_9/optimizer.bin", "step_9"),
        ("epoch_3/model.pt", "epoch_3/model.pt"),
        ("d/7/__0_0.distcp d/7/.metadata", "d/7"),
        ("last.ckpt/latest last.ckpt/checkpoint/model_states.pt", "last.ckpt"),
        (
            "o/checkpoint-90/model.safetensors o/checkpoint-90/trainer_state.json "
            "o/checkpoint-500/model.safetensors o/checkpoint-500/global_step500/a.pt "
            "o/checkpoint-500/trainer_state.json o/model.safetensors o/trainer_state.json",
            "o/checkpoint-500",
        ),
        ("last.ckpt val_preds.npy history.pkl model.onnx", "last.ckpt"),
        ("init.pt state.pkl", "state.pkl"),
        ("preds.npy", "preds.npy"),
        ("vocab.pkl tokenizer.json", None),
        ("progress.json frame.png", "progress.json"),
        ("frame.png", None),
    ],
)
def test_the_checkpoint_is_the_save_that_a_trainer_would_load(written, expected):
    files = {
        name.encode(): Node(stat.S_IFREG, 1, at, at, at) for at, name in enumerate(written.split())
    }
    save = saves.latest(files)
    assert (save and save.path.decode()) == expected


NAMES = st.sampled_from(["a", "b", "output", "outside-output.a"])


@given(st.lists(st.lists(NAMES, min_size=1, max_size=3).map("/".join), max_size=8))
def test_a_fetch_and_a_restore_lose_no_file_whatever_clashes(paths):
    with tempfile.TemporaryDirectory() as scratch:
        job, bucket, files = Path(scratch, "job"), Bucket(), {}
        saved = start(job, ".", shipped={"train.py": ""})
        for path in paths:
            if not (job / path).exists() and not any(
                each.is_file() for each in (job / path).parents
            ):
                files |= {path: path}
                make_files(job, {path: path})
        with bucket.writer(of_job=Manifest()) as writer:
            trees.write(os.fsencode(job), saved.scan(), writer)
            stored = writer.finish()

        def contents(folder):
            return {
                str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()
            }

        fetched = contents(bucket.restore(stored, Path(scratch, "fetched")))
        assert sorted(fetched.values()) == sorted(files)
        assert all(fetched[p[7:]] == p for p in files if p.startswith("output/"))
        reader = Reader(stored.snapshot, bucket)
        (again := Path(scratch, "again")).mkdir()
        restore(reader, again, layout.in_job_folder(reader.manifest))
        assert contents(again) == files


@pytest.mark.parametrize("home", [b"../x", b"/x", b"input/x", b"output/x", b"link/x", b"a//x"])
def test_a_manifest_cannot_put_a_file_outside_the_jobs_folder(home):
    link = Entry(path=b"l", home=b"link", kind=ENTRY_KIND_SYMLINK, target=b"/tmp")
    with pytest.raises(DamagedError):
        layout.in_job_folder(
            Manifest(entries=[link, Entry(path=b"x", home=home, kind=ENTRY_KIND_FILE)])
        )


def map_and_read(file):
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        return mapped[0]


@pytest.mark.parametrize("by", ["access times", "inotify"])
@pytest.mark.parametrize(
    ("action", "is_read"),
    [
        (lambda file: file.exists(), False),
        (lambda file: file.write_text("new"), False),
        (lambda file: file.unlink(), False),
        (lambda file: (file.read_text(), file.write_text("new")), True),
        (lambda file: (file.read_text(), file.unlink()), True),
        (map_and_read, True),
    ],
)
def test_a_read_is_told_from_a_look_a_rewrite_and_a_deletion(
    tmp_path, monkeypatch, by, action, is_read
):
    if by == "inotify":
        monkeypatch.setattr(reads, "has_access_times", lambda scratch: False)
    elif not reads.has_access_times(tmp_path):
        pytest.skip("this file system keeps no access times")
    write(tmp_path, "model.pt")
    os.utime(file := tmp_path / "model.pt", (1000, 1000))
    watch = reads.watch([os.fsencode(file)], tmp_path)
    action(file)
    assert watch.any_read() == is_read
    watch.close()
