"""Which offer is chosen, what a rental is charged, and what bounds a pool's spending."""

import math

import pytest

from gpuq_coordinator.pools.rules import estimates, events, views
from gpuq_coordinator.pools.rules.market import Failure, Listed
from gpuq_coordinator.rules.events import workers
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.views import dispatch
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.v1.fleet_pb2 import Traffic
from gpuq_sdk.v1.job_pb2 import OUTCOME_FAILED, OUTCOME_INTERRUPTED, GpuNeeds
from gpuq_sdk.v1.pool_pb2 import Offer
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS, VERDICT_RESULTS
from gpuq_sdk.v1.worker_service_pb2 import Ending
from tests.unit.coordinator.rules.test_pools import Renting, settings_of

GB = 10**9
ZONES = (("a", 0.3), ("b", 0.4))


def offer(name, price=0.3, **fields):
    return Offer(id=name, gpu_model="RTX 4090", gpus=1, vram_bytes=24 * GIB, price=price, **fields)


def renting(*offers, **limits):
    world = Renting(**limits)
    world.offers = list(offers)
    return world


def pool(world):
    return world.apply(views.list_pools, with_options=False)[0]


def send(world, job, sent, received=0, boot_id="first"):
    world.tell(world.running()[job], traffic=Traffic(sent=sent, received=received, boot_id=boot_id))


def lose_machines(world):
    world.silent.update(world.state.workers)
    world.machines.clear()
    world.pass_time(6)
    world.apply(events.on_listed, "spot", world.now, [])


def settle(world):
    for _ in range(3):
        world.step()


@pytest.mark.parametrize(
    "cheap",
    [
        {"cuda_version": "12.2"},
        {"compute_capability": 6.1},
        {"mbit_out": 5},
        {"mbit_in": 5},
        {"price_per_gb_out": 0.5},
        {"price_per_gb_in": 0.5},
    ],
)
def test_a_lower_rent_does_not_make_up_for_an_old_gpu_a_slow_link_or_dear_traffic(cheap):
    world = renting(offer("cheap", 0.2, **cheap), offer("good"))
    world.submit(image="python")
    world.step(join=False)
    assert world.rented == ["good"]


@pytest.mark.parametrize(("state", "chosen"), [(0.01 * GB, "low rent"), (30 * GB, "free traffic")])
def test_the_size_of_a_jobs_checkpoints_decides_its_next_machine(state, chosen):
    world = renting(offer("first"))
    job = world.submit()
    settle(world)
    world.save(job, uploaded_bytes=int(state))
    world.save(job, VERDICT_LOGS, uploaded_bytes=100)
    world.offers = [offer("low rent", 0.25, price_per_gb_out=0.01), offer("free traffic")]
    lose_machines(world)
    settle(world)
    assert world.rented == ["first", chosen]


def test_what_one_job_has_shown_its_software_to_need_holds_for_its_sweep():
    old, new = offer("old", 0.1, cuda_version="12.4"), offer("new", cuda_version="13.0")
    world = renting(old, new, options={"cuda": "12"}, max_nodes=1, idle_seconds=1)
    job = world.submit(params={"n": "1..2"})
    world.step()
    world.end(job, OUTCOME_INTERRUPTED, gpu_needs=GpuNeeds(cuda_version="13.0"))
    assert not world.running() and "needs a driver for CUDA 13.0" in world.job(job + 1).message
    for _ in range(5):
        world.step()
    assert world.rented == ["old", "new"] and job in world.running()


def test_traffic_is_charged_once_to_the_pool_and_the_job_through_a_fail_over_and_a_reboot():
    world = renting(offer("a", 0, price_per_gb_out=0.1, price_per_gb_in=0.01))
    job = world.submit()
    world.step()
    send(world, job, 10 * GB, 100 * GB)
    send(world, job, 9 * GB, 100 * GB)  # It was on its way from another worker of the node.
    send(world, job, int(10.05 * GB), 100 * GB)
    world.restart()
    (name,) = world.state.workers
    world.apply(workers.on_hello, world.state.workers[name].node, world.hello(name))
    send(world, job, 20 * GB, 100 * GB)
    send(world, job, 5 * GB, boot_id="second")
    world.end(job)
    assert pool(world).spent == pytest.approx(3.5) == world.job(job).attempts[0].cost


