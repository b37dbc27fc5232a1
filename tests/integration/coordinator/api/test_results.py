"""Metrics and usage, from real workers to the command line and HTTP."""

import csv
import io
import json
import signal

import pytest

from tests.rig import until
from tests.rig.events import scalar

LOSS = {"loss": r"loss (\S+)"}
# It saves at step 30 when it is told to, and waits to be stopped at step 45. It writes down when it
# starts and saves.
TRAINER = """
import os, pathlib, sys, time
state, stamps = pathlib.Path("output/state"), open(sys.argv[1], "a", buffering=1)
print(time.time(), file=stamps)
for step in range(int(state.read_text()) + 1 if state.exists() else 1, 61):
    time.sleep(0.1)
    print("step", step, "loss", step)
    if step == 30:
        while not os.path.exists(sys.argv[2]):
            time.sleep(0.05)
        state.write_text("30")
        print(time.time(), file=stamps)
    if step == 45 and os.environ["GPUQ_ATTEMPT"] == "1":
        time.sleep(600)
"""


def train_past_a_save(rig, **options):
    """A line's time is when the node reads it, so the job saves only once its line has been read."""
    command = ["python", "-c", TRAINER, str(rig.flag("stamps")), str(rig.flag("save"))]
    job = rig.client.submit(command, checkpoint_every=1, **options).id
    until(lambda: rig.job(job).metrics.get("loss") == 30)
    rig.flag("save").touch()
    return job


def test_a_series_goes_on_after_a_lost_node_and_the_lost_time_is_what_the_job_saw(make_rig):
    rig = make_rig(worker_ttl=4)
    rig.add_worker("a", "--price=36")
    metrics = LOSS | {"stepped": r"step (?P<step>\d+) loss (\S+)"}
    job = train_past_a_save(rig, metrics=metrics, setup="sleep 2")
    until(
        lambda: (
            rig.job(job).checkpoint and [s.steps[-1] for s in rig.client.metrics(job)] == [45, 45]
        )
    )
    rig.add_worker("b", "--price=36")
    rig.signal_node("a", signal.SIGSTOP)
    ended = rig.wait(job)
    rig.signal_node("a", signal.SIGCONT)

    assert ended.metrics == {"loss": 60, "stepped": 60}
    for series in rig.client.metrics(job):
        assert series.steps == series.values == list(range(1, 61))
        assert series.attempts == [1] * 30 + [2] * 30
    _, saved, restarted = map(float, rig.flag("stamps").read_text().split())
    assert [each.lost_seconds for each in ended.attempts] == [
        pytest.approx(restarted - saved, abs=2),
        0,
    ]
    assert "in 1 restart" in rig.ctl("status", job).stdout

    (row,) = rig.json("usage")
    assert row["lost_seconds"] == pytest.approx(ended.attempts[0].lost_seconds, abs=0.01)
    assert row["cost"] == pytest.approx(row["gpu_seconds"] / 100, abs=1e-4)
    until(lambda: sum("/series/" in key for key in rig.objects()) == 2)
    rig.client.remove(job)
    until(lambda: not rig.objects())
    assert rig.json("usage") == rig.curl("/usage?since=1d").json == [row | {"stored_bytes": 0}]
    assert [each["node"] for each in rig.json("usage", job, "--by", "node")] == ["a-node", "b-node"]


def test_values_come_however_slowly_the_job_starts_and_the_last_outlasts_an_outage(make_rig):
    rig = make_rig(own_servers=True)
    rig.add_worker("w")
    (keeper := rig.keeper("w")).suspend()
    job = rig.sh(
        f"echo loss 3; {rig.gate('a')}; echo loss 2; {rig.gate('b')}; echo loss 1", metrics=LOSS
    )
    until(lambda: "starts" in rig.log("w"))
    rig.json("status")
    keeper.resume()
    until(lambda: rig.job(job).metrics == {"loss": 3})
    rig.servers.kill("store")
    for flag, value in (("a", 2), ("b", 1)):
        rig.flag(flag).touch()
        until(lambda value=value: rig.job(job).metrics == {"loss": value})
    rig.servers.start("store")
    assert rig.wait(job).state == "COMPLETED" and rig.client.metrics(job)[0].values == [3, 2, 1]


def test_usage_is_in_backups(make_rig, tmp_path):
    first = make_rig()
    first.add_worker("w")
    for _ in range(2):
        first.wait(first.sh("true"))
    first.client.remove(1)
    first.client.backup(tmp_path / "backup")
    before = first.client.usage(by="job")
    first.terminate("w")
    first.kill("coordinator")
    second = make_rig(own_servers=True, prefix=first.config.prefix)
    second.client.restore(tmp_path / "backup")
    assert second.client.usage(by="job") == before and [row.job for row in before] == [1, 2]


