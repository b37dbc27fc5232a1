"""Files that the store does not take stay on their node, until they are fetched or stored."""

import pytest

from tests.integration.worker.attempt.test_groups import add_nodes
from tests.rig import until
from tests.rig.projects import make_files
from tests.rig.rig import matching
from tests.rig.store_admin import StoreUser

WRITES = "mkdir runs; echo $GPUQ_ATTEMPT.$GPUQ_NODE_RANK > runs/model$GPUQ_NODE_RANK.json"


def leave_unstored(rig, **options):
    with StoreUser(rig.servers).trouble("full"):
        job = rig.sh(WRITES, **options)
        until(lambda: "saves are not being stored" in "".join(rig.job(job).notes), 120)
        rig.client.cancel(job)
        assert rig.wait(job).has_unstored_files
    assert f"gpuqctl fetch {job}" in rig.ctl("status", job).stdout
    return job


def test_they_outlast_a_restart_and_are_fetched_from_the_node(rig):
    rig.add_worker("w")
    job = leave_unstored(rig)
    rig.kill("w")
    rig.start("w")
    rig.await_workers("w")
    assert rig.wait(rig.sh("true")).state == "COMPLETED"
    assert rig.files(job) == {"runs/model0.json": "1.0\n"}
    rig.client.remove(job)
    until(lambda: not matching(rig.state_dir("w-node"), "**/model0.json"))


@pytest.mark.parametrize("nodes", [None, 2])
def test_a_retry_stores_them_and_does_not_run_the_job_again(rig, nodes):
    add_nodes(rig, *"ab"[: nodes or 1])
    job = leave_unstored(rig, nodes=nodes)
    rig.client.retry(job)
    assert rig.wait(job).state == "COMPLETED" and not rig.job(job).has_unstored_files
    assert rig.files(job) == {f"runs/model{r}.json": f"1.{r}\n" for r in range(nodes or 1)}


def test_they_stay_the_only_copy_although_a_full_disk_has_cut_their_records(rig):
    rig.add_worker("w")
    leave_unstored(rig)
    (marker,) = until(lambda: matching(rig.state_dir("w-node"), "**/unstored"))
    rig.kill("w")
    marker.write_text("")
    (marker.parent / "ending").unlink()
    rig.start("w")
    assert rig.wait(rig.sh("true")).state == "COMPLETED"
    assert marker.exists() and not marker.with_name("kept").exists()


def test_a_fetch_does_not_release_files_that_it_could_not_bring(rig):
    lowered = "import gpuq_worker.checkpoint.written as w; w.MAX_ENTRIES = 20"
    site = make_files(rig.folder / "site", {"sitecustomize.py": lowered})
    rig.add_worker("w", env={"PYTHONPATH": str(site)})
    job = rig.wait(rig.sh("echo 1 > m.pt; mkdir s; touch s/{1..50}.npy")).id
    (marker,) = until(lambda: matching(rig.state_dir("w-node"), "**/unstored"))
    assert rig.files(job) == {"m.pt": "1\n"}
    assert rig.wait(rig.sh("true")).state == "COMPLETED" and marker.exists()
    assert f"gpuqctl exec {job}" in rig.ctl("status", job).stdout
    assert rig.ctl("exec", job, "--", "sh", "-c", "ls s | wc -l").stdout == "50\n"