def test_a_machine_that_vanishes_before_any_list_has_it_counts_until_its_last_beat():
    world = renting(offer("a", 1.8, price_per_gb_out=0.1))
    job = world.submit()
    world.step(0)
    world.pass_time(10)
    send(world, job, GB // 10)
    world.cancel(job)
    lose_machines(world)
    world.pass_time(100)
    assert pool(world).spent == pytest.approx(10.5 * 1.8 / 3600 + 0.01)


def test_a_machine_that_a_new_leader_never_sees_counts_until_that_leader_began():
    world = renting(offer("a", 1.8))
    world.submit()
    settle(world)
    world.pass_time(14)
    world.restart()
    world.apply(events.on_listed, "spot", world.now + 1, [])
    world.pass_time(1)
    assert pool(world).spent >= 20 * 1.8 / 3600


@pytest.mark.parametrize(("was_gone", "seconds"), [(True, 0.5), (False, 100)])
def test_one_that_is_never_seen_counts_only_if_the_destroy_still_finds_it(was_gone, seconds):
    world = renting(offer("a", 1.8), join_timeout_seconds=90)
    job = world.submit()
    world.step(2, join=False)
    (node,) = world.machines
    world.cancel(job)
    world.apply(events.on_listed, "spot", world.now, [])
    world.pass_time(98)
    world.apply(events.on_destroyed, "spot", node, None, world.now, was_gone)
    assert pool(world).spent == pytest.approx(seconds * 1.8 / 3600)


def test_traffic_uses_up_the_budget_and_leaves_enough_for_the_last_checkpoint():
    world = renting(offer("a", price_per_gb_out=0.1), budget=10)
    job = world.submit()
    world.step()
    world.save(job, uploaded_bytes=5 * GB)
    sent = 0
    while job in world.running():
        send(world, job, sent := sent + GB)
        world.step(20)
    assert 8.5 < pool(world).spent < 9.5 and "budget" in world.job(job).message
    settle(world)
    assert len(world.rented) == 1


@pytest.mark.parametrize(
    ("options", "size", "seconds"),
    [
        ({}, 10**5, 60),
        ({}, 350 * 10**6, 2213),
        ({}, 30 * GB, 3600),
        ({"checkpoint_every": 90}, GB, 0),
    ],
)
def test_the_checkpoint_interval_follows_what_a_checkpoint_costs(options, size, seconds):
    world = renting(offer("a", 1, price_per_gb_out=0.09))
    job = world.submit(**options)
    world.step()
    world.save(job, uploaded_bytes=size)
    (worker,) = world.state.workers.values()
    (assignment,) = world.apply(dispatch.assignments, worker, ()).assignments
    assert assignment.checkpoint_seconds == pytest.approx(seconds, abs=1)
    assert any("costs $" in note for note in world.job(job).notes) == (seconds > 60)


def test_the_interval_is_the_one_with_the_lowest_bill():
    def hourly(seconds):
        return 0.03 * 3600 / seconds + 1.5 * seconds / 3600 / 2 / 6

    best = min(range(60, 3600), key=hourly)
    assert estimates.interval(0.03, 1.5, loss_hours=6) == pytest.approx(best, abs=1)


def test_a_spot_price_that_moves_is_followed_and_one_over_the_limit_ends_the_rental():
    world = renting(offer("a", 1))
    job = world.submit()
    world.step(0)
    ((node, rental),) = world.machines.items()
    for price in (1.5, 2.5):
        world.pass_time(360)
        world.apply(
            events.on_listed, "spot", world.now, [Listed(node, rental.label, False, "", price)]
        )
    assert pool(world).spent == pytest.approx(0.1 + 0.15)
    world.pass_time(2)
    assert "more than the pool's --max-price" in world.job(job).message


def test_five_machines_in_a_row_without_useful_work_stop_the_pool_until_it_is_resumed():
    world = renting(offer("a"), max_nodes=1)
    job = world.submit(params={"n": "1..50"})
    for turn in range(12):
        settle(world)
        if turn == 3:
            world.save(job)
        lose_machines(world)
    world.restart()
    settle(world)
    assert len(world.rented) == 4 + 5 and pool(world).stopped
    assert "`gpuqctl pool resume spot`" in world.job(job).message
    world.apply(events.on_resume, "spot")
    settle(world)
    assert job in world.running() and not pool(world).error


@pytest.mark.parametrize("has_save", [True, False])
def test_samples_beside_a_save_are_no_useful_work_but_results_alone_are(has_save):
    world = renting(offer("a"), max_nodes=1)
    job = world.submit()
    for turn in range(7):
        settle(world)
        if has_save and not turn:
            world.save(job, uploaded_bytes=GB)
        if job in world.running():
            world.save(job, VERDICT_RESULTS)
        lose_machines(world)
    assert (len(world.rented), pool(world).stopped) == ((6, True) if has_save else (7, False))


def test_the_only_machine_of_a_pool_is_replaced_after_a_gpus_error_and_fails_no_job():
    world = renting(offer("bad", 0.2), offer("good"), max_nodes=1)
    job = world.submit()
    settle(world)
    world.end(job, OUTCOME_FAILED, has_gpu_error=True)
    settle(world)
    settle(world)
    assert world.rented == ["bad", "good"] and job in world.running()


def test_a_spent_budget_is_the_reason_and_not_the_failure_of_the_last_create():
    world = renting(offer("a"), budget=1)
    job = world.submit()
    world.apply(events.on_listed, "spot", world.now, [])
    world.apply(events.on_create_failed, world._rent()[1].node, Failure.REFUSED, "no")
    world.apply(events.on_add, settings_of(budget=0.01))
    settle(world)
    assert "too little left of its budget" in world.job(job).message


def test_the_budget_leaves_the_time_for_a_slow_last_checkpoint():
    world = renting(offer("a", 0.5, mbit_out=200), budget=0.3)
    job = world.submit()
    world.step()
    world.save(job, uploaded_bytes=10 * GB)
    while not world.state.jobs[job].stop:
        world.pass_time(10)
    world.pass_time(10 * GB * 8 / 200e6)
    assert job in world.running()


def test_a_group_stays_in_one_zone_and_the_uploads_of_a_job_beside_it_count():
    offers = [offer(zone, price, zone=zone, price_per_gb_out=0.1) for zone, price in ZONES]
    for each in offers:
        each.gpus = 2
    world = renting(*offers, shared_network=True, max_nodes=2)
    world.submit(nodes=2, gpus=1)
    world.apply(events.on_listed, "spot", world.now, [])
    first = world._rent()[1]
    world.offers[1].price = 0.1
    assert world._rent()[1].offer.zone == first.offer.zone

    world = renting(offers[0], shared_network=True)
    world.submit(nodes=2, gpus=1)
    settle(world)
    single = world.submit(gpus=1)
    before = pool(world).spent
    world.save(single, uploaded_bytes=10 * GB)
    assert pool(world).spent - before == pytest.approx(1)


def test_a_pool_that_serves_only_its_class_leaves_other_jobs_alone():
    world = renting(offer("a"), options={"only_by_class": "yes"})
    other = world.submit()
    settle(world)
    assert not world.rented
    world.submit(classes=["spot"])
    settle(world)
    world.end(other + 1)
    assert not world.running() and "only jobs with --class spot" in world.job(other).message


def test_a_machine_whose_gpu_does_not_work_is_given_up_with_the_reason():
    world = renting(offer("a"))
    job = world.submit()
    world.step()
    world.end(job)
    (name,) = world.state.workers
    world.tell(name, unhealthy="CUDA does not work")
    world.submit()
    world.step(40)
    assert "unfit for a job: CUDA does not work" in pool(world).machines[0].message


def test_the_replacement_is_rented_at_the_notice_while_the_job_still_saves():
    world = renting(offer("a"))
    job = world.submit()
    world.step()
    world.tell(world.running()[job], leaving=True)
    assert world._rent() and not world._rent() and job in world.running()


def test_no_replacement_is_rented_if_an_own_worker_is_idle():
    world = renting(offer("a"))
    job = world.submit()
    world.step()
    world.join("desktop")
    world.tell(world.running()[job], leaving=True)
    assert not world._rent()


def give_notice(world):
    for job, name in world.running().items():
        world.tell(name, {job: Ending(outcome=OUTCOME_INTERRUPTED, started=True)}, leaving=True)
    lose_machines(world)


@pytest.mark.parametrize(
    ("lose", "price", "last"),
    [(lose_machines, 0.6, "steady"), (give_notice, 0.6, "steady"), (lose_machines, 2.5, "spot")],
)
def test_a_job_that_has_lost_three_machines_gets_a_steady_one_if_it_can(lose, price, last):
    steady = offer("steady", price, on_demand=True)
    world = renting(offer("spot"), steady, on_demand_after_seconds=3600)
    job = world.submit()
    for _ in range(3):
        settle(world)
        lose(world)
    settle(world)
    assert world.rented == ["spot"] * 3 + [last] and job in world.running()


def test_so_does_one_that_has_waited_but_not_for_its_turn_in_a_full_pool():
    steady = offer("steady", 0.6, on_demand=True)
    world = renting(steady, on_demand_after_seconds=100, max_nodes=1)
    job = world.submit(params={"n": "1..2"})
    world.step(90)
    world.step(20)
    assert not world.rented
    world.step(300)
    world.step()
    world.offers.append(offer("spot"))
    world.save(job)
    lose_machines(world)
    settle(world)
    assert world.rented == ["steady", "spot"]


def test_every_offer_is_tried_before_one_that_was_sold_out_and_the_error_shows():
    world = renting(*(offer(f"{n}", 0.3 + n / 100) for n in range(30)))
    world.submit()
    world.apply(events.on_listed, "spot", world.now, [])
    tried = []
    while len(tried) < 31:
        if chosen := world._rent():
            tried.append(int(chosen[1].offer.id))
            world.apply(events.on_create_failed, chosen[1].node, Failure.NO_CAPACITY, "sold out")
        world.pass_time(5)
    assert tried == [*range(30), 0] and "sold out" in pool(world).error


def test_the_keys_of_another_account_forget_no_machine():
    world = renting(offer("a"), idle_seconds=1)
    world.account = "ours"
    job = world.submit()
    settle(world)
    world.end(job)
    world.submit(vram="20G", after_any=job)
    world.silent.update(world.state.workers)
    for _ in range(40):
        world.apply(events.on_listed, "spot", world.now, [], "another")
        world.pass_time(15)
        assert not (world._rent() or views.to_destroy(world.state, "spot"))
    assert len(pool(world).machines) == 1 and "keys have changed" in pool(world).error
    world.account = "ours, with a new key"
    settle(world)
    assert world.rented == ["a", "a"] and len(world.machines) == 1


def test_nor_do_keys_that_gpuq_cannot_see():
    world = renting(offer("a"), idle_seconds=1)
    job = world.submit()
    settle(world)
    for turn in range(20):
        world.pass_time(15)
        world.apply(events.on_listed, "spot", world.now, [], "the same digest")
        if turn == 10:
            world.end(job)
    assert not views.to_destroy(world.state, "spot") and "keys have changed" in pool(world).error
    settle(world)
    assert not (world.machines or pool(world).machines)


def test_a_machine_that_goes_during_its_providers_outage_is_no_sign_of_other_keys():
    world = renting(offer("a"))
    job = world.submit()
    settle(world)
    world.pass_time(300)
    lose_machines(world)
    settle(world)
    assert len(world.rented) == 2 and job in world.running()


def test_a_restored_cluster_shows_the_machines_that_its_backup_lacks():
    world = renting(offer("a"))
    cluster = world.stored[Table.CLUSTER, ""]
    cluster.earlier_ids.append(cluster.id)
    cluster.id, cluster.restored_last_job_id = "new", 0
    del world.stored[Table.POOLS, "spot"]
    world.restart()
    world.apply(events.on_add, settings_of())
    found = [
        Listed("7", "gpuq-cluster-later-0a0b0c0d", False),
        Listed("8", "gpuq-other-spot-1", False),
    ]
    world.apply(events.on_listed, "spot", world.now, found)
    assert [each.id for each in pool(world).machines] == ["7"]
    assert "1 machine that the backup lacks" in pool(world).error
    assert not views.to_destroy(world.state, "spot")


def test_a_pool_keeps_its_budget_unless_it_is_given_another():
    world = Renting(budget=5)
    for given, kept in ((0, 5), (7, 7), (math.inf, 0)):
        assert world.apply(events.on_add, settings_of(budget=given)).spec.budget == kept


def test_only_a_rented_machine_has_an_idle_limit_by_default():
    world = renting(offer("a"))
    world.join("desktop")
    world.submit(params={"n": "1..2"})
    world.step()
    told = [world.apply(dispatch.assignments, each, ()) for each in world.state.workers.values()]
    specs = [each.assignments[0].launch.spec for each in told]
    limits = [(each.idle_limit_seconds, each.silence_limit_seconds) for each in specs]
    assert limits == [(0, 0), (3600, 24 * 3600)]