def test_a_sweep_is_sorted_plotted_and_exported(cluster):
    flags = [
        "--name",
        "=cmd|x",
        "--param",
        "v=10,nan,-2,-inf,none",
        "--metric",
        r"@loss=loss (\S+)",
    ]
    first = cluster.json(
        "submit", *flags, "--wait", "--", "bash", "-c", "echo loss 50; echo loss {v}"
    )[0]["id"]
    ids = f"{first}-{first + 4}"

    def order(name):
        return [job["params"]["v"] for job in cluster.json("status", ids, "--sort", name)]

    assert order("@loss") == ["-2", "10", "none", "nan", "-inf"]
    assert order("-@loss") == ["none", "10", "-2", "nan", "-inf"]
    header, best, *_ = cluster.ctl("status", ids, "--sort", "@loss").stdout.splitlines()
    assert (header.split()[-2:], best.split()[-2:]) == (["v", "@loss"], ["-2", "-2"])
    assert "did you mean @loss?" in cluster.ctl("status", ids, "--sort", "loss", expect=1).stderr
    assert "█▁" in cluster.ctl("metrics", ids).stdout and "█!" in cluster.ctl("metrics", ids).stdout

    text = cluster.ctl("metrics", ids, "--csv").stdout
    assert text.splitlines() == cluster.curl(f"/series?ids={ids}&csv").body.decode().splitlines()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {(row["name"], row["metric"]) for row in rows} == {("'=cmd|x", "'@loss")}
    assert [row["value"] for row in rows if row["step"] == "2"] == ["10.0", "nan", "-2.0", "'-inf"]
    strict = json.loads(cluster.ctl("metrics", ids, "--json").stdout, parse_constant=pytest.fail)
    assert strict == cluster.curl(f"/series?ids={ids}").json and [50, None] in [
        e["values"] for e in strict
    ]
    assert cluster.ctl("logs", ids, "--tail", 1, "-q").stdout.split()[1::2] == flags[3][2:].split(
        ","
    )
    assert f"==> job {first}: =cmd|x v=10 (COMPLETED) <==" in cluster.ctl("logs", ids).stdout


@pytest.mark.parametrize(
    ("folder", "options"),
    [("runs/x", {}), ("output/tb", {"checkpoint_every": "off"}), ("runs", {"save": ["."]})],
)
def test_event_files_need_no_flag_and_show_while_the_job_runs(cluster, tmp_path, folder, options):
    events, file = tmp_path / "events", f"{folder}/events.out.tfevents.1"
    copy = f"mkdir -p {folder}; cat {events} >> {file}"
    job = cluster.sh(
        f"{cluster.gate('a')}; {copy}; {cluster.gate('b')}; {copy}; mkfifo tfevents", **options
    )
    until(lambda: cluster.job(job).state == "RUNNING" and not cluster.job(job).reason)
    events.write_bytes(scalar("acc", 0.5, 1))
    cluster.flag("a").touch()
    until(lambda: cluster.job(job).metrics == {"acc": 0.5})
    events.write_bytes(scalar("acc", 0.75, 2) + scalar("acc", 1, 3)[:-6])
    cluster.flag("b").touch()
    assert cluster.wait(job).metrics == {"acc": 0.75}
    assert cluster.client.metrics(job, "acc")[0].values == [0.5, 0.75]


def test_a_million_points_cost_the_log_nothing(cluster):
    job = cluster.sh(
        "seq -f 'loss %.0f' 1000000", metrics=LOSS | {"never": "acc (.*)", "text": "(loss)"}
    )
    ended = cluster.wait(job)
    (series,) = cluster.client.metrics(job)
    assert series.thinned and len(series.values) <= 1000 and ended.metrics == {"loss": 1e6}
    assert cluster.output(job).count("\n") == 1_000_000
    assert ended.notes == [
        "--metric never matched nothing in the log",
        "--metric text matched 'loss', but its group holds no number there",
    ]


def test_a_rerun_adds_patterns_and_a_fresh_retry_starts_new_series(cluster):
    job = cluster.sh(
        "echo loss $GPUQ_ATTEMPT at $((GPUQ_ATTEMPT * 10)); false",
        metrics={"loss": r"loss (\d) at (?P<step>\d+)"},
    )
    cluster.wait(job)
    cluster.wait(cluster.client.retry(job)[0])
    assert cluster.client.metrics(job)[0].steps == [10, 20]
    cluster.wait(cluster.client.retry(job, fresh=True)[0])
    assert cluster.client.metrics(job)[0].steps == [30]
    (again,) = cluster.client.rerun(job, metrics={"at": r"at (\d+)"})
    assert cluster.wait(again).metrics == {"at": 10, "loss": 1}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"metrics": {"loss": "loss"}}, "metrics: the pattern of loss has no group"),
        ({"vram": 80}, '"vram" 80 means 80 bytes'),
        ({"no_requeue": True, "retries": 1}, '"no_requeue" contradicts "retries"'),
        ({"env": {"--gpus": "1"}}, "'--gpus' is not a variable name"),
    ],
)
def test_an_error_over_http_names_the_field(cluster, options, error):
    assert error in cluster.curl("/jobs", "-d", json.dumps({"command": ["true"], **options})).error
