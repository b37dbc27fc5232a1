"""Notifications, and the summaries of finished jobs, where time is cheap."""

import time

import pytest

from gpuq_coordinator.leader import history
from gpuq_coordinator.rules.model.outbox import MAX_WAITING
from tests.rig.rig import until
from tests.sim.cluster import Cluster
from tests.sim.fakes import courier
from tests.sim.launch import simulated


def quiet(job, seconds):
    time.sleep(seconds)


@simulated
def test_a_receiver_that_is_down_has_a_bounded_queue_and_holds_up_no_other():
    client = Cluster().client
    client.add_receiver("json://down")
    client.add_receiver("json://up")
    client.add_receiver("json://failures", on="failed")
    for _ in range(MAX_WAITING + 5):
        client.cancel(client.submit(["true"]).id)
        time.sleep(0.5)
    until(lambda: len(courier.heard) == MAX_WAITING + 5, 600)
    assert {url for url, _ in courier.heard} == {"json://up"}
    down = client.receivers()[0]
    assert (down.waiting, down.dropped, down.trouble) == (MAX_WAITING, 5, "it is down")


@simulated
def test_an_idle_job_a_restart_and_a_nearly_spent_limit_are_each_told_once():
    cluster = Cluster()
    cluster.client.add_receiver("json://up")
    cluster.add_worker("a", price=36)
    job = cluster.submit(quiet, 5000, name="nap", max_cost=8)
    time.sleep(20)
    cluster.restart("a")
    until(lambda: time.sleep(10) or cluster.job(job).reason == "MAX_COST", 1000)
    time.sleep(5)
    told = sorted(title.removeprefix("Job 1 (nap) ") for title in courier.titles())
    assert told == ["has nearly spent its --max-cost", "has started over", "is idle"]


@simulated
def test_usage_from_summaries_is_that_of_the_jobs_until_old_removed_ones_are_forgotten():
    cluster = Cluster()
    client = cluster.client
    cluster.add_worker("a", price=3600)
    first, second = (cluster.wait(cluster.submit(quiet, 10)).id for _ in range(2))
    client.cancel(client.submit_many(["true"], params={"n": "1..1200"}, worker="nowhere"))

    def cost():
        by_job = sum(row.cost for row in client.usage(by="job"))
        for by in ("user", "node", "user"):
            assert sum(row.cost for row in client.usage(by=by)) == pytest.approx(by_job)
        return round(by_job, -1)

    assert cost() == 20
    client.remove(first)
    assert cost() == 20
    history.KEPT_SECONDS = 60
    history.TIDY_SECONDS = 100
    cluster.restart("coordinator")
    time.sleep(130)
    assert cost() == 10 and [row.job for row in client.usage(by="job")] == [second]
