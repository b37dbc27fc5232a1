"""Each earlier release's programs beside today's, taken from the repository's history."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from tests.rig import until
from tests.rig.projects import make_files
from tests.rig.releases import FIRST, LAST, build, variables_for, why_first_cannot_run
from tests.rig.rig import contents, free_port, gpuqctl

SDK_PROGRAM = """
import sys
from gpuq_sdk import Client
with Client() as client:
    job = client.submit(["sh", "-c", "cat code > output/copy"], workdir=sys.argv[1])
    print(client.wait(job.id).state, (client.fetch(job.id, sys.argv[2]) / "copy").read_text())
    print(len(client.jobs()), len(client.workers()))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The variables under which this Python runs the first release in place of today's code."""
    if why := why_first_cannot_run():
        pytest.skip(why)
    return variables_for(FIRST, tmp_path_factory.mktemp("release"))


def test_the_first_releases_command_line_and_sdk_work_with_todays_cluster(rig, old):
    assert rig.ctl("--version", env=old).stdout.split()[-1] == "0.1.0"
    rig.add_worker("old", env=old)
    newer = rig.sh("mkdir out; echo model > out/m.pt; echo log > output/log")
    assert rig.job(newer).reason == "NEEDS_NEWER_WORKER"
    assert "SIGTERM" in rig.ctl("upgrade", expect=1).stderr
    assert "needs a newer worker" in rig.ctl("status", env=old).stdout
    rig.add_worker("new")
    rig.ctl("wait", newer, env=old)

    rig.ctl("fetch", newer, "-o", "fetched-by-old", env=old)
    assert (rig.folder / "fetched-by-old/log").read_text() == "log\n"
    flags = ["--each", newer, "--follow", "--", "cat", "input/previous/out/m.pt"]
    assert rig.ctl("submit", *flags, env=old).stdout == "model\n"
    assert json.loads(rig.ctl("status", newer, "--json", env=old).stdout)[0]["state"] == "COMPLETED"

    arguments = [make_files(rig.folder / "project", {"code": "copied"}), rig.folder / "by-sdk"]
    done = gpuqctl("-c", SDK_PROGRAM, *arguments, program=sys.executable, env=rig.env | old)
    assert done.stdout == "COMPLETED copied\n3 2\n"


@pytest.mark.parametrize("release", [FIRST, LAST])
def test_an_earlier_release_refuses_a_cluster_or_backup_that_has_one_of_todays_jobs(
    rig, old, release
):
    today, earlier = rig.parts["coordinator"], variables_for(release, rig.folder / "release")
    rig.sh("true")
    rig.client.backup(rig.folder / "backup")
    rig.kill("coordinator")
    rig.start(replace(today, env=today.env | earlier))
    assert rig.exit_code("coordinator") == 1 and "format 3" in rig.log("coordinator")

    rig.empty_etcd()
    rig.start("coordinator")
    assert "format 3" in rig.ctl("restore", "backup", expect=None).stderr


@pytest.mark.parametrize("upgrades_at_once", [False, True])
def test_a_job_of_the_last_release_survives_and_its_worker_gets_no_other_until_it_is_upgraded(
    make_rig, tmp_path, old, archive, upgrades_at_once
):
    last = build(tmp_path / "release", "0.1.125", commit=LAST)
    rig = make_rig(coordinators={"coordinator": last})
    rig.add_worker("w", env=last)
    script = f"""mkdir out; until [ -e {rig.flag("go")} ]; do date +%N > out/m.pt; sleep 0.5; done
    echo final > out/m.pt; echo 0.9 > score.json"""
    workdir = make_files(tmp_path / "project", {"code.py": ""})
    job = rig.sh(script, workdir=workdir, checkpoint_every=0.4)
    until(lambda: rig.job(job).checkpoint)
    earlier = rig.parts["coordinator"]
    rig.kill("coordinator")
    rig.start(replace(earlier, env=earlier.env | {"PYTHONPATH": ""}))
    rig.await_workers("w")
    following = rig.sh("echo 1 > results.csv")
    if upgrades_at_once:
        rig.ctl("upgrade")
    before = rig.job(job).checkpoint.number
    until(lambda: rig.job(job).checkpoint.number > before)
    rig.flag("go").touch()
    assert rig.wait(job).attempt == 1
    score = {"score.json": "0.9\n"} if upgrades_at_once else {}
    assert rig.files(job) == {"out/m.pt": "final\n", **score}
    if not upgrades_at_once:
        assert rig.job(following).reason == "NEEDS_NEWER_WORKER"
        rig.ctl("upgrade")
    assert rig.files(rig.wait(following).id) == {"results.csv": "1\n"}


@pytest.mark.parametrize("release", [FIRST, LAST])
def test_up_gives_an_earlier_releases_cluster_its_front_and_its_key(home, old, tmp_path, release):
    earlier = build(
        tmp_path / "release", "0.1.0" if release == FIRST else "0.1.125", commit=release
    )
    first = home.json("up", "--port", free_port(), "--workers", 1, env=earlier)
    join = home.ctl("token", "create", "--role", "user", "--name", "ann", "-q", env=earlier).stdout
    submit, secret = ["submit", "--secret", "TOKEN"], earlier | {"TOKEN": "dummy-secret"}
    shows = ["--", "sh", "-c", "echo $TOKEN | rev | tee output/seen"]
    home.ctl(*submit, "--follow", *shows, env=secret)
    home.ctl(*submit, "--class", "later", *shows, env=secret)
    home.ctl("backup", "earlier", env=earlier)

    shutil.rmtree(tmp_path / "release")  # As pip does, under the processes that still run.
    second = home.json("up")
    assert all(second[name] == first[name] for name in ("coordinator", "store", "web"))
    assert second["pids"]["etcd"] == first["pids"]["etcd"] and second["pids"]["front"]
    home.ctl("fetch", 1, "-o", "fetched")
    assert (home.folder / "fetched/seen").read_text() == "terces-ymmud\n"
    database = home.folder / "home/cluster/etcd/member/snap/db"
    until(lambda: b"dummy-secret" not in database.read_bytes())
    worker = home.json("workers")[0]["name"]
    until(lambda: home.json("workers")[0]["confines"])
    home.ctl("class", "add", "later", worker)
    assert home.ctl("logs", 2, "--follow").stdout == "terces-ymmud\n"
    pries = ["submit", "--follow", "--", "cat", home.folder / "home/cluster/secrets/admin"]
    assert "Permission denied" in home.ctl(*pries, env={"GPUQ_JOIN": join}, expect=1).stdout

    home.ctl("down")
    shutil.rmtree(home.folder / "home/cluster/etcd")
    home.ctl("up")
    home.ctl("restore", "earlier")
    home.ctl("class", "add", "later", until(lambda: home.json("workers"))[0]["name"])
    assert home.ctl("logs", 2, "--follow").stdout == "terces-ymmud\n"
    assert not any(b"dummy-secret" in each for each in contents(database.parents[1]).values())

    home.ctl("submit", "--class", "absent", "--env", "A=1", "--", "true")
    (home.folder / "home/cluster/secrets/key").unlink()
    assert "lacks the key to the variables and secrets of job 3" in home.ctl("up").stderr
