"""One job on several nodes."""

import signal
import time
from threading import Event

import pytest

from tests.rig import until
from tests.sim.cluster import Cluster
from tests.sim.launch import simulated


def start_nodes():
    cluster = Cluster()
    cluster.add_workers("a", "b")
    return cluster


def read_shards(job):
    return " ".join((job.read(f"output/{rank}.pt") or b"0").decode() for rank in (0, 1))


def await_checkpoint(cluster, job, attempt):
    last = cluster.job(job).checkpoint
    until(lambda: (c := cluster.job(job).checkpoint) and c.attempt == attempt and c != last, 120)


@simulated
def test_every_rank_resumes_from_one_step_after_a_loss_a_shutdown_and_a_fail_over():
    def train(job):
        job.print(found := read_shards(job))
        step = int(found.split()[0])
        while step != last_step:
            step += 1
            arrived.add((job.attempt, step, job.rank))
            job.wait_until(lambda step=step: (job.attempt, step, 1 - job.rank) in arrived)
            job.sleep(0.05 * job.rank)
            job.write(f"output/{job.rank}.pt", str(step))
            job.sleep(2)

    cluster, arrived, last_step = start_nodes(), set(), None
    job = cluster.submit(train, nodes=2, checkpoint_every=1)
    await_checkpoint(cluster, job, 1)
    cluster.restart("coordinator")
    await_checkpoint(cluster, job, 1)
    cluster.add_worker("c")
    cluster.kill("a")
    await_checkpoint(cluster, job, 2)
    assert [member.worker for member in cluster.job(job).attempts[-1].members] == ["c", "b"]
    cluster.start("a")
    assert cluster.terminate("b") == 0
    await_checkpoint(cluster, job, 3)
    last_step = int(cluster.files(job)["0.pt"]) + 4

    ended = [(a.outcome, a.first_rank) for a in cluster.wait(job).attempts]
    assert ended == [("LOST", 0), ("INTERRUPTED", 1), ("COMPLETED", None)]
    steps = []
    for attempt in (2, 3):
        found = " ".join(cluster.output(job, attempt=attempt, rank=rank) for rank in (0, 1))
        (step,) = set(found.split())
        steps.append(int(step))
    assert 0 < steps[0] < steps[1]
    assert set(cluster.files(job).values()) == {b"%d" % last_step}


@simulated
def test_a_save_on_the_stop_signal_counts_only_if_every_rank_has_made_it():
    def run(job):
        def on_signal():
            if (job.attempt, job.rank) != (2, 1):
                job.write(f"output/{job.rank}.pt", f"on-signal{job.attempt}")
            job.exit(0)

        job.print(read_shards(job))
        job.write(f"output/{job.rank}.pt", "periodically")
        job.catch(signal.SIGTERM, on_signal)
        job.sleep(600)

    cluster = start_nodes()
    job = cluster.submit(run, nodes=2, checkpoint_every=1)
    for attempt, expected in ((1, "on-signal1 on-signal1"), (2, "periodically periodically")):
        until(lambda n=attempt: (saved := cluster.job(job).checkpoint) and saved.attempt == n)
        cluster.client.drain("a", now=True)
        until(lambda: cluster.job(job).state == "QUEUED")
        cluster.client.undrain("a")
        assert until(lambda n=attempt: cluster.output(job, attempt=n + 1)) == f"{expected}\n"


@simulated
def test_saving_goes_on_after_a_rank_has_completed_and_each_rank_gets_its_own_file_back():
    def run(job):
        job.write("rows.txt", (job.read("rows.txt") or b"") + b"rank %d\n" % job.rank)
        if (job.attempt, job.rank) == (1, 0):
            go.wait()
            job.write("model.pt", "late")
            job.sleep(600)

    cluster, go = start_nodes(), Event()
    job = cluster.submit(run, nodes=2, checkpoint_every=1)
    until(lambda: "ended: COMPLETED" in cluster.log("b"))
    go.set()
    until(lambda: (saved := cluster.job(job).checkpoint) and saved.files == 3)
    cluster.restart("a")
    assert cluster.wait(job).state == "COMPLETED"
    rows = {"rows.txt": b"rank 0\n" * 2, "from-rank-1/rows.txt": b"rank 1\n" * 2}
    assert cluster.files(job) == {"model.pt": b"late", **rows}


@pytest.mark.parametrize("restarted", [None, "coordinator", "a"])
@simulated
def test_a_completed_ranks_last_save_is_not_merged_with_another_ranks_earlier_one(restarted):
    def run(job):
        job.write(f"output/{job.rank}.pt", "1")
        go.wait()
        job.write(f"output/{job.rank}.pt", "22")
        job.sleep(600 * job.rank)

    cluster, go = start_nodes(), Event()
    cluster.cut("b", "store")
    job = cluster.submit(run, nodes=2, checkpoint_every=1)
    time.sleep(5)  # The first round is confirmed, and the part of rank 1 is held up.
    cluster.cut("a", "store")
    go.set()
    time.sleep(1)
    if restarted:
        cluster.restart(restarted)
    cluster.mend("a")
    until(lambda: "ended: COMPLETED" in cluster.log("a"))
    time.sleep(1)
    cluster.mend("b")
    until(lambda: (saved := cluster.job(job).checkpoint) and saved.bytes == 4)
    assert {each.bytes for each in cluster.job(job).checkpoints} <= {2, 4}


@simulated
def test_a_frozen_node_does_not_leave_the_others_waiting():
    cluster = start_nodes()
    job = cluster.client.submit(["sleep", "600"], nodes=2).id
    until(lambda: len(cluster.running()) == 2)
    cluster.signal_node("b-node", signal.SIGSTOP)
    until(lambda: len(cluster.running()) == 1)
    cluster.signal_node("b-node", signal.SIGCONT)
    until(lambda: cluster.outcomes(job) == ["LOST", None])


@simulated
def test_a_save_is_stored_although_a_rank_completes_during_its_round():
    def run(job):
        job.write(f"output/{job.rank}.pt", "saved")
        if job.rank:
            job.wait_until(lambda: any(folder.glob("*/staging-*")))
            job.sleep(0.1)
        else:
            cluster.freeze("a")  # The round cannot be confirmed before rank 1 has completed.
            job.sleep(600)

    cluster = start_nodes()
    folder = cluster.state_dir("b-node") / "workers/b/attempts"
    job = cluster.submit(run, nodes=2, checkpoint_every=1)
    until(lambda: "ended: COMPLETED" in cluster.log("b"))
    cluster.thaw("a")
    assert until(lambda: cluster.job(job).checkpoint).files == 2
