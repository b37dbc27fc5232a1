"""Files that the store does not take stay on their node, until they are fetched or stored."""

import pytest

from tests.integration.worker.attempt.test_groups import add_nodes
from tests.rig import until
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
