"""What gpuq measures of a job, and what it does about runs that are hopeless."""

import math
import subprocess
import sys
from pathlib import Path

from gpuq_sdk.contract.units import GIB
from tests.rig import until
from tests.rig.gpus import A10

LOSS = {"loss": r"loss (\S+)"}
OPTUNA = Path(__file__).parents[4] / "examples/search_with_optuna.py"


def test_every_job_has_readings_in_status_and_metrics(rig):
    gpus = rig.add_node("box", A10)
    job = rig.py(
        f"import os\nheld = b'x' * 2**28\nwhile not os.path.exists('{rig.flag('go')}'): pass"
    )
    until(lambda: rig.job(job).state == "RUNNING")
    gpus.set(0, load=77, used=3 * GIB)
    until(
        lambda: (
            rig.job(job).readings.get("gpu/memory") == 3
            and rig.job(job).readings["node/ram"] > 0.25
        )
    )
    assert "gpu/utilization 77%" in rig.ctl("status", job).stdout
    rig.flag("go").touch()
    assert rig.wait(job).metrics == {} and rig.client.metrics(job) == []
    series = {each["name"]: each["values"] for each in rig.json("metrics", job)}
    assert sorted(series) == ["gpu/memory", "gpu/utilization", "node/cpu", "node/ram"]
    assert 0 < max(series["node/cpu"]) < 1.2 and series["node/ram"][-1] < 0.4
    assert "gpu/utilization, in %" in rig.ctl("metrics", job).stdout


def test_stop_worst_stops_the_runs_that_fall_behind_and_a_retry_goes_on(cluster):
    script = "echo x >> output/runs; for i in $(seq 9); do echo acc {v}; "
    script += (
        "[ $i = 3 ] && [ $GPUQ_ATTEMPT = 1 ] && case {v} in 1|nan) sleep 600; esac; done; true"
    )
    options = {"params": {"v": "8,nan,9,10,1"}, "metrics": {"acc": r"acc (\S+)"}, "max_parallel": 1}
    jobs = cluster.client.submit_many(["sh", "-c", script], stop_worst="-acc", **options)
    ids = f"{jobs[0].id}-{jobs[-1].id}"
    after = cluster.sh("true", after=ids)
    assert "stopped early" in cluster.ctl("wait", ids).stderr
    ended = cluster.client.jobs(ids)
    assert [job.was_stopped_early for job in ended] == [False, True, False, False, True]
    assert "its acc was 1 at step 3, which is place 3 of 3" in ended[4].message
    assert "its acc is nan" in ended[1].message and cluster.wait(after).state == "COMPLETED"
    assert cluster.ctl("status", ids, "--sort=-acc", "-q").stdout.split()[0] == str(jobs[3].id)
    cluster.client.retry(ended[4].id)
    assert cluster.wait(ended[4].id).state == "COMPLETED"
    assert cluster.files(ended[4].id) == {"runs": "x\nx\n"}


def test_a_metric_that_no_run_logs_is_said_and_a_note_goes_when_it_stops_being_true(cluster):
    flags = ("submit", "--metric", "val_loss=loss (.+)", "--stop-worst")
    assert "did you mean val_loss" in cluster.ctl(*flags, "val_los", "--", "true", expect=2).stderr
    job = cluster.sh(f"echo loss 1; {cluster.gate()}", metrics=LOSS, stop_worst="reward")
    assert "TensorBoard" in cluster.notes[0] and "write -reward" in cluster.notes[1]
    until(lambda: "has not logged reward so far, but loss" in str(cluster.job(job).notes))
    cluster.flag("go").touch()
    assert "never logged reward" in str(cluster.wait(job).notes)

    job = cluster.sh("[ $GPUQ_ATTEMPT = 2 ] && echo loss 1", metrics=LOSS)
    assert "matched nothing" in str(cluster.wait(job).notes)
    cluster.client.retry(job)
    assert cluster.wait(job).notes == []


def test_a_last_value_is_never_of_work_that_was_lost(rig):
    rig.add_worker("a")
    save = f"{rig.gate('save')}; echo 1 > output/s.pt"
    first = f"echo step 1 loss 5; {save}; {rig.gate()}; echo step 2 loss 0.1"
    script = f"if [ $GPUQ_ATTEMPT = 1 ]; then {first}; sleep 600; else cat output/s.pt; fi"
    job = rig.sh(script, metrics={"loss": r"step (?P<step>\d+) loss (\S+)"}, checkpoint_every=1)
    until(lambda: rig.job(job).metrics)
    rig.flag("save").touch()
    until(lambda: rig.job(job).checkpoint)
    rig.flag("go").touch()
    until(lambda: [each.values for each in rig.client.metrics(job)] == [[5, 0.1]])
    rig.kill("a")
    rig.start("a")
    assert rig.wait(job).metrics == {"loss": 5} and rig.client.metrics(job)[0].values == [5]


def test_a_thinned_series_has_the_runs_own_extremes_and_a_crashed_run_is_not_the_best(cluster):
    odd = "{2502: 950, 3004: 'nan', 4002: 0.01}"
    long = cluster.py(
        f"for step in range(1, 5001): print('loss', {odd}.get(step, 1))", metrics=LOSS
    )
    crashed = cluster.sh("echo loss 0; exit 1", metrics=LOSS)
    cluster.client.wait_all([long, crashed])
    (series,) = cluster.client.metrics(long)
    points = dict(zip(series.steps, series.values, strict=True))
    assert (
        series.thinned and (points[2502], points[4002]) == (950, 0.01) and math.isnan(points[3004])
    )
    assert cluster.ctl("status", long, crashed, "--sort=loss", "-q").stdout.split()[0] == str(long)


def test_optuna_finds_the_best_of_its_trials(cluster):
    (project := cluster.folder / "project").mkdir()
    (project / "train.sh").write_text("echo loss $1")
    command = [sys.executable, OPTUNA, "4", "--", "sh", "train.sh", "{lr}"]
    printed = subprocess.check_output(command, env=cluster.env, cwd=project, text=True)
    best = min(job.metrics["loss"] for job in cluster.client.jobs()[-4:])
    assert printed == f"best: lr={best} loss={best}\n"


def test_nothing_runs_on_a_stopped_runs_files_or_after_a_sweep_that_was_stopped_whole(cluster):
    script = f"echo x > output/model; echo loss 1; {cluster.gate()}; echo loss nan; sleep 600"
    diverged = cluster.sh(script, metrics=LOSS, stop_worst="loss")
    good = cluster.sh("true")
    reader = cluster.sh("true", after=good, inputs={"model": f"job:{diverged}"})
    follower = cluster.sh("true", after=diverged)
    cluster.flag("go").touch()
    assert cluster.wait(diverged).was_stopped_early
    assert [cluster.wait(job).attempts for job in (reader, follower)] == [[], []]


def test_a_value_that_every_run_has_yet_to_measure_stops_none(cluster):
    script = f"echo loss nan; {cluster.gate()}; echo loss {{v}}"
    options = {"params": {"v": "1,2"}, "metrics": LOSS, "stop_worst": "loss"}
    jobs = cluster.client.submit_many(["sh", "-c", script], **options)
    until(lambda: cluster.client.metrics(jobs[0].id))
    cluster.flag("go").touch()
    assert [cluster.wait(job.id).state for job in jobs] == ["COMPLETED"] * 2
