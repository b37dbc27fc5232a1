"""Upgrades between real builds: a wheel of another version, and today's code."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from gpuq_sdk.contract.limits import version
from tests.rig import background, until
from tests.rig.releases import build
from tests.rig.rig import BIN, free_port

OLD = "0.1.1"
COUNTING = (
    "echo $$ > output/pid; until [ -e {stop} ]; do "
    "i=$((i + 1)); echo $i; echo $i > output/count; sleep 0.02; done; exit {code}"
)


@pytest.fixture(scope="module")
def old(tmp_path_factory, archive):
    return build(tmp_path_factory.mktemp("old"), OLD)


@pytest.fixture
def old_rig(make_rig, old):
    """A coordinator and a worker of the earlier build. Only a worker of its own release gets a job."""
    rig = make_rig(coordinators={"coordinator": old})
    rig.add_worker("w", env=old)
    return rig


def move_coordinator(rig, variables):
    earlier = rig.parts["coordinator"]
    rig.kill("coordinator")
    rig.start(replace(earlier, env=earlier.env | {"PYTHONPATH": ""} | variables))
    until(lambda: rig.worker("w").state == "BUSY")


def count(rig, code=0, **options):
    job = rig.sh(COUNTING.format(stop=rig.flag("stop"), code=code), checkpoint_every=0.5, **options)
    until(lambda: rig.job(job).checkpoint)
    return job


def assert_ran_through(rig, job, outcome="COMPLETED"):
    before = rig.job(job).checkpoint.number
    until(lambda: rig.job(job).checkpoint.number > before)
    rig.flag("stop").touch()
    rig.wait(job)
    lines = rig.output(job).split()
    assert rig.outcomes(job) == [outcome] and lines == [str(i + 1) for i in range(len(lines))]
    assert (rig.fetch(job) / "count").read_text().strip() == lines[-1]


def test_a_job_runs_through_its_workers_upgrade_and_a_restart_keeps_the_new_release(old_rig):
    rig = old_rig
    job = count(rig, code=7, secrets={"KEY": "hidden-value"}, metrics={"i": r"(\d+)"})
    move_coordinator(rig, {})
    assert rig.worker("w").version == OLD and "gpuqctl upgrade" in rig.ctl("doctor").stdout
    assert f"Upgraded 1 worker to {version()}" in rig.ctl("upgrade").stdout
    assert (
        rig.worker("w").pid == rig.pid("w")
        and "releases/code-" in psutil.Process(rig.pid("w")).cmdline()[0]
    )
    assert "Every live worker" in rig.ctl("upgrade", "w").stdout
    assert rig.ctl("exec", job, "printenv", "KEY", input="").stdout == "hidden-value\n"
    assert_ran_through(rig, job, "FAILED")
    (series,) = rig.client.metrics(job)
    assert series.steps == series.values and series.values[-1] == len(rig.output(job).split())
    assert rig.job(job).exit_code == 7 and rig.wait(rig.sh("true")).state == "COMPLETED"

    assert rig.terminate("w") == 0
    rig.start("w")
    rig.await_workers("w")
    assert rig.worker("w").version == version()


def test_an_upgraded_worker_still_stops_its_job_and_hands_it_back(old_rig):
    rig = old_rig
    job = rig.sh("trap 'echo saved > output/last; exit' TERM; echo up; sleep 600 & wait")
    until(lambda: rig.output(job))
    move_coordinator(rig, {})
    rig.ctl("upgrade")
    assert rig.terminate("w") == 0
    assert rig.outcomes(job) == ["INTERRUPTED"] and (rig.fetch(job) / "last").exists()


@pytest.mark.parametrize(
    ("file", "text", "why"),
    [
        ("agent/agent.py", "raise ImportError('broken')", "does not start on this node"),
        ("agent/agent.py", "Agent._take_over = None", "could not start on this node"),
    ],
    ids=["in its trial", "after the handover"],
)
def test_a_release_that_cannot_start_leaves_the_worker_and_its_job_as_they_were(
    rig, archive, tmp_path, file, text, why
):
    broken = build(tmp_path / "new", "9.9", {f"services/worker/gpuq_worker/{file}": text})
    rig.add_worker("w")
    job = count(rig)
    move_coordinator(rig, broken)
    assert why in rig.ctl("upgrade", expect=1).stderr and rig.worker("w").version == version()
    assert_ran_through(rig, job)


def test_a_worker_waits_for_its_job_if_the_new_release_cannot_take_that_over(
    rig, archive, tmp_path
):
    later = build(
        tmp_path / "new", "9.9", {"services/worker/gpuq_worker/handover.py": "FORMAT = 2"}
    )
    rig.add_worker("w")
    job = count(rig)
    move_coordinator(rig, later)
    with background() as pool:
        upgraded = pool.submit(rig.ctl, "upgrade")
        until(lambda: "cannot take that over" in str(rig.json("workers")), 120)
        assert rig.worker("w").version == version()
        assert_ran_through(rig, job)
        upgraded.result(120)
    assert rig.worker("w").version == "9.9"


@pytest.mark.parametrize("flag", ["--require-approval", "--allow-user=admin"])
def test_a_restricted_node_is_upgraded_only_by_its_owner(rig, old, flag):
    line = rig.client.install_line(rig.worker_join, ["--cpu", "--node", "mine", flag])
    env = rig.env | {"GPUQ_JOIN": rig.worker_join}
    rig.ctl("--detach", "--cpu", "--node", "mine", flag, program=BIN / "gpuq-worker", env=env | old)
    try:
        assert "only the node's owner" in rig.ctl("upgrade", expect=1).stderr
        pid, env["PATH"] = rig.worker("mine-cpu").pid, os.defpath
        assert "upgraded to" in subprocess.check_output(line, shell=True, env=env, text=True)
        assert (rig.worker("mine-cpu").version, rig.worker("mine-cpu").pid) == (version(), pid)
    finally:
        rig.ctl("node", "rm", "mine")


def test_up_after_pip_has_upgraded_the_package_restarts_only_what_is_out_of_date(home, old):
    site = Path(shutil.copytree(old["PYTHONPATH"], home.folder / "site"))
    home.env["PYTHONPATH"] = str(site)
    before = home.json("up", "--port", free_port(), "--workers", 1)["pids"]
    supervisor = (home.folder / "home/cluster/supervisor").read_text()
    home.ctl("submit", "--", "sh", "-c", COUNTING.format(stop=home.folder / "stop", code=0))
    until(lambda: home.ctl("logs", "-q", 1).stdout)
    (worker,) = home.json("workers")

    build(newer := home.folder / "newer", "0.1.2")
    site.rename(home.folder / "older")
    newer.rename(site)
    after = home.json("up")["pids"]
    assert [name for name in after if after[name] != before[name]] == ["coordinator"]
    assert (home.folder / "home/cluster/supervisor").read_text() != supervisor
    assert [(w["pid"], w["version"]) for w in home.json("workers")] == [(worker["pid"], "0.1.2")]
    (home.folder / "stop").touch()
    assert home.json("wait", 1)[0]["attempt"] == 1
    lines = home.ctl("logs", "-q", 1).stdout.split()
    assert lines == [str(i + 1) for i in range(len(lines))]
    os.kill(after["etcd"], 9)  # The new supervisor has adopted it.
    home.ctl("submit", "--", "true")
