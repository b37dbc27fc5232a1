"""What pools rent, what they refuse, and what they tell."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from gpuq_sdk.errors import GpuqError, PermissionDeniedError, StateError
from tests.integration.worker.attempt.test_unstored import leave_unstored
from tests.rig import until
from tests.rig.gpus import H100, Gpus
from tests.rig.providers.vast import KEY
from tests.rig.rig import BIN

EXAMPLES = Path(__file__).parents[4] / "examples"
LIMITS = ["--max-nodes", 1, "--max-price", 2]


def test_a_vast_machine_runs_its_script_takes_a_gpu_job_and_can_release_itself(rent, vast):
    rig = rent(vast, idle=600, max_price=1)
    gpus = Gpus(rig.folder / "gpus", H100)
    vast.script_env = lambda machine: gpus.env
    job = rig.sh("env", gpus=1, classes=["h100"])
    until(lambda: "no offer under $1.00 a GPU-hour; the cheapest is $1.4" in rig.job(job).message)
    rig.client.add_pool("spot", **rig.settings | {"max_price": 1.5})
    until(lambda: "pool spot is renting 1 x H100 SXM at $1.4" in rig.job(job).message)
    assert rig.wait(job).state == "COMPLETED"
    ((machine,), (worker,)) = vast.rentals, rig.client.workers()
    assert worker.classes == ["h100", "spot", "x86_64"] and 1.43 < worker.price <= 1.5
    assert KEY not in machine.script + rig.output(job) and "gpuq1_" not in rig.output(job)
    rig.client.backup(rig.folder / "backup")
    assert KEY.encode() not in (rig.folder / "backup").read_bytes()

    # Once its token is refused, the machine ends its own bill, with the key of its container.
    vast.faults["list"].extend(["error"] * 1000)
    rig.client.revoke_token(worker.node)
    until(lambda: not vast.billed)
    vast.faults["list"].clear()


def test_an_ec2_instance_is_a_tagged_one_time_spot_instance_that_ends_with_its_shutdown(rent, ec2):
    rig = rent(ec2)
    assert {(o.gpu_model, o.gpus) for o in rig.client.offers("spot")} == {("A10G", 1)}
    rig.wait(rig.sh("true"))
    (request,), (machine,) = ec2.creates, ec2.rentals
    assert request["ClientToken"] == machine.label and len(machine.label) <= 64
    assert request["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "one-time"
    assert request["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert request["BlockDeviceMapping.1.Ebs.DeleteOnTermination"] == "true"
    assert "InstanceMarketOptions.SpotOptions.MaxPrice" not in request
    assert "--on-exit=poweroff" in machine.script and "--spot-notice=http" in machine.script


def test_on_demand_instances_are_counted_at_the_prices_given(rent, ec2):
    options = {"region": "us-east-1", "prices": "g5.xlarge=1.006"}
    rig = rent(ec2, on_demand=True, options=options)
    rig.wait(rig.sh("true"))
    assert not any("Market" in name for name in ec2.creates[0])
    assert all(1.006 < offer.price < 1.2 for offer in rig.client.offers("spot"))


def test_a_pool_that_could_not_work_is_refused_before_anything_is_rented(make_rig, cloud):
    rig = make_rig(coordinators={"coordinator": cloud.variables})
    rig.sh("true")
    today, options = rig.parts["coordinator"], cloud.pool.get("options", {})
    key = next(name for name in cloud.variables if name.endswith(("API_KEY", "ACCESS_KEY")))

    def refusal(**settings):
        with pytest.raises(GpuqError) as refused:
            rig.client.add_pool(
                "spot", **{"max_nodes": 1, "max_price": 2, **cloud.pool, **settings}
            )
        return str(refused.value)

    def restart(**variables):
        rig.kill("coordinator")
        rig.start(type(today)(today.name, today.command, today.env | variables))

    assert "offers no h1000; give --gpu a model that it has, such as " in refusal(gpu=["H1000"])
    assert "has no option 'regoin'" in refusal(options=options | {"regoin": "x"})
    assert "must be a number" in refusal(options=options | {"mbit": "nan"})
    assert "the providers are vast, ec2" in refusal(provider="vats")
    assert "not a valid provider name" in refusal(provider="../sh")
    restart(**{key: "not-the-right-key"})
    assert "not-the-right-key" not in (why := refusal()) and ("key" in why or "AuthFailure" in why)
    restart(**{key: ""})
    assert f"{key}" in refusal()
    restart(GPUQ_ADVERTISE=f"127.0.0.2:{rig.config.port}")
    assert "the coordinator does not answer at 127.0.0.2" in refusal()
    restart(GPUQ_WEB_LISTEN="off")
    assert "--web-listen" in refusal()
    assert not rig.client.pools() and not cloud.requests["create"]


def test_users_see_pools_but_neither_manage_them_nor_read_their_options(rent, vast):
    rig = rent(vast, options={"traffic": "1.25"})
    user = rig.client_for(rig.client.create_token("ann", "user"))
    assert [pool.name for pool in user.pools()] == ["spot"]
    with pytest.raises(PermissionDeniedError):
        user.remove_pool("spot")
    assert json.loads(rig.curl("/page/pools").body)[0]["max_nodes"] == 1


def test_lowering_a_limit_works_while_the_provider_is_down_and_moves_the_job(rent, vast):
    rig = rent(vast, max_nodes=2)
    jobs = [rig.sh(rig.gate()) for _ in range(3)]
    until(lambda: rig.client.cluster().running_jobs == 2)
    assert "pool spot has its limit of 2 machines" in rig.job(jobs[2]).message
    with pytest.raises(StateError, match="has machines, so its provider and options must stay"):
        rig.client.add_pool("spot", **rig.settings, options={"hours": "2"})
    vast.usual_fault = {"list": "error", "offers": "error"}.get
    rig.client.add_pool("spot", **rig.settings | {"max_nodes": 1})
    until(lambda: len(vast.billed) == 1)
    vast.usual_fault = {}.get
    rig.flag("go").touch()
    assert [rig.wait(job).state for job in jobs] == ["COMPLETED"] * 3


def test_a_provider_program_gets_options_as_data_and_its_machines_join(make_rig, archive, tmp_path):
    rig = make_rig(coordinators={"coordinator": {"PATH": f"{EXAMPLES}:{os.environ['PATH']}"}})
    folder, add = tmp_path / "it's $(touch x); a=b", ["pool", "add", "Home", "--provider", "local"]
    assert "give --option folder=PATH" in rig.ctl(*add, *LIMITS, expect=1).stderr
    assert "KEY=VALUE" in rig.ctl(*add, *LIMITS, "--option", "folder", expect=2).stderr
    try:
        said = rig.ctl(*add, *LIMITS, "--option", f"folder={folder}").stderr
        assert "on loopback" in said and "--option on_exit=" in said
        assert rig.ctl("pool", "offers", "home", "-q").stdout == "small\n"
        job = rig.sh(f"env; {rig.gate()}")
        until(lambda: "PATH=" in rig.output(job), 90)
        assert rig.servers.cluster.secret("store") not in rig.output(job)
        assert "pool home: 1 of 1 machine, $0.25/h" in rig.ctl("status").stdout
        rig.ctl("pool", "rm", "home")
        assert rig.json("pool", "list")[0]["machines"][0]["state"] == "DRAINING"
        command = [BIN / "gpuqctl", "pool", "rm", "home", "--wait"]
        with subprocess.Popen(command, env=rig.env, stderr=subprocess.PIPE, text=True) as waiting:
            said = waiting.stderr.readline()
            rig.flag("go").touch()
            assert waiting.wait(90) == 0 and "1 draining" in said
    finally:
        for label in folder.glob("*/label"):
            request = json.dumps({"options": {"folder": str(folder)}, "id": label.parent.name})
            subprocess.run([EXAMPLES / "gpuq-provider-local", "destroy"], input=request.encode())
    assert rig.outcomes(job) == ["COMPLETED"] and not rig.client.workers()
    (node,) = rig.json("node", "list", "--departed")
    assert node["pool"] == "home" and node["cost"] > 0


def test_a_providers_own_words_stay_data_in_the_start_script(rent, vast):
    vast.asks = [vast.asks[0] | {"gpu_name": "x'; touch pwned; echo '\n$(id)"}]
    rig = rent(vast)
    rig.wait(rig.sh("true"))
    (line,) = (each for each in vast.rentals[0].script.splitlines() if each.startswith("until"))
    assert "--class=spot,xtouchpwnedechoid" in shlex.split(line)


def test_a_machine_with_unstored_files_is_released_only_once_they_have_been_fetched(vast, rent):
    rig = rent(vast)
    job = leave_unstored(rig)
    time.sleep(4)  # Four times its idle limit.
    assert vast.billed and rig.files(job) == {"runs/model0.json": "1.0\n"}
    until(lambda: not vast.billed)
