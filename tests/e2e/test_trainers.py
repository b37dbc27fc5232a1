"""The projects in examples/, which know nothing of gpuq, on nodes that die."""

import re
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from tests.rig import until
from tests.rig.projects import Index
from tests.rig.rig import free_port, matching
from tests.web.browser import chromium

EXAMPLES = Path(__file__).parents[2] / "examples"
DRAINS = 3
HF_ARGUMENTS = "--output_dir runs --max_steps 120 --save_steps 20 --save_total_limit 2 --use_cpu"
TRAINERS = {
    "plain_torch": ("python src/tinygpt/train.py --steps 120", "out/ckpt.pt"),
    "lightning_cli": (
        "python main.py fit --config config.yaml --trainer.max_epochs 6",
        "lightning_logs/version_2/checkpoints/epoch=5-step=120.ckpt",
    ),
    "hf_trainer": (f"python run.py {HF_ARGUMENTS}", "runs/model.safetensors"),
}


def add_node(rig, name):
    """With default settings, as on machines of one image: the same home, and another name."""
    rig.add_worker(name, env={"GPUQ_STATE_DIR": "", "OMP_NUM_THREADS": "1"})


def lose_node_after_a_save(rig, job, name):
    def has_saved():
        found = rig.job(job)
        assert not found.state.final, rig.output(job)
        return found.checkpoint and found.checkpoint.attempt == found.attempt and saves() != before

    def saves():
        """With their times, since a trainer may overwrite one file."""
        folder = rig.fetch(job) if rig.job(job).checkpoint else rig.folder / "none"
        files = (f for f in matching(folder, "**") if f.suffix in (".pt", ".ckpt", ".done"))
        return {(file.name, file.stat().st_mtime_ns) for file in files}

    before = saves()
    add_node(rig, name)
    until(has_saved, 300)
    rig.kill(name)
    until(lambda: rig.job(job).state == "QUEUED")


@pytest.mark.frameworks
@pytest.mark.parametrize("project", TRAINERS)
def test_a_trainer_loses_its_node_twice_and_goes_on_from_its_last_saves(make_rig, project):
    rig, (command, model) = make_rig(worker_ttl=4), TRAINERS[project]
    options = {"workdir": EXAMPLES / "trainers" / project, "checkpoint_every": 1}
    job = rig.client.submit(command.split(), **options).id
    for name in ("a", "b"):
        lose_node_after_a_save(rig, job, name)
    add_node(rig, "c")
    ended = rig.client.wait(job, timeout=300)
    assert rig.outcomes(job) == ["LOST", "LOST", "COMPLETED"], rig.output(job)
    first, second, third = map(int, re.findall(r"starting at step (\d+)", rig.output(job)))
    assert first == 0 < second < third
    resumes = [(each.resume.verdict, each.resume.step) for each in ended.attempts[1:]]
    assert resumes == [("whole", second), ("whole", third)]
    assert (rig.fetch(job) / model).stat().st_size and not ended.notes


@pytest.mark.frameworks
@pytest.mark.parametrize("grace", [0, 30], ids=["killed", "with grace"])
def test_torchrun_that_is_drained_in_mid_save_resumes_every_rank_from_one_step(rig, grace):
    """With grace, gpuq lets the save end. Without, the job dies with half of it written."""
    add_node(rig, "a")
    launch = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = {"workdir": EXAMPLES / "trainers/torchrun", "env": {"GLOO_SOCKET_IFNAME": "lo"}}
    command = [*launch, "train.py", "--steps=100000", "--save-every=50"]
    job = rig.client.submit(command, checkpoint_every=1, grace=grace, **options).id

    def steps_in(attempt, event):
        """From the node's own copy of the log, which does not lag."""
        logs = matching(rig.folder, f"home/nodes/*/workers/*/attempts/{job}.{attempt}/log")
        return [
            int(s) for log in logs for s in re.findall(rf"{event} of step (\d+)", log.read_text())
        ]

    def is_in_a_later_save(attempt):
        begun, ended = (steps_in(attempt, f"saved its {part}") for part in ("model", "optimizer"))
        return len(ended) >= 2 and max(begun) > max(ended) and rig.job(job).checkpoint

    resumed_at = []
    for attempt in range(1, DRAINS + 1):
        until(partial(is_in_a_later_save, attempt), 300)
        rig.client.drain("a", now=True)
        rig.client.undrain("a")
        until(lambda after=attempt + 1: len(steps_in(after, r"loaded its \w+")) == 4, 300)
        (step,) = set(steps_in(attempt + 1, r"loaded its \w+"))
        resumed_at.append(step)
    assert resumed_at == sorted(resumed_at) and resumed_at[0] < resumed_at[-1]
    assert rig.outcomes(job)[:DRAINS] == ["INTERRUPTED"] * DRAINS
    rig.client.cancel(job)
    rig.wait(job)


