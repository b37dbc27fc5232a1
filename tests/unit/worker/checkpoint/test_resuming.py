"""Which of its restored saves a job is given, and whether it reads that."""

import mmap
import os
import stat

import pytest

from gpuq_sdk.snapshot.tree import FileStat
from gpuq_worker.checkpoint import contents, reads, saves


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
        name.encode(): FileStat(stat.S_IFREG, 1, at, at, at)
        for at, name in enumerate(written.split())
    }
    save = saves.latest(files)
    assert (save and save.path.decode()) == expected


WEIGHTS = b"\0_metadata layer.weight" + bytes(5000)
OPTIMIZER = b"\0state param_groups weight_decay" + bytes(5000)
CONTENTS = {"w": WEIGHTS, "o": OPTIMIZER, "b": WEIGHTS + OPTIMIZER, "p": b"/a/b.pth", "s": b"\0[1]"}


@pytest.mark.parametrize(
    ("written", "expected", "step"),
    [
        ("last.pt:b ema.pt:w", "last.pt", None),
        ("full.pt:b model_final.pt:w", "full.pt", None),
        ("w/epoch_3.pth:b w/last_checkpoint:p", "w/epoch_3.pth", 3),
        ("w/epoch_3.pth:w w/last_checkpoint:p", "w/epoch_3.pth", 3),
        ("model010000.pt:w ema_0.9999_010000.pt:w opt010000.pt:o", "model010000.pt", 10000),
        ("model.pt:w epoch_losses.pkl:s", "model.pt", None),
        ("model.pt:w ema.pt:w", "model.pt", None),
        (
            "o/checkpoint-50/unet/diffusion_pytorch_model.safetensors:w o/checkpoint-50/optimizer.bin:o "
            "o/unet/diffusion_pytorch_model.safetensors:w",
            "o/checkpoint-50",
            50,
        ),
        ("s/model.safetensors:w s/optimizer.bin:o s/random_states_0.pkl:s", "s", None),
        ("ckpt/700/net.pt:w ckpt/700/adam.pt:o", "ckpt/700", 700),
        ("epoch=9-step=200-loss=0.25-v1.ckpt:b", "epoch=9-step=200-loss=0.25-v1.ckpt", 200),
    ],
)
def test_what_a_file_holds_counts_before_its_name(tmp_path, written, expected, step):
    files = {}
    for at, (name, kind) in enumerate(each.split(":") for each in written.split()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        size = (tmp_path / name).write_bytes(CONTENTS[kind])
        files[name.encode()] = FileStat(stat.S_IFREG, size, at, at, at)
    save = saves.latest(files, lambda path: contents.look_into(bytes(tmp_path / path.decode())))
    assert (save.path.decode(), save.step) == (expected, step)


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
    (file := tmp_path / "model.pt").write_text("written")
    os.utime(file, (1000, 1000))
    watch = reads.watch([os.fsencode(file)], tmp_path)
    action(file)
    assert watch.any_read() == is_read
    watch.close()
