"""Whole experiments on real processes. The decisions themselves are tested in tests/unit."""

import shlex

import pytest

from gpuq_sdk.errors import StateError
from tests.rig import until
from tests.rig.gpus import A10, H100

TRAIN = """
import os, pathlib, sys
pathlib.Path("output/model").write_text(f"seed {sys.argv[2]} on {os.environ['GPUQ_WORKER']}")
"""
EVAL = """
import pathlib, sys
pathlib.Path("output/score").write_text(f"{sys.argv[3]}: " + pathlib.Path(sys.argv[1], "model").read_text())
"""


def test_a_first_hour_on_two_classes_of_gpu(rig):
    rig.add_node("big", H100, H100)
    rig.add_node("small", A10)
    (project := rig.folder / "project").mkdir()
    for name, text in {
        "train.sh": "echo $CUDA_VISIBLE_DEVICES",
        "train.py": TRAIN,
        "eval.py": EVAL,
    }.items():
        (project / name).write_text(text)

    def run(line):
        return rig.ctl(*shlex.split(line), cwd=project).stdout.split()

    assert run("submit train.sh") == ["1"]
    assert run(
        "submit --workdir . --param seed=0..4 --class h100 -- python train.py --seed {seed}"
    ) == [*"23456"]
    assert (
        run("submit --workdir . --each 2-6 -- python eval.py input/previous --seed {seed}")[-1]
        == "11"
    )
    for line in ("status", "logs -f 2", "wait 1-11", "fetch 7-11 -o results/", "cancel 3"):
        run(line)
    scores = [(project / "results" / str(job) / "score").read_text() for job in range(7, 12)]
    assert [score[:-1] for score in scores] == [
        f"{seed}: seed {seed} on big-gpu" for seed in range(5)
    ]
    assert rig.job(1).worker == "small-gpu0"


def test_an_unmet_request_is_explained_and_passed_until_a_roster_meets_it(cluster):
    done = cluster.ctl("submit", "--class", "x86-64", "--", "true")
    job, large = int(done.stdout), cluster.sh("true", vram="80G")
    assert "none of 2 workers is in it (did you mean" in done.stderr
    assert cluster.wait(cluster.sh("true")).state == "COMPLETED"
    assert "needs 1 GPU, and none of 2 workers has one" in cluster.ctl("status", large).stdout
    cluster.ctl("class", "add", "x86-64", "w2")
    assert cluster.wait(job).worker == "w2"
    assert {"name": "x86-64", "workers": ["w2"]} in cluster.json("class", "list")
    cluster.ctl("class", "remove", "x86-64", "box")


def test_a_roster_outlasts_restarts_and_overrides_a_workers_own_flag(rig):
    rig.add_worker("w", "--class", "Fast")
    assert "fast" in rig.worker("w").classes
    rig.ctl("class", "remove", "fast", "w")
    for name in ("coordinator", "w"):
        rig.kill(name)
        rig.start(name)
    rig.await_workers("w")
    assert "fast" not in rig.worker("w").classes


def test_scripts_run_in_file_name_order_when_pinned_or_chained(cluster):
    order = cluster.flag("order")
    for name in ("1_a", "2_b", "10_c"):
        text = (
            f"echo {name} | tee -a {order} > output/by; cat input/previous/by; [ {name} != $FAILS ]"
        )
        (cluster.folder / f"{name}.sh").write_text(text)
    scripts = ["10_c.sh", "2_b.sh", "1_a.sh"]
    assert "side by side" in cluster.ctl("submit", "--dry-run", *scripts).stderr
    cluster.ctl("submit", "--wait", "--worker", "w2", "--env", "FAILS=1_a", *scripts, expect=1)
    assert order.read_text().split() == ["1_a", "2_b", "10_c"]
    chained = cluster.json("submit", "--wait", "--chain", "--env", "FAILS=none", *scripts)
    assert [cluster.output(job["id"]) for job in chained[1:]] == ["1_a\n", "2_b\n"]