def run_sweep(rig, logs_to_tensorboard):
    """Three runs of examples/trainers/sweep, of which the second loses its node and is the best."""
    command = ["python", "train.py", "--lr", "{lr}", *["--tensorboard"] * logs_to_tensorboard]
    options = {"workdir": EXAMPLES / "trainers/sweep"}
    if not logs_to_tensorboard:
        options["metrics"] = {
            "loss": r"step (?P<step>\d+): loss (\S+)",
            "accuracy": r"accuracy (\S+)",
        }
    rig.client.submit_many(command, params={"lr": "0.01,0.5,0.05"}, checkpoint_every=1, **options)
    add_node(rig, "a")
    until(lambda: any(series.steps[-1] > 50 for series in rig.client.metrics(2)), 300)
    # The first checkpoints may hold the event file alone, and a job starts over from those.
    until(lambda: rig.job(2).checkpoint and "last.pt" in rig.client.files(2))
    rig.kill("a")
    until(lambda: rig.job(2).state == "QUEUED")
    add_node(rig, "b")
    return rig.client.wait_all("1-3", timeout=300)


@pytest.mark.frameworks
@pytest.mark.parametrize("logs_to_tensorboard", [True, False], ids=["SummaryWriter", "print"])
def test_the_best_run_of_a_sweep_that_loses_a_node_shows_in_status_and_on_the_page(
    make_rig, logs_to_tensorboard
):
    rig = make_rig(worker_ttl=4)
    run_sweep(rig, logs_to_tensorboard)
    assert rig.outcomes(2) == ["LOST", "COMPLETED"]
    header, *rows = (
        line.split() for line in rig.ctl("status", "--sort", "loss").stdout.splitlines()
    )
    assert header[-3:] == ["lr", "loss", "accuracy"]
    assert [row[-3] for row in rows] == ["0.5", "0.05", "0.01"]
    accuracy, loss = rig.client.metrics(2)
    assert loss.steps == list(range(1, 201)) and {*loss.attempts} == {1, 2}
    assert accuracy.steps == list(range(1, len(accuracy.steps) + 1))
    assert accuracy.attempts.count(2) == loss.attempts.count(2)
    # Without steps of its own, a series is cut by when its lines were read, which may be late.
    assert 0 < accuracy.attempts.count(1) <= loss.attempts.count(1) + 1
    with chromium() as browser:
        page = browser.new_page()
        page.goto(rig.client.dashboard())
        page.goto(f"{rig.web}/#/compare")
        page.wait_for_selector("figure[data-curves='3']")
        assert page.locator("tbody td:first-child").all_inner_texts() == ["2", "3", "1"]


def test_an_existing_bash_job_skips_what_it_had_finished(make_rig):
    rig = make_rig(worker_ttl=4)
    (stall := rig.folder / "stall.sh").write_text(
        'sleep() { [ "$GPUQ_RESUMED" = 1 ] || command sleep 600; }'
    )
    options = {"checkpoint_every": 1, "env": {"BASH_ENV": str(stall)}}
    job = rig.client.submit(script=EXAMPLES / "existing_job.sh", **options).id
    lose_node_after_a_save(rig, job, "a")
    add_node(rig, "b")
    assert rig.wait(job).state == "COMPLETED" and not rig.job(job).notes
    assert "shard 1" not in rig.output(job, attempt=2)
    assert len(rig.client.files(job)) == 8


@pytest.mark.frameworks
def test_a_confined_job_installs_a_package_and_trains_with_data_loaders(rig):
    program = """
import kit, torch
model, data = torch.nn.Linear(4, 1), torch.utils.data.TensorDataset(torch.rand(64, 4))
for (batch,) in torch.utils.data.DataLoader(data, 8, num_workers=2):
    model(batch).sum().backward()
torch.save(model.state_dict(), "model.pt")
"""
    with closing(Index(rig.folder / "index")) as index:
        index.publish("kit")
        rig.add_worker("w", env=index.env)
        ann = rig.client_for(rig.client.create_token("ann", "user"))
        job = ann.submit(["python", "-c", program], setup="pip install kit").id
        assert rig.wait(job).state == "COMPLETED", rig.output(job)
    assert list(ann.files(job)) == ["model.pt"]
