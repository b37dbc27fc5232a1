"""Rented machines with their real workers: coming home, the checkpoint interval and the limits."""

import os
import time

import pytest

from tests.rig.rig import until
from tests.sim.cluster import Cluster
from tests.sim.fakes import store
from tests.sim.fakes.cloud import Cloud
from tests.sim.launch import simulated

STEP_SECONDS = 20
SIZE = 20_000


def training(job, steps, fails_on=""):
    if fails_on and job.env["GPUQ_WORKER"].startswith(fails_on):
        job.exit(1)
    saved = job.read("model.pt")
    for step in range(int(saved.split()[0]) + 1 if saved else 1, steps + 1):
        job.sleep(STEP_SECONDS)
        job.write("model.pt", f"{step} ".encode() + os.urandom(SIZE))
        job.print("step", step)


def with_pool(**settings):
    cluster = Cluster(worker_ttl=60)
    cloud = Cloud(cluster)
    cluster.client.add_pool("spot", **{"max_nodes": 2, "max_price": 1, **cloud.pool, **settings})
    return cluster, cloud


def wait_for(condition, seconds):
    until(lambda: time.sleep(5) or condition(), seconds)


def start_rented(cluster, *arguments, **options):
    job = cluster.submit(training, *arguments, **options)
    wait_for(lambda: cluster.job(job).checkpoint, 300)
    return job


@simulated
def test_a_rented_job_comes_home_to_a_warm_worker_and_its_machine_is_released():
    cluster, cloud = with_pool()
    job = start_rented(cluster, 20, on_resume="--resume")
    cluster.add_worker("home")
    time.sleep(100)
    assert cluster.job(job).attempt == 1
    wait_for(lambda: not cloud.billed, 150)
    assert cluster.job(job).worker == "home" and "prepared job 1 ahead" in cluster.log("home")
    assert cluster.wait(job).state == "COMPLETED" and len(cloud.rentals) == 1
    assert cluster.output(job).count("step") == 20


@pytest.mark.parametrize(("on_resume", "price"), [(None, 0), ("--resume", 5)])
@simulated
def test_a_job_stays_if_it_might_not_resume_or_the_own_worker_costs_more(on_resume, price):
    cluster, _ = with_pool()
    job = start_rented(cluster, 12, on_resume=on_resume)
    cluster.add_worker("home", price=price)
    assert cluster.wait(job).attempt == 1


@simulated
def test_a_job_that_fails_at_home_goes_back_and_is_not_moved_again():
    cluster, _ = with_pool()
    job = start_rented(cluster, 22, "home", on_resume="--resume")
    cluster.add_worker("home")
    cluster.add_worker("home2")
    wait_for(lambda: cluster.job(job).state.final, 900)
    assert cluster.outcomes(job) == ["INTERRUPTED", "FAILED", "FAILED", "COMPLETED"]


@simulated
def test_dear_traffic_spaces_the_checkpoints_but_a_drain_stores_the_newest_save():
    cluster, cloud = with_pool()
    cloud.price_per_gb_out = 1000
    job = start_rented(cluster, 100, on_resume="--resume")
    time.sleep(200)
    (machine,) = cloud.rentals
    assert store.counters(machine.node).bytes_sent < 3 * SIZE
    assert any("so one is taken every 1h" in note for note in cluster.job(job).notes)
    cluster.client.remove_node(machine.node, now=True)
    wait_for(lambda: cluster.output(job, attempt=cluster.job(job).attempt).count("step") == 1, 120)
    steps = [
        int(line.split()[1]) for line in cluster.output(job).splitlines() if line[:4] == "step"
    ]
    assert steps == [*range(1, len(steps) + 1)] and len(cloud.rentals) == 2
    rows = cluster.client.usage()
    billed = sum(each.cost for each in cloud.rentals)
    assert abs(sum(row.cost for row in rows) - billed) < 0.05 * billed
    assert rows[0].traffic_cost >= 2 * SIZE * 1000 / 1e9


@simulated
def test_a_job_is_held_at_its_max_cost_and_goes_on_once_that_is_raised():
    cluster, cloud = with_pool(idle="30s")
    job = cluster.submit(training, 20, max_cost=0.005)
    wait_for(lambda: cluster.job(job).reason == "MAX_COST" and not cloud.billed, 400)
    cluster.restart("coordinator")
    time.sleep(60)
    (row,) = cluster.client.usage(job)
    assert 0.003 < row.cost <= 0.005 and cluster.job(job).checkpoint and len(cloud.rentals) == 1
    assert cluster.client.update(job, max_cost=0.00499)[0].reason == "MAX_COST"
    cluster.client.update(job, max_cost=1)
    assert cluster.wait(job).state == "COMPLETED" and cluster.output(job).count("step") == 20


@simulated
def test_a_job_that_does_nothing_is_ended_and_its_machine_released():
    cluster, cloud = with_pool(idle="30s")
    job = cluster.submit(lambda job: job.sleep(10**6), idle_limit="2m")
    time.sleep(110)
    assert cluster.job(job).state == "RUNNING"
    wait_for(lambda: not cloud.billed, 100)
    assert cluster.job(job).reason == "IDLE_LIMIT"


@simulated
def test_the_silence_limit_covers_every_rank():
    def rank_one_prints(job):
        for step in range(30):
            job.sleep(1)
            if job.rank:
                job.print(step)

    cluster = Cluster()
    cluster.add_workers("a", "b")
    talks = cluster.submit(rank_one_prints, nodes=2, silence_limit=5)
    hangs = cluster.submit(lambda job: job.sleep(job.rank * 10**6), nodes=2, silence_limit=5)
    assert cluster.wait(talks).state == "COMPLETED"
    assert cluster.wait(hangs).reason == "SILENCE_LIMIT"
