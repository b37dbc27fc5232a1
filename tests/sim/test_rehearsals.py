"""--rehearse, with jobs that have no hook. Their verdict rests on whether they read their save."""

import pytest

from gpuq_sdk.errors import InvalidArgumentError
from tests.rig import until
from tests.sim.cluster import Cluster
from tests.sim.fakes import programs
from tests.sim.launch import simulated


def train(job, kind):
    if kind == "diverges":
        return 1
    if kind == "crashes" and job.attempt > 1:
        return 3
    job.write("output/config.json", "{}")
    job.sleep(70)
    step = int(job.read("output/model.pt") or 0) if kind != "forgets" else 0
    job.print("starts at", step)
    while step < 5:
        step += 1
        job.write("output/model.pt", str(step))
        job.sleep(70)
    return 0


def sweep(kinds, **options):
    cluster = Cluster()
    cluster.add_workers("a", "b", "c")
    programs.registry["train"] = train
    cluster.client.submit_many(["train", "{k}"], params={"k": kinds}, rehearse=True, **options)
    return cluster


@pytest.mark.parametrize("nodes", [None, 2])
@simulated
def test_a_sweep_waits_until_one_job_has_been_killed_and_has_resumed(nodes):
    cluster = sweep(["resumes", "resumes"], nodes=nodes)
    assert cluster.job(2).reason == "REHEARSAL"
    until(lambda: cluster.job(1).attempt == 2, 300)
    cluster.restart("coordinator")
    assert cluster.job(2).reason == "REHEARSAL"
    first, second = cluster.client.wait_all("1-2", timeout=3000)
    assert cluster.outcomes(1) == ["INTERRUPTED", "COMPLETED"] and cluster.outcomes(2) == [
        "COMPLETED"
    ]
    assert "starts at 1" in cluster.output(1, attempt=2) and "has passed" in first.notes[0]
    assert second.started_at > first.attempts[1].started_at
    assert nodes or second.started_at < first.finished_at


@pytest.mark.parametrize(("kind", "why"), [("forgets", "started over"), ("crashes", "code 3")])
@simulated
def test_a_failed_rehearsal_fails_the_sweep_before_it_starts_and_a_retry_runs_it(kind, why):
    cluster = sweep([kind, "resumes"], retries=3)
    first, second = cluster.client.wait_all("1-2", timeout=3000)
    assert (first.reason, second.reason) == ("REHEARSAL_FAILED",) * 2
    assert why in first.message and first.attempt == 2 and not second.attempts
    cluster.client.retry(2)
    assert cluster.client.wait(2, timeout=3000).state == "COMPLETED"
    assert cluster.outcomes(2) == ["COMPLETED"]


@simulated
def test_a_job_that_ends_without_a_verdict_hands_the_rehearsal_on():
    cluster = sweep(["diverges", "resumes", "resumes", "resumes"])
    until(lambda: cluster.job(2).attempts)
    cluster.client.cancel(2)
    cluster.client.wait_all("1-4", timeout=3000)
    assert cluster.outcomes(3) == ["INTERRUPTED", "COMPLETED"] and cluster.outcomes(4) == [
        "COMPLETED"
    ]
    with pytest.raises(InvalidArgumentError, match="--rehearse contradicts --checkpoint-every off"):
        cluster.client.submit(["true"], rehearse=True, checkpoint_every="off")
