"""Placement, preemption and reviews, with real workers. The decisions are tested in tests/unit."""

import random
from threading import Event

import pytest

from tests.rig import until
from tests.sim.cluster import Cluster
from tests.sim.fakes import programs
from tests.sim.launch import simulated


@simulated
def test_a_four_gpu_job_starts_under_a_steady_flow_of_small_ones():
    cluster = Cluster()
    for index in range(4):
        cluster.add_worker(f"gpu{index}", node="box", gpu=index)
    programs.registry["small"] = lambda job: job.sleep(random.uniform(0.1, 0.5))
    cluster.client.submit_many(["small"], params={"i": "1..4"})
    big = cluster.submit(lambda job: job.print(job.env["CUDA_VISIBLE_DEVICES"]), gpus=4)
    cluster.client.submit_many(["small"], params={"i": "1..200"})
    ran = cluster.wait(big).attempts[0]
    assert cluster.output(big) == "0,1,2,3\n"
    later = until(lambda: cluster.job(big + 1).attempts)[0]
    assert later.started_at > ran.started_at and cluster.client.cluster().queued_jobs > 180


@simulated
def test_a_preempted_job_resumes_from_the_save_that_was_in_progress():
    def run(job):
        if saved := job.read("output/model.pt"):
            return job.print(saved.decode())
        saving.set()
        job.write("output/model.pt", "half whole", seconds=5)
        return job.sleep(600)

    cluster, saving = Cluster(), Event()
    cluster.add_worker("w")
    victim = cluster.submit(run, preemptible=True, checkpoint_every=4)
    saving.wait()
    urgent = cluster.client.submit(["true"], priority=1).id
    assert cluster.job(victim).reason == "STOPPING"
    assert cluster.wait(urgent).started_at < cluster.wait(victim).attempts[1].started_at
    assert cluster.outcomes(victim) == ["INTERRUPTED", "COMPLETED"]
    assert cluster.output(victim, attempt=2) == "half whole\n"


@pytest.mark.parametrize("verb", ["approve", "reject"])
@simulated
def test_a_decision_whose_reply_is_lost_counts_once(verb):
    cluster = Cluster()
    cluster.add_worker("first", approval_timeout=600)
    job = cluster.client.submit(["sleep", "600"])
    cluster.add_worker("second", approval_timeout=600)
    decide = getattr(cluster.client_for(cluster.worker_join), verb)
    decided = cluster.with_its_reply_lost(
        lambda: decide(job),
        lambda: cluster.job(job).state == "RUNNING" or cluster.job(job).attempt == 2,
    )
    after = {"approve": ("RUNNING", "first"), "reject": ("PENDING_REVIEW", "second")}
    assert decided.id == job.id and (cluster.job(job).state, cluster.job(job).worker) == after[verb]


@simulated
def test_a_job_in_review_is_requeued_when_its_worker_dies():
    cluster = Cluster()
    cluster.add_worker("owned", approval_timeout=60)
    job = cluster.client.submit(["true"]).id
    cluster.add_worker("other")
    cluster.kill("owned")
    assert cluster.wait(job).worker == "other"
    assert cluster.outcomes(job) == ["LOST", "COMPLETED"]