def test_retry_brings_back_a_failed_job_with_its_dependants(cluster):
    first = cluster.sh(f"test -e {cluster.flag('mended')} && echo data > output/f")
    second = cluster.sh("cat input/data/f", inputs={"data": f"job:{first}"})
    assert cluster.wait(second).reason == "DEPENDENCY_FAILED"
    cluster.flag("mended").touch()
    assert cluster.ctl("retry", "-q", "--dry-run", first).stdout.split() == [
        str(first),
        str(second),
    ]
    assert cluster.job(first).state == "FAILED"
    cluster.ctl("retry", first)
    assert (cluster.wait(second).state, cluster.output(second)) == ("COMPLETED", "data\n")


def test_a_time_limit_stops_a_job_and_can_be_changed_while_it_runs(cluster):
    job = cluster.sh("trap 'exit 0' TERM; sleep 600 & wait", time_limit="1h")
    cluster.ctl("update", job, "--time-limit", "0.5")
    ended = cluster.wait(job)
    assert (ended.state, ended.reason, ended.attempts[0].outcome) == (
        "FAILED",
        "TIME_LIMIT",
        "TIMED_OUT",
    )


def test_nothing_of_a_job_reaches_a_node_before_its_owner_approves(rig):
    rig.add_worker("w", "--require-approval", link=(link := rig.link()))
    owner = {"GPUQ_JOIN": rig.worker_join}
    (script := rig.folder / "job.sh").write_text("echo \x1b[2J approved\n")
    (data := rig.folder / "data").write_bytes(bytes(range(256)) * 10_000)
    first, second = (rig.client.submit(script=script, dataset=data).id for _ in "12")
    assert rig.job(first).state == "PENDING_REVIEW"
    for arguments in (["reviews"], ["status", first]):
        assert "| echo \\x1b[2J approved" in rig.ctl(*arguments, env=owner).stdout
    rig.ctl("status", second, env=owner, expect=1)
    user = {"GPUQ_JOIN": rig.client.create_token("ann", "user")}
    rig.ctl("approve", first, env=user, expect=1)
    assert link.received < 50_000
    assert not [
        *rig.state_dir("w-node").glob("cache/*"),
        *rig.state_dir("w-node").glob("*/w/attempts/*"),
    ]

    rig.ctl("approve", first, env=owner)
    assert rig.wait(first).state == "COMPLETED"
    until(lambda: rig.job(second).state == "PENDING_REVIEW")
    assert "for w;" in rig.ctl("reject", second, env=owner).stdout
    assert (rig.job(second).state, rig.job(second).reason) == ("QUEUED", "REJECTED")


def test_a_decision_on_a_review_that_is_over_leaves_the_next_alone(rig):
    rig.add_worker("hasty", "--require-approval", "--approval-timeout", "1s")
    seen = rig.client.submit(["true"])
    rig.add_worker("patient", "--require-approval", "--approval-timeout", "10m")
    until(lambda: rig.job(seen).attempt == 2)
    with pytest.raises(StateError, match=r"attempt 1 of job 1 .*gpuqctl reviews"):
        rig.client.approve(seen)
    owner = {"GPUQ_JOIN": rig.worker_join}
    assert "within 1s" in rig.ctl("approve", 1, "--attempt", 1, env=owner, expect=1).stderr
    assert "approve 1 --attempt 2" in rig.ctl("reviews", env=owner).stdout
    for path, status in (
        ("approve?attempt=1", 409),
        ("reject?attempt=9", 409),
        ("reject?attempt=0", 400),
    ):
        assert rig.curl(f"/jobs/1/{path}", "-d", "{}").status == status
    assert rig.curl("/jobs/1/approve", "-d", "attempt=1").status == 400
    assert "0 running, 1 in review, 0 queued" in rig.ctl("status").stdout
    rig.client.approve(seen.id)
    assert rig.wait(seen).worker == "patient"
