"""Each known way to leak a machine, on both providers. The fixture `rent` checks that none is left."""

from contextlib import closing

import pytest

from tests.rig import Link, until
from tests.rig.providers.cloud import Machine

pytestmark = pytest.mark.faults


def completes_and_releases(rig, cloud, job):
    assert rig.wait(job).state == "COMPLETED"
    until(lambda: not cloud.billed and not rig.pool().machines)


@pytest.mark.parametrize("fault", ["error after", "drop after", "unlisted"])
def test_a_create_that_worked_is_never_sent_again(rent, cloud, fault):
    rig, cloud.page_size = rent(cloud, max_nodes=2), 1
    cloud.faults["create"].append(fault)
    completes_and_releases(rig, cloud, rig.sh("true"))
    assert cloud.requests["create"] == 1 and rig.pool().spent > 0


def test_a_crash_between_the_create_and_its_record_loses_no_machine(rent, cloud):
    rig = rent(cloud, max_nodes=2)
    cloud.faults["create"].append("hang after")
    rig.client.submit(["true"], classes=["spot"])
    until(lambda: cloud.rentals)
    rig.kill("coordinator")
    rig.start("coordinator")
    completes_and_releases(rig, cloud, 1)
    assert len(cloud.rentals) == 1


def test_a_machine_that_appears_after_its_create_was_given_up_is_destroyed(rent, cloud):
    rig = rent(cloud, join_timeout=2)
    cloud.faults["create"].append("hang before")
    job = rig.sh("true")
    until(lambda: "no answer came" in (rig.pool().error or ""))
    rig.client.cancel(job)
    until(lambda: not rig.pool().machines)
    cloud.go_on.set()
    until(lambda: cloud.rentals and not cloud.billed)


def test_a_job_that_is_cancelled_during_the_launch_leaves_no_machine(rent, cloud):
    rig = rent(cloud)
    cloud.faults["create"].append("hang before")
    job = rig.sh("true")
    until(lambda: cloud.requests["create"])
    rig.client.cancel(job)
    until(lambda: rig.pool().machines[0].state == "RELEASING")
    cloud.go_on.set()
    until(lambda: cloud.rentals and not cloud.billed and not rig.pool().machines)


def test_a_failing_delete_is_shown_everywhere_and_retried_until_it_works(rent, cloud):
    rig = rent(cloud)
    cloud.usual_fault = {"destroy": "error"}.get
    rig.wait(rig.sh("true"))
    until(lambda: "may still cost money" in (rig.pool().error or ""))
    for command, code in (("status", 0), ("doctor", 1), ("pool list", 0)):
        assert "could not destroy" in rig.ctl(*command.split(), expect=code).stdout
    assert b'gpuq_pool_failing{pool="spot"} 1.0' in rig.curl("/metrics").body
    job = rig.sh("true")
    assert "could not destroy" in rig.job(job).message and len(cloud.rentals) == 1
    cloud.usual_fault = {}.get
    completes_and_releases(rig, cloud, job)
    assert rig.pool().error is None


def test_a_failed_page_of_the_list_is_not_taken_for_an_empty_one(rent, cloud):
    rig, cloud.page_size = rent(cloud), 1
    job = rig.sh(rig.gate())
    until(lambda: rig.job(job).state == "RUNNING")
    (machine,), pages = cloud.rentals, iter(range(10**6))
    cloud.usual_fault = lambda call: "error" if call == "list" and next(pages) % 2 else None
    rig.kill("coordinator")  # A new leader lists at once, and has not heard from the worker.
    rig.start("coordinator")
    until(lambda: cloud.injected["list: error"] >= 2)
    until(lambda: "could not list" in (rig.pool().error or ""))
    assert cloud.billed == [machine]
    cloud.usual_fault = {}.get
    rig.flag("go").touch()
    completes_and_releases(rig, cloud, job)
    assert rig.outcomes(job) == ["COMPLETED"]


def test_a_stopped_machine_is_replaced_at_once_and_cannot_come_back(rent, cloud):
    rig = rent(cloud, max_nodes=2)
    job = rig.sh(f"echo $GPUQ_WORKER; {rig.gate()}", lost_after=300)
    until(lambda: rig.output(job))
    cloud.usual_fault = {"destroy": "error"}.get
    cloud.stop(first := cloud.rentals[0])
    until(lambda: rig.job(job).attempt == 2)
    cloud.boot(first)
    assert cloud.exit_code(first.id) == 1 and "token" in cloud.log(first.id)
    cloud.usual_fault = {}.get
    rig.flag("go").touch()
    completes_and_releases(rig, cloud, job)
    assert any("has stopped it" in node.message for node in rig.client.nodes(departed=True))


@pytest.mark.parametrize("fault", ["never joins", "stopped"])
def test_a_machine_that_does_not_start_is_destroyed_and_another_host_is_tried(rent, cloud, fault):
    rig = rent(cloud, join_timeout=10)
    cloud.faults["create"].append(fault)
    completes_and_releases(rig, cloud, rig.sh("true"))
    first, second = cloud.creates[:2]
    assert any(first.get(key) != second.get(key) for key in ("price", "Placement.AvailabilityZone"))


def test_keys_that_stop_working_and_a_rate_limit_only_delay_the_pool(rent, cloud):
    rig = rent(cloud)
    cloud.usual_fault = lambda call: "bad keys"
    job = rig.sh("true")
    until(lambda: "pool spot could not" in rig.job(job).message)
    for call in ("offers", "create", "list", "destroy"):
        cloud.faults[call].append("429")
    cloud.usual_fault = {}.get
    completes_and_releases(rig, cloud, job)
    assert len(cloud.rentals) == 1


def test_a_second_machine_with_a_rentals_label_and_one_with_no_rental_are_destroyed(rent, vast):
    rig = rent(vast, max_nodes=3)
    job = rig.sh(rig.gate())
    until(lambda: rig.job(job).state == "RUNNING")
    (own,) = vast.rentals
    for number, label in (("5000", own.label), ("5001", own.label[:-8] + "00000000")):
        vast.add(Machine(number, label, script="unknown"), "never joins")
    until(lambda: vast.billed == [own])
    rig.flag("go").touch()
    assert rig.wait(job).attempt == 1


def test_a_deposed_leader_does_not_destroy_what_its_successor_has_rented(
    rent, vast, servers, stack
):
    links = {name: stack.enter_context(closing(Link())) for name in "ab"}
    etcd = {name: {"GPUQ_ETCD": link.to(servers.config.etcd_port)} for name, link in links.items()}
    verbose = {name: each | {"GPUQ_LOG_DEBUG": "1"} for name, each in etcd.items()}
    rig = rent(vast, coordinators=verbose, max_nodes=2)
    old = rig.leader()
    vast.faults["list"].append("hang before")
    until(lambda: not vast.faults["list"])
    links[old].cut()
    until(lambda: rig.leader() != old)
    job = rig.sh(rig.gate())
    until(lambda: rig.job(job).state == "RUNNING", 90)
    vast.go_on.set()  # The old leader's list now has a machine that it has never heard of.
    until(lambda: "is dropped" in rig.log(old) or vast.requests["destroy"])
    assert len(vast.billed) == 1 and not vast.requests["destroy"]
    rig.flag("go").touch()
