"""Workers, links and servers fail, and jobs neither restart needlessly nor run on unfenced."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuq_sdk import Jobs
from tests.rig import background, is_alive, until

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


@pytest.mark.parametrize("old_copy", ["runs on", "has finished"])
def test_a_thawed_worker_is_fenced_off_and_takes_new_work(make_rig, old_copy):
    rig = make_rig(worker_ttl=TTL)
    rig.add_worker("a")
    job = start_counter(rig, env={"KEPT": "intact"}, name="counter")
    old_pid, spec = int(rig.read_flag("pid1")), rig.job(job).spec
    rig.add_worker("b")
    rig.freeze("a")
    rig.read_flag("pid2")
    if old_copy == "has finished":
        rig.flag("go1").touch()
        until(lambda: not is_alive(old_pid))
    rig.thaw("a")

    until(lambda: not is_alive(old_pid))
    assert rig.wait(rig.sh("true", worker="a")).state == "COMPLETED"
    assert rig.job(job).state == "RUNNING"
    rig.flag("go2").touch()
    ended = rig.wait(job)
    assert [(a.worker, a.outcome) for a in ended.attempts] == [("a", "LOST"), ("b", "COMPLETED")]
    assert ended.attempts[0].refused_writes >= 1
    assert (rig.fetch(job) / "step.pt").read_text().endswith("by attempt 2")
    assert int(rig.output(job, attempt=2).split()[1]) > 0
    assert rig.job(job).spec == spec


def test_a_lost_worker_that_returns_first_keeps_its_attempt(make_rig):
    rig = make_rig(worker_ttl=TTL)
    rig.add_worker("a")
    job = start_counter(rig)
    rig.freeze("a")
    until(lambda: rig.job(job).state == "QUEUED")
    rig.thaw("a")
    until(lambda: rig.job(job).state == "RUNNING")
    rig.flag("go1").touch()
    rig.wait(job)
    assert rig.outcomes(job) == ["COMPLETED"]


@pytest.mark.parametrize("fault", ["cut", "reset"])
def test_a_short_link_failure_changes_nothing(rig, fault):
    link = rig.link()
    rig.add_worker("a", link=link)
    rig.add_worker("spare")
    step = f"((i+=1)); echo $i | tee {rig.flag('i')}; sleep 0.01"
    count = f"i=0; until [ -e {rig.flag('go')} ]; do {step}; done"
    job = rig.sh(count)
    with background() as pool:
        follower = rig.client_for(rig.through(link))
        followed = pool.submit(lambda: b"".join(p.data for p in follower.logs(job, follow=True)))
        for _ in range(3):
            seen = int(rig.read_flag("i"))
            link.cut()
            until(lambda seen=seen: int(rig.read_flag("i")) > seen + 40)
            if fault == "reset":
                link.reset()
            link.mend()
            until(lambda seen=seen: str(seen + 45) in rig.output(job).split())
        rig.flag("go").touch()
        rig.wait(job)
    assert rig.outcomes(job) == ["COMPLETED"]
    whole = "".join(f"{i}\n" for i in range(1, int(rig.read_flag("i")) + 1))
    assert rig.output(job) == followed.result().decode() == whole


@pytest.mark.parametrize("seconds", [3 * TTL, pytest.param(180, marks=pytest.mark.slow)])
@pytest.mark.parametrize("how", ["killed", "frozen"])
@pytest.mark.parametrize("part", ["coordinator", "etcd", "store"])
@pytest.mark.timeout(400)
def test_an_outage_restarts_no_job_and_loses_no_result(make_rig, part, how, seconds):
    rig = make_rig(own_servers=part != "coordinator", worker_ttl=TTL if seconds < 100 else 15)
    owner = rig if part == "coordinator" else rig.servers
    rig.add_workers("a", "b", "spare", node="box")
    running = start_counter(rig)
    ending = rig.sh(f"echo $$ > {rig.flag('up')}; {rig.gate()}; echo once | tee -a output/ran")
    rig.read_flag("up")

    owner.kill(part) if how == "killed" else owner.freeze(part)
    rig.flag("go").touch()
    time.sleep(seconds)  # The outage itself.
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


def test_a_submit_whose_reply_is_lost_makes_one_job(rig):
    link = rig.link()
    client = rig.client_for(rig.through(link))
    client.cluster()
    link.hold_replies()
    with background() as pool:
        submitted = pool.submit(client.submit, ["true"])
        until(rig.client.jobs)
        link.reset()
        link.mend()
        assert submitted.result().id == 1
    assert [job.id for job in rig.client.jobs()] == [1]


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


def test_a_sweep_cut_off_by_a_crash_appears_whole_or_not_at_all(rig):
    sweep = {"params": {"i": "1..30000"}, "request_id": "sweep"}
    impatient = rig.client_for(rig.env["GPUQ_JOIN"], patience=0)
    with background() as pool:
        pool.submit(impatient.submit_many, ["true"], **sweep)
        until(lambda: rig.etcd_count("jobs/"))
        rig.kill("coordinator")
    assert 0 < rig.etcd_count("jobs/") < 30_000
    rig.start("coordinator")
    assert rig.client.jobs() == []
    assert (
        len(rig.client.submit_many(["true"], **sweep)) == rig.client.cluster().queued_jobs == 30_000
    )


def test_a_new_leader_knows_the_request_ids_of_the_last(rig):
    first = [rig.sh("true", request_id=f"r{index}") for index in range(20)]
    rig.kill("coordinator")
    rig.start("coordinator")
    assert [rig.sh("true", request_id=f"r{index}") for index in range(20)] == first


def test_a_result_that_was_not_yet_stored_survives_a_restart_of_the_worker(rig):
    link = rig.link()
    rig.add_worker("a", "--store-address", link.to(rig.config.store_port))
    job = rig.sh(f"{rig.gate()}; echo once | tee -a output/ran")
    link.cut()
    rig.flag("go").touch()
    until(lambda: list(rig.state_dir("a-node").glob("workers/a/attempts/*/ending")))
    rig.kill("a")
    link.mend()
    rig.start("a")
    rig.wait(job)
    assert rig.outcomes(job) == ["COMPLETED"]
    assert rig.output(job) == (rig.fetch(job) / "ran").read_text() == "once\n"


def test_a_job_that_kills_every_worker_it_gets_ends(rig):
    rig.add_worker("a")
    job = rig.wait(rig.sh("kill -KILL $PPID; sleep 600"))
    assert (job.state, job.reason, job.attempt) == ("FAILED", "TOO_MANY_LOSSES", 10)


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
