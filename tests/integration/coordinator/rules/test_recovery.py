"""Failures that need real links, disks and clients. tests/sim/test_recovery.py has the others."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuq_sdk import Jobs
from tests.rig import background, until

TTL = 4

COUNTER = """
import os, pathlib, sys, time
state, attempt = pathlib.Path("output/step.pt"), os.environ["GPUQ_ATTEMPT"]
step = int(state.read_text().split()[0]) if state.exists() else 0
print("from", step)
print(os.getpid(), file=open(f"{sys.argv[1]}{attempt}", "w"), flush=True)
while not os.path.exists(f"{sys.argv[2]}{attempt}"):
    step += 1
    state.write_text(f"{step} by attempt {attempt}")
    time.sleep(0.4)
"""


def start_counter(rig, **options):
    command = ["python", "-c", COUNTER, str(rig.flag("pid")), str(rig.flag("go"))]
    job = rig.client.submit(command, checkpoint_every=0.3, **options).id
    until(lambda: rig.job(job).checkpoint)
    return job


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "frozen"])
@pytest.mark.parametrize("part", ["coordinator", "etcd", "store"])
def test_an_outage_restarts_no_job_and_loses_no_result(make_rig, part, how):
    rig = make_rig(own_servers=part != "coordinator", worker_ttl=TTL)
    owner = rig if part == "coordinator" else rig.servers
    rig.add_workers("a", "b", "spare", node="box")
    running = start_counter(rig)
    ending = rig.sh(f"echo $$ > {rig.flag('up')}; {rig.gate()}; echo once | tee -a output/ran")
    rig.read_flag("up")

    owner.kill(part) if how == "killed" else owner.freeze(part)
    rig.flag("go").touch()
    time.sleep(3 * TTL)  # The outage itself.
    owner.start(part) if how == "killed" else owner.thaw(part)

    assert rig.wait(ending).state == "COMPLETED"
    assert rig.output(ending) == (rig.fetch(ending) / "ran").read_text() == "once\n"
    last = rig.job(running).checkpoint
    until(lambda: rig.job(running).checkpoint != last)
    rig.flag("go1").touch()
    rig.wait(running)
    assert rig.outcomes(running) == rig.outcomes(ending) == ["COMPLETED"]


def test_a_checkpoint_and_a_log_flood_on_a_slow_link_do_not_starve_the_heartbeats(make_rig):
    rig = make_rig(worker_ttl=TTL)
    rig.add_worker("a", link=rig.link(rate=2e6))
    rig.add_worker("spare")
    flood = "head -c 16M /dev/urandom > output/model.pt; head -c 6M /dev/urandom | base64"
    job = rig.sh(f"{flood}; {rig.gate()}", checkpoint_every=0.5)
    states = set()
    until(lambda: states.add(rig.worker("a").state) or rig.job(job).checkpoint, timeout=90)
    rig.flag("go").touch()
    rig.wait(job)
    assert states == {"BUSY"}
    assert rig.outcomes(job) == ["COMPLETED"]
    assert rig.links[0].sent > 2 * TTL * 2e6


def test_killing_the_coordinator_and_etcd_loses_no_acknowledged_submit(make_rig):
    rig = make_rig(own_servers=True)
    rig.add_workers("a", "spare")
    running = start_counter(rig, worker="a")
    with ThreadPoolExecutor(4) as pool:
        submit = lambda i: rig.client.submit(["true"], name=f"n{i}", classes=["later"])  # noqa: E731
        acknowledged = {job.id: job.name for job in pool.map(submit, range(100))}
    rig.servers.kill("etcd")
    rig.kill("coordinator")
    rig.servers.start("etcd")
    rig.start("coordinator")

    assert {job.id: job.name for job in rig.client.jobs(Jobs(name="n*"))} == acknowledged
    rig.client.edit_class("later", ["spare"])
    assert {job.state for job in rig.client.wait_all("2-101", timeout=90)} == {"COMPLETED"}
    rig.flag("go1").touch()
    rig.wait(running)
    assert rig.outcomes(running) == ["COMPLETED"]
    assert rig.sh("true") == 102


def test_wait_and_follow_outlast_a_coordinator_restart(rig):
    rig.add_worker("a")
    job = rig.sh(f"echo before; {rig.gate()}; echo after")
    impatient, heard = rig.client_for(rig.env["GPUQ_JOIN"], patience=0), threading.Event()

    def follow():
        return b"".join(
            p.data and (heard.set() or p.data) for p in impatient.logs(job, follow=True)
        )

    with background() as pool:
        states = impatient.watch(job)
        waited, followed = pool.submit(list, states), pool.submit(follow)
        assert heard.wait(30)
        rig.kill("coordinator")
        rig.flag("go").touch()
        rig.start("coordinator")
        assert waited.result(60)[-1].state == "COMPLETED"
        assert followed.result(60) == b"before\nafter\n"
