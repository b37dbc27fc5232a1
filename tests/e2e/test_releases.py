"""Each earlier release's programs beside today's, taken from the repository's history."""

import json
import sys
from dataclasses import replace

import pytest

from gpuq_sdk.errors import StateError
from tests.rig import until
from tests.rig.projects import make_files
from tests.rig.releases import FIRST, variables_for, why_first_cannot_run
from tests.rig.rig import gpuqctl

SDK_PROGRAM = """
import sys
from gpuq_sdk import Client
with Client() as client:
    job = client.submit(["sh", "-c", "cat code > output/copy"], workdir=sys.argv[1], worker="old")
    print(client.wait(job.id).state, (client.fetch(job.id, sys.argv[2]) / "copy").read_text())
    print(len(client.jobs()), len(client.workers()))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The variables under which this Python runs the first release in place of today's code."""
    if why := why_first_cannot_run():
        pytest.skip(why)
    return variables_for(FIRST, tmp_path_factory.mktemp("release"))


def test_the_first_releases_worker_command_line_and_sdk_work_with_todays_cluster(rig, old):
    assert rig.ctl("--version", env=old).stdout.split()[-1] == "0.1.0"
    rig.add_worker("old", env=old)
    newer = rig.sh("mkdir out; echo model > out/m.pt; echo log > output/log", save="out")
    assert rig.job(newer).reason == "NEEDS_NEWER_WORKER"
    assert "needs a newer worker" in rig.ctl("status", env=old).stdout

    # A plain job moves from the old worker to a new one and back, with its checkpoints.
    plain = rig.sh(f"echo $GPUQ_WORKER >> output/way; {rig.gate()}", checkpoint_every=0.4)
    until(lambda: rig.job(plain).checkpoint)
    assert "`gpuqctl upgrade old-node`" in rig.ctl("exec", plain, expect=125).stderr
    rig.add_worker("new")
    rig.wait(newer)
    for attempt, (leaving, staying) in enumerate([("old", "new"), ("new", "old")], 2):
        rig.client.undrain(staying)
        rig.client.drain(leaving, now=True)
        until(lambda attempt=attempt: rig.job(plain).checkpoint.attempt == attempt)
    rig.flag("go").touch()
    rig.ctl("wait", plain, env=old)
    assert (rig.fetch(plain) / "way").read_text().split() == ["old", "new", "old"]

    rig.ctl("fetch", newer, "-o", "fetched-by-old", env=old)
    assert (rig.folder / "fetched-by-old/log").read_text() == "log\n"
    flags = ["--each", newer, "--follow", "--", "cat", "input/previous/out/m.pt"]
    assert rig.ctl("submit", *flags, env=old).stdout == "model\n"
    assert json.loads(rig.ctl("status", newer, "--json", env=old).stdout)[0]["state"] == "COMPLETED"

    arguments = [make_files(rig.folder / "project", {"code": "copied"}), rig.folder / "by-sdk"]
    done = gpuqctl("-c", SDK_PROGRAM, *arguments, program=sys.executable, env=rig.env | old)
    assert done.stdout == "COMPLETED copied\n4 2\n"


def test_todays_client_and_worker_drop_no_option_on_the_first_releases_coordinator(make_rig, old):
    rig = make_rig(coordinators={"coordinator": old})
    rig.add_worker("new")
    plain = rig.sh("echo kept > output/result")
    assert rig.wait(plain).state == "COMPLETED" and (rig.fetch(plain) / "result").exists()
    for refused in (
        lambda: rig.sh("true", save="out"),
        lambda: rig.client.rerun(plain),
        lambda: rig.client.retry(plain, checkpoint=1),
    ):
        with pytest.raises(StateError, match=r"runs gpuqctl 0\.1\.0, which lacks .*; upgrade it"):
            refused()
    assert len(rig.client.jobs()) == 1


def test_the_first_release_refuses_a_cluster_or_backup_once_it_has_a_job_that_it_would_misread(
    make_rig, old
):
    rig = make_rig()
    today = rig.parts["coordinator"]

    def downgrade():
        rig.kill("coordinator")
        rig.start(replace(today, env=today.env | old))

    rig.sh("true")
    downgrade()
    assert until(rig.client.cluster).version == "0.1.0"
    rig.kill("coordinator")
    rig.start(today)
    rig.sh("true", save="out")
    rig.client.backup(rig.folder / "backup")
    downgrade()
    assert rig.exit_code("coordinator") == 1 and "format 2" in rig.log("coordinator")

    rig.start(replace(today, env=today.env | old | {"GPUQ_PREFIX": f"empty{rig.mark}"}))
    assert "format 2" in rig.ctl("restore", "backup", expect=2).stderr
