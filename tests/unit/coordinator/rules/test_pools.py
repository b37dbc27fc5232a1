"""What the rules rent, and when they release it, with a provider that does as it is told."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuq_coordinator.pools.providers import completed
from gpuq_coordinator.pools.rules import events, pool_specs, views
from gpuq_coordinator.pools.rules.market import Listed
from gpuq_coordinator.pools.rules.supplier import state_with_pools
from gpuq_coordinator.rules.events import admin, workers
from gpuq_coordinator.rules.lifecycle.nodes import DEPART_AFTER_SECONDS
from gpuq_coordinator.rules.model.records import Table
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.v1.fleet_service_pb2 import SetDrainRequest
from gpuq_sdk.v1.job_pb2 import OUTCOME_FAILED, OUTCOME_INTERRUPTED
from gpuq_sdk.v1.pool_pb2 import RENTAL_STATE_RELEASING, Offer, PoolSpec
from tests.unit.coordinator.rules.world import World, info

OFFERS = [
    Offer(id="4090", gpu_model="RTX 4090", gpus=1, vram_bytes=24 * GIB, price=0.3),
    Offer(id="4x4090", gpu_model="RTX 4090", gpus=4, vram_bytes=24 * GIB, price=1.0),
    Offer(id="h100", gpu_model="H100 SXM", gpus=1, vram_bytes=80 * GIB, price=1.49),
]


def settings_of(**given):
    spec = PoolSpec(**{"name": "spot", "provider": "p", "max_nodes": 9, "max_price": 2, **given})
    return completed(spec)


class Renting(World):
    new_state = staticmethod(state_with_pools)

    def __init__(self, **limits):
        super().__init__()
        self.machines, self.rented, self.bill, self._suffixes = {}, [], 0, itertools.count()
        self.offers, self.account = OFFERS, ""
        self.apply(events.on_add, settings_of(**limits))

    def committed(self, changes):
        state = self.state
        assert state.markets.keys() == state.pools.keys()
        for node, rental in state.rentals.items():
            assert rental.pool in state.pools
            if rental.state == RENTAL_STATE_RELEASING:
                assert node not in state.tokens and node not in state.workers.nodes

    def step(self, seconds=2, join=True):
        """Does what the renter would, lets the new machines join, and stops the jobs that must move."""
        for machine_id in views.to_destroy(self.state, "spot"):
            self.machines.pop(machine_id, None)
            self.apply(events.on_destroyed, "spot", machine_id)
        listed = [Listed(node, rental.label, False) for node, rental in self.machines.items()]
        self.apply(events.on_listed, "spot", self.now, listed, self.account)
        while chosen := self._rent():
            rental = self.machines[chosen[1].node] = chosen[1]
            self.rented.append(rental.offer.id)
            self.apply(events.on_created, rental.node, rental.node)
            for index in range(rental.offer.gpus * join):
                name, classes = (
                    f"{rental.node}-gpu{index}",
                    pool_specs.classes_of(chosen[0], rental.offer),
                )
                self._infos[name] = info(
                    name,
                    rental.node,
                    rental.offer.vram_bytes / GIB,
                    classes,
                    network=pool_specs.network_of(chosen[0], rental.offer),
                )
                self._infos[name].gpu.cuda_version = rental.offer.cuda_version
                self.apply(workers.on_hello, rental.node, self.hello(name))
        for job_id in self.running():
            if self.state.jobs[job_id].stop:
                self.end(job_id, OUTCOME_INTERRUPTED)
        self.bill += seconds * sum(each.offer.price for each in self.machines.values()) / 3600
        self.pass_time(seconds)

    def _rent(self):
        for spec, wishes in self.apply(views.searches_due) or ():
            self.apply(events.on_offers, spec, wishes, self.offers)
        suffix = f"{next(self._suffixes):08x}"
        return self.apply(events.on_rent, suffix, suffix.encode())


@pytest.mark.parametrize(
    ("options", "rented"),
    [
        ({}, ["4090"]),
        ({"params": {"n": "1..5"}}, ["4x4090", "4090"]),
        ({"gpus": 2}, ["4x4090"]),
        ({"vram": "40G"}, ["h100"]),
        ({"classes": ["h100"]}, ["h100"]),
        ({"params": {"n": "1..8"}, "max_parallel": 2}, ["4090", "4090"]),
        ({"classes": ["someone-elses"]}, []),
        ({"worker": "my-desktop"}, []),
    ],
)
def test_the_cheapest_machines_for_the_waiting_jobs_are_rented_once(options, rented):
    world = Renting()
    world.submit(**options)
    for _ in range(3):
        world.step(join=False)
    assert world.rented == rented


def test_nothing_is_rented_for_a_job_that_an_own_worker_takes_or_that_waits_for_another():
    world = Renting()
    world.join("desktop")
    world.submit(after=world.submit())
    world.step()
    assert not world.rented


def test_a_waiting_job_says_what_its_pool_is_doing():
    world = Renting(max_price=1, max_nodes=1)
    dear, huge = world.submit(vram="40G"), world.submit(vram="200G")
    world.step(join=False)
    assert world.job(dear).message.startswith("pool spot has no offer under $1.00 a GPU-hour; the")
    assert world.job(huge).message.startswith("pool spot has no offer that fits")
    small = world.submit()
    world.step(join=False)
    assert world.job(small).message.startswith("pool spot is renting 1 x RTX 4090 at $0.30/h")
    assert world.job(dear).message.startswith("pool spot has its limit of 1 machine")


def test_a_machine_is_released_after_its_idle_time_and_leaves_only_its_history():
    world = Renting(idle_seconds=60)
    job = world.submit()
    world.step(300)
    world.end(job)
    world.step(58)
    world.step(3)
    assert world.machines
    world.step()
    assert not (world.machines or world.state.workers or world.state.rentals or world.state.tokens)
    (node,) = (record for (table, _), record in world.stored.items() if table is Table.NODES)
    assert node.cost == pytest.approx(world.bill) and "idle" in node.message


@pytest.mark.faults
@settings(max_examples=15)
@given(st.floats(0.05, 0.6), st.integers(1, 9), st.sets(st.integers(0, 100), max_size=4))
def test_the_budget_is_never_passed_whenever_the_leader_changes(budget, jobs, restarts):
    world = Renting(budget=budget)
    world.submit(params={"n": f"1..{jobs}"})
    for turn in itertools.count():
        if turn in restarts:
            world.restart()
            for name, worker in list(world.state.workers.items()):
                world.apply(workers.on_hello, worker.node, world.hello(name))
        world.step(30)
        if not world.machines:
            break
    assert world.bill <= budget and world.bill <= world.state.pools["spot"].spent + 1e-9
    assert budget - world.bill < OFFERS[0].price / 6 and "budget" in world.job(1).message


def test_a_pool_stops_renting_for_a_job_that_its_machines_keep_turning_out_not_to_fit():
    world = Renting(idle_seconds=10)
    job = world.submit(disk="150G")
    for _ in range(60):
        world.step(10)
    assert len(world.rented) == 3 and not world.machines
    assert "has stopped renting for it" in world.job(job).message


def test_a_machine_that_needs_a_moment_to_become_ready_outlasts_a_short_idle_time():
    world = Renting(idle_seconds=1)
    job = world.submit(disk="150G")
    for _ in range(10):
        world.step()
    assert len(world.rented) == 1 and world.machines and not world.job(job).attempts


def test_a_faulty_gpu_on_a_busy_machine_does_not_count_as_free():
    world = Renting()
    world.submit(params={"n": "1..4"})
    world.step()
    name = world.running()[4]
    world.end(4)
    world.tell(name, unhealthy="ECC errors")
    world.submit()
    world.step()
    assert world.rented == ["4x4090", "4090"]


def test_a_restored_cluster_rents_and_destroys_nothing_since_the_original_may_still_run():
    world = Renting(idle_seconds=1)
    job = world.submit()
    world.step()
    world.end(job)
    world.stored[Table.CLUSTER, ""].restored_last_job_id = job
    world.restart()
    waiting = world.submit(vram="40G")
    for _ in range(3):
        world.step(30)
    assert len(world.machines) == 1 and world.rented == ["4090"]
    assert "on hold until `gpuqctl adopt-store`" in world.job(waiting).message


def test_a_node_that_stays_lost_departs_but_one_with_a_pinned_job_does_not():
    world = World()
    for name in ("gone", "wanted"):
        world.join(name)
        world.apply(admin.on_set_drain, SetDrainRequest(target=name, drained=True))
        world.silent.add(name)
    world.submit(worker="wanted")
    world.join("here")
    world.pass_time(DEPART_AFTER_SECONDS - 60)
    assert len(world.state.workers) == 3
    world.pass_time(180)
    assert sorted(world.state.workers) == ["here", "wanted"]
    world.restart()
    world.join("gone")
    assert world.state.workers["gone"].drained


@pytest.mark.parametrize(("options", "is_kept"), [({}, False), ({"keep_failed": "10m"}, True)])
def test_a_machine_stays_for_a_failed_jobs_folder_only_if_the_user_asked(options, is_kept):
    world = Renting(idle_seconds=20)
    job = world.submit(**options)
    world.step()
    world.end(job, OUTCOME_FAILED)
    assert world.job(job).kept_until
    for _ in range(3):
        world.step(60)
    assert bool(world.machines) == is_kept
    for _ in range(4):
        world.step(200)
    assert not (world.machines or world.job(job).kept_until)


@pytest.mark.parametrize(
    ("provider", "image", "rents"),
    [("vast", "python:3.12", True), ("vast", "python:3.13", False), ("ec2", "python:3.13", True)],
)
def test_a_machine_that_is_a_container_is_rented_only_for_its_own_image(provider, image, rents):
    world = Renting(provider=provider, image="docker.io/library/python:3.12")
    world.submit(image=image)
    world.step(join=False)
    assert bool(world.rented) == rents


@pytest.mark.parametrize(
    ("pool", "options", "goes"),
    [
        ({}, {"secrets": {"A": "dummy-secret"}}, False),
        ({}, {"env": {"HF_TOKEN": "dummy"}}, False),
        ({}, {"env": {"INDEX": "https://me:dummy@example.org"}}, False),
        ({}, {"setup": "git clone https://me:dummy@example.org/code"}, False),
        ({}, {"setup": "git clone ssh://git@example.org/code"}, True),
        ({}, {"env": {"SEED": "1"}}, True),
        ({}, {"secrets": {"A": "dummy-secret"}, "classes": ["spot"]}, True),
        ({"trusted": True}, {"secrets": {"A": "dummy-secret"}}, True),
        ({"provider": "ec2"}, {"secrets": {"A": "dummy-secret"}}, True),
        ({"provider": "ec2", "trusted": False}, {"secrets": {"A": "dummy-secret"}}, False),
    ],
)
def test_a_job_with_secrets_goes_to_a_strangers_host_only_by_choice(pool, options, goes):
    world = Renting(**pool)
    job = world.submit(**options)
    world.step()
    assert bool(world.rented) == (job in world.running()) == goes
    assert goes or "--class spot" in world.job(job).message


def test_it_takes_no_idle_machine_of_such_a_pool_either_until_that_is_trusted():
    world = Renting()
    first = world.submit()
    world.step()
    job = world.submit(secrets={"A": "dummy-secret"})
    world.end(first)
    world.restart()
    (name,) = world.state.workers
    world.apply(workers.on_hello, world.state.workers[name].node, world.hello(name))
    world.step()
    assert not world.running() and world.job(job).message.count("--class spot") == 1
    assert not world.state.workers[name].next_job
    world.apply(events.on_add, settings_of(trusted=True))
    assert job in world.running()
