"""Scripts that do nothing to resume, on each framework that has an adapter."""

import re

import pytest

from tests.frameworks.conftest import verdicts

pytestmark = pytest.mark.frameworks


def steps_in(lab, job, attempt):
    return [int(n) for n in re.findall(r"step (\d+) done", lab.rig.output(job, attempt=attempt))]


def drain(lab, job, attempt):
    lab.until(job, lambda found: found.attempt == attempt and len(steps_in(lab, job, attempt)) > 3)
    lab.rig.client.drain("a", now=True)
    lab.rig.client.undrain("a")


def test_a_trainer_that_never_saves_is_lost_and_drained_and_ends_with_the_same_weights(lab):
    job = lab.submit("python bare_trainer.py")
    lab.lose_node_after(job, "trainer_state.json")
    drain(lab, job, 2)
    ended = lab.end(job)
    assert verdicts(ended) == [None, ("whole",), ("whole",)]
    assert steps_in(lab, job, 2)[0] == ended.attempts[1].resume.step + 1 > 1
    assert steps_in(lab, job, 3)[0] >= steps_in(lab, job, 2)[-1]
    assert not any("gpuq" in name for name in lab.rig.client.files(job))
    undisturbed = lab.end(lab.submit("python bare_trainer.py", no_hook=True))
    assert re.search(r"weights \w{64}", lab.rig.output(undisturbed.id))[0] in lab.rig.output(job)


def test_a_finished_trainer_takes_no_further_step_unless_a_rerun_gives_it_more(lab):
    job = lab.submit("python best_trainer.py 4")
    lab.lose_node_after(job, "runs/checkpoint-4/trainer_state.json")
    assert verdicts(lab.end(job)) == [None, ("whole",)]
    assert "ended at step 4" in lab.rig.output(job, attempt=2)
    (longer,) = lab.rig.client.rerun(job, ["8"], resume_from=job)
    assert lab.end(longer.id).attempts[0].resume.step == 4
    assert "ended at step 8" in lab.rig.output(longer.id)


def test_lightning_is_drained_in_mid_epoch_and_keeps_its_best_score_and_its_mlflow_run(lab):
    from mlflow import MlflowClient

    store = f"sqlite:///{lab.rig.folder}/mlflow.db"
    job = lab.submit(f"python bare_lightning.py {store}")
    lab.lose_node_after(job, ".gpuq-saves/")
    drain(lab, job, 2)
    ended = lab.end(job)
    assert verdicts(ended) == [None, ("whole",), ("whole",)]
    assert ended.attempts[1].resume.step in range(40, 160, 20)
    assert (
        steps_in(lab, job, 3)[0] >= steps_in(lab, job, 2)[-1] and steps_in(lab, job, 3)[-1] == 160
    )
    assert "best score 0.0" in lab.rig.output(job)
    client = MlflowClient(store)
    assert (
        len(client.search_runs([each.experiment_id for each in client.search_experiments()])) == 1
    )


def test_keras_goes_on_with_its_history_its_log_and_its_best_score(lab):
    job = lab.submit("python keras_fit.py")
    lab.lose_node_after(job, "progress.json")
    assert verdicts(lab.end(job)) == [None, ("whole",)]
    resumed = lab.rig.output(job, attempt=2)
    assert "epoch 1 done" not in resumed and "20 epochs, 40 steps, best 0.0" in resumed
    assert (lab.rig.fetch(job) / "history.csv").read_text().splitlines()[1].startswith("0,")


def test_keras_that_restores_its_own_backup_is_rehearsed_and_told_why_it_is_unchecked(lab):
    job = lab.rehearse("python keras_fit.py --backup")
    ended = lab.end(job)
    assert verdicts(ended) == [None, ("unchecked",)]
    assert ended.attempts[1].resume.how == (
        "it has read its save, and gpuq cannot check what Keras's BackupAndRestore loads"
    )
    assert "epoch 1 done" not in lab.rig.output(job, attempt=2)


@pytest.mark.parametrize(
    ("script", "framework", "model"),
    [
        ("mmengine_runner.py", "mmengine", "work/epoch_8.pth"),
        ("yolo_classes.py", "Ultralytics", "runs/train/weights/best.pt"),
    ],
)
def test_a_framework_is_handed_its_own_last_save(lab, script, framework, model):
    job = lab.rehearse(f"python {script}")
    ended = lab.end(job)
    assert verdicts(ended) == [None, ("whole",)]
    resume = ended.attempts[1].resume
    assert resume.how.startswith(f"through {framework}") and resume.step > 0
    assert model in lab.rig.client.files(job)


def test_each_run_in_a_tracker_goes_on_under_its_own_id(lab):
    from mlflow import MlflowClient

    store = f"sqlite:///{lab.rig.folder}/mlflow.db"
    job = lab.submit(f"python tracked.py {store}")
    lab.lose_node_after(job, "progress.json")
    lab.end(job)
    first, second, again = re.findall(r"(?:first|second) is (\w+)", lab.rig.output(job))
    assert first != second == again
    client = MlflowClient(store)
    runs = {run.info.run_name: run.info.run_id for run in client.search_runs(["0"])}
    assert len(client.search_runs(["0"])) == 2
    assert [each.value for each in client.get_metric_history(runs["second"], "attempt")] == [1, 2]


@pytest.mark.parametrize(
    "line",
    [["accelerate", "launch", "world.py"], ["bash", "-c", "torchrun --standalone world.py"]],
    ids=["accelerate", "torchrun in a shell"],
)
def test_a_launcher_forms_one_group_of_two_nodes(lab, line):
    for name in "bc":
        lab.rig.add_worker(name, "--network", "lab", "--peer-address", "127.0.0.1")
    job = lab.submit(line, nodes=2)
    lab.end(job)
    assert all(f"rank {rank} of 2" in lab.rig.output(job, rank=rank) for rank in (0, 1))
