"""What a first rental meets at each provider, and whether its bill is true."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from gpuq_coordinator.pools.providers import completed, provider_of
from gpuq_coordinator.pools.providers.base import ProviderError
from gpuq_coordinator.pools.rules.market import Failure, Wish
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.v1.pool_pb2 import PoolSpec
from tests.rig import until
from tests.rig.gpus import H100, Gpus
from tests.rig.providers import uplink
from tests.rig.providers.cloud import Machine
from tests.rig.providers.ec2 import error
from tests.rig.providers.vast import OLD_DRIVER


@pytest.fixture
def provider(monkeypatch):
    def make(cloud, store="", options=None, **settings):
        for name, value in cloud.variables.items():
            monkeypatch.setenv(name, value)
        own = {
            "provider": cloud.pool["provider"],
            "options": cloud.pool.get("options", {}) | (options or {}),
        }
        spec = PoolSpec(name="spot", max_nodes=1, max_price=2, **own, **settings)
        return provider_of(completed(spec, store))

    return make


def refusal(call):
    with pytest.raises(ProviderError) as refused:
        asyncio.run(call)
    return refused.value


def test_vast_is_asked_only_for_what_can_run_and_for_memory_as_the_scheduler_counts_it(
    provider, vast
):
    def found(**wish):
        return {int(each.id) for each in asyncio.run(provider(vast).offers([Wish(**wish)]))}

    assert found() == found(vram=24 * GIB) == {*range(1, 41), 99, 107}
    assert found(vram=80 * GIB) == {99} and not found(ram=128 * GIB)


def test_vasts_answers_are_read_as_its_documents_give_them(provider, vast):
    client = provider(vast)
    asyncio.run(client.destroy("424242"))
    vast.faults["destroy"].append((404, b'{"success": false, "error": "auth_error"}'))
    assert "refused the key" in str(refusal(client.destroy("424242")))
    offer = asyncio.run(client.offers([Wish()]))[0]
    assert refusal(client.create(offer, "label", "x" * 5000)).failure is Failure.REFUSED


def test_many_machines_are_destroyed_within_vasts_rate_limit(provider, vast):
    vast.thresholds = {"destroy": 0.2}
    ids = [str(number) for number in range(5000, 5020)]
    for number in ids:
        vast.add(Machine(number, "label", script="unknown"), "never joins")
    assert asyncio.run(provider(vast).destroy_all(ids[:15])) == {} and vast.requests["destroy"] == 1
    assert asyncio.run(provider(vast).destroy_all(ids[14:])) == {}
    assert not vast.billed and vast.too_frequent <= 2


def test_ec2_refuses_a_wrong_disk_subnet_quota_role_region_or_image(provider, ec2, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    asyncio.run(provider(ec2).check())
    assert ec2.requests["dry run"] == 1 and not ec2.rentals

    def why(**settings):
        return str(refusal(provider(ec2, **settings).check()))

    vpc = ec2.api.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.api.create_subnet(VpcId=vpc, CidrBlock="10.9.0.0/24")["Subnet"]["SubnetId"]
    assert "get no public address" in why(options={"subnet": subnet})
    assert "give --option subnet= the id" in why(options={"subnet": "subnet-0123"})
    assert "give --disk" in why(disk_bytes=2 * GIB)
    assert "give --image" in why(image="ami-00000000")
    assert "write it like us-east-1" in why(options={"region": "us-east1"})
    ec2.faults["dry run"].append(error("AuthFailure.ServiceLinkedRoleCreationNotPermitted"))
    assert "create-service-linked-role" in why()
    ec2.quota = 0
    assert "Service Quotas (L-3819A6DF)" in why()


def test_ec2s_traffic_is_free_only_to_s3_in_its_own_region(provider, ec2):
    def price(store):
        return asyncio.run(provider(ec2, store).offers([]))[0].price_per_gb_out

    regions = ("us-east-1", "eu-west-1")
    assert [price(f"https://s3.{each}.amazonaws.com") for each in regions] == [0, 0.09]


def test_a_machine_that_cannot_start_is_given_up_at_once_with_its_reason_and_last_lines(rent, vast):
    rig = rent(vast, options={"cuda": "12"})
    assert rig.wait(rig.sh("true")).state == "COMPLETED"
    failed = rig.client.nodes(departed=True)[0]
    assert vast.rentals[0].ask["id"] == 102 and OLD_DRIVER in failed.message
    assert "sleep 2" in failed.last_lines and "gpuq1_..." in failed.last_lines
    user = rig.client_for(rig.client.create_token("ann", "user"))
    assert not user.nodes(departed=True)[0].last_lines


def test_the_first_try_outlasts_a_machine_without_a_driver_and_prints_the_cost(make_rig, vast):
    rig = make_rig(coordinators={"coordinator": vast.variables})
    gpus = Gpus(rig.folder / "gpus", H100)
    (releases := rig.folder / "releases").mkdir()

    def env_of(machine):
        (home := vast.folder / machine.id).mkdir(parents=True)
        (home / "releases").symlink_to(releases)
        return gpus.env if len(vast.rentals) > 1 else {"CUDA_VISIBLE_DEVICES": ""}

    vast.script_env = env_of
    said = rig.ctl("pool", "try", "--provider", "vast", "--max-price", "0.5", "--no-torch").stdout
    assert "CUDA works, and its index is this card" in said and "step 6: loss" in said
    assert "it could not start gpuq" in said and "released 2 machines for $0.0" in said
    assert "The try has worked" in said and rig.outcomes(1) == ["INTERRUPTED", "COMPLETED"]
    assert not (vast.billed or rig.client.pools())


def test_a_try_leaves_no_pool_if_it_can_afford_nothing_or_its_terminal_closes(make_rig, vast):
    rig = make_rig(coordinators={"coordinator": vast.variables})
    flags = ("pool", "try", "--provider", "vast", "--no-torch", "--max-price")
    assert "raise that" in rig.ctl(*flags, "0.01", expect=1).stderr and not rig.client.pools()
    vast.faults["create"].append("never joins")
    trying = subprocess.Popen([sys.executable, "-m", "gpuq_cli", *flags, "0.5"], env=rig.env)
    until(lambda: vast.billed)
    trying.send_signal(signal.SIGHUP)
    trying.wait(60)
    assert not (vast.billed or rig.client.pools()) and rig.job(1).state == "CANCELLED"


@pytest.mark.skipif(not uplink.IS_POSSIBLE, reason="makes network namespaces")
def test_the_count_is_the_providers_bill_for_the_bytes_on_the_machines_link(rent, vast):
    vast.asks = [vast.asks[0] | {"inet_up_cost": 10, "inet_down_cost": 5}]
    rig = rent(vast)
    vast.store_port = rig.config.store_port
    (data := rig.folder / "data").write_bytes(os.urandom(10**7))
    job = rig.wait(rig.sh("head -c 30000000 /dev/urandom > model.pt", inputs={"data": data}))
    until(lambda: not rig.pool().machines)
    (machine,), (row, *_) = vast.rentals, rig.client.usage()
    assert 0.35 < machine.cost == pytest.approx(rig.pool().spent, rel=0.02)
    assert [job.attempts[0].cost, row.cost] == pytest.approx([machine.cost] * 2, rel=0.05)
    assert "for traffic" in rig.ctl("status", job.id).stdout
