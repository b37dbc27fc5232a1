"""Several coordinators on three members of etcd."""

import signal
import time
from threading import Event

import pytest

from gpuq_coordinator.etcd.election import Leadership
from gpuq_sdk.transport.connection import Connection, Route
from tests.rig import until
from tests.sim.cluster import Cluster
from tests.sim.launch import simulated

MEMBERS = ["etcd0", "etcd1", "etcd2"]


def start_pair(**settings):
    cluster = Cluster(["one", "two"], MEMBERS, **settings)
    cluster.add_workers("a", "spare")
    return cluster


def talk(job, go):
    job.print("before")
    go.wait()
    job.print("after")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=str)
@simulated
def test_a_standby_takes_over_and_waits_and_logs_go_on_there(number):
    cluster, go = start_pair(), Event()
    job, old = cluster.submit(talk, go, worker="a"), cluster.leader()
    impatient = cluster.client_for(cluster.join, patience=1)
    log = impatient.logs(job, follow=True)
    assert next(part.data for part in log if part.data) == b"before\n"
    rest = cluster.in_background(lambda: b"".join(part.data for part in log))
    states = impatient.watch(job)
    next(states)
    waited = cluster.in_background(lambda: list(states)[-1])
    cluster.signal(old, number)
    assert cluster.wait(cluster.client.submit(["true"]).id).state == "COMPLETED"
    assert cluster.leader() != old
    go.set()
    assert [attempt.outcome for attempt in waited.result(60).attempts] == ["COMPLETED"]
    assert rest.result(60) == b"after\n"


@simulated
def test_a_thawed_leader_commits_nothing_and_points_to_the_new_one():
    cluster = start_pair()
    old, straggler = cluster.leader(), cluster.client_for(cluster.join)
    # It never pings, so its request waits in the frozen leader's socket.
    join, route = straggler._connection.join, Route([f"{old}:7000"])
    straggler._connection = Connection(join, 30, ping_seconds=600, route=route)
    cluster.freeze(old)
    late = cluster.in_background(lambda: straggler.submit(["true"], name="late"))
    assert cluster.client.submit(["true"], name="new").id == 1
    cluster.thaw(old)
    assert late.result(60).id == 2 and cluster.leader() != old
    assert [job.name for job in cluster.client.jobs()] == ["new", "late"]


@pytest.mark.parametrize("how", ["killed", "frozen"])
@simulated
def test_the_loss_of_any_one_etcd_member_fails_no_call(how):
    cluster, go = start_pair(), Event()
    job = cluster.submit(talk, go, worker="a")
    no_retries = cluster.client_for(cluster.join, patience=0)
    no_retries._connection.route.address = f"{cluster.leader()}:7000"
    for name in MEMBERS:
        cluster.kill(name) if how == "killed" else cluster.freeze(name)
        for _ in range(3):
            quick = no_retries.submit(["true"], worker="spare").id
            assert no_retries.wait(quick).state == no_retries.get(quick).state == "COMPLETED"
            assert len(no_retries.jobs()) == quick
        cluster.start(name) if how == "killed" else cluster.thaw(name)
    go.set()
    assert cluster.wait(job).attempt == 1


@simulated
def test_a_leader_cut_off_from_etcd_sends_its_callers_on():
    cluster = Cluster(["one", "two"])
    job = cluster.client.submit(["true"]).id
    next(states := cluster.client.watch(job))
    cluster.cut(cluster.leader(), "etcd")
    cancelled = cluster.in_background(lambda: cluster.client.cancel(job))
    assert list(states)[-1].state == "CANCELLED"
    assert [each.id for each in cancelled.result(60)] == [job]


@pytest.mark.parametrize("proves_its_lead", [True, False])
@simulated
def test_a_leader_that_is_cut_off_from_etcd_deletes_nothing_since_it_proves_its_lead(
    proves_its_lead,
):
    def save(job):
        for text in "12":
            job.write("output/a", text)
            job.sleep(3)
        go.wait()
        job.write("output/a", "done")

    async def assume(leadership):
        pass

    if not proves_its_lead:
        Leadership.prove = assume
    cluster, go = start_pair(second_look=4), Event()
    job, old = cluster.submit(save, checkpoint_every=1, keep_checkpoints=1), cluster.leader()
    # A checkpoint is dropped, so this leader will look at the job a second time.
    until(lambda: (saved := cluster.job(job).checkpoint) and saved.number > 1)
    time.sleep(2)
    cluster.freeze(old)
    cluster.cut(old, *MEMBERS, "a", "spare", "world")
    go.set()
    assert cluster.wait(job).state == "COMPLETED"
    result = {key for key in cluster.objects() if cluster.client._get(job).result.id in key}
    cluster.thaw(old)
    time.sleep(60)
    assert result and (result <= cluster.objects().keys()) == proves_its_lead
