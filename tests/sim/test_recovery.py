"""Workers, links and servers fail, and jobs neither restart needlessly nor run on unfenced."""

import asyncio
import itertools
import signal
import time
from threading import Event

import pytest

from gpuq_coordinator.leader.streams import Streams
from gpuq_sdk import Jobs
from tests.rig import until
from tests.sim.cluster import Cluster
from tests.sim.launch import simulated


class Counter:
    """A job that saves its step. Each attempt runs until its number is in `may_end`."""

    def __init__(self, cluster, **options):
        self._cluster, self.may_end = cluster, set()
        self.id = cluster.submit(self._run, checkpoint_every=1, **options)
        until(lambda: cluster.job(self.id).checkpoint)

    def _run(self, job):
        step = int((job.read("output/step.pt") or b"0").split()[0])
        job.print("from", step)
        while job.attempt not in self.may_end:
            step += 1
            job.write("output/step.pt", f"{step} by attempt {job.attempt}")
            job.sleep(2)

    def finish(self):
        """Returns the outcomes of its attempts."""
        self.may_end.add(len(self._cluster.outcomes(self.id)))
        self._cluster.wait(self.id)
        return self._cluster.outcomes(self.id)


def write_once(job, go):
    go.wait()
    job.print("once")
    job.write("output/ran", (job.read("output/ran") or b"") + b"once")


@pytest.mark.parametrize("old_copy", ["runs on", "has finished"])
@simulated
def test_a_thawed_worker_is_fenced_off_and_takes_new_work(old_copy):
    cluster = Cluster()
    cluster.add_worker("a")
    counter = Counter(cluster, env={"KEPT": "intact"}, name="counter")
    (old,), spec = cluster.running(), cluster.job(counter.id).spec
    cluster.add_worker("b")
    cluster.freeze("a")
    until(lambda: len(cluster.running()) == 2)
    if old_copy == "has finished":
        counter.may_end.add(1)
        until(lambda: old.status is not None)
    cluster.thaw("a")

    until(lambda: old.status is not None)
    assert cluster.wait(cluster.client.submit(["true"], worker="a").id).state == "COMPLETED"
    assert counter.finish() == ["LOST", "COMPLETED"]
    ended = cluster.job(counter.id)
    assert ended.worker == "b" and ended.attempts[0].refused_writes >= 1 and ended.spec == spec
    assert cluster.files(counter.id)["step.pt"].endswith(b"by attempt 2")
    assert int(cluster.output(counter.id, attempt=2).split()[1]) > 0


@simulated
def test_a_lost_worker_that_returns_first_keeps_its_attempt():
    cluster = Cluster()
    cluster.add_worker("a")
    counter = Counter(cluster)
    cluster.freeze("a")
    until(lambda: cluster.job(counter.id).state == "QUEUED")
    cluster.thaw("a")
    until(lambda: cluster.job(counter.id).state == "RUNNING")
    assert counter.finish() == ["COMPLETED"]


@pytest.mark.parametrize("fault", ["cut", "reset"])
@simulated
def test_a_short_link_failure_loses_and_doubles_no_line(fault):
    def count(job):
        for number in range(300):
            job.print(number)
            job.sleep(0.1)

    cluster = Cluster()
    cluster.add_workers("a", "spare")
    job = cluster.submit(count, worker="a")
    followed = cluster.in_background(lambda: cluster.output(job, follow=True), "follower")
    for _, name in itertools.product(range(3), ("a", "follower")):
        cluster.cut(name)
        time.sleep(3)
        if fault == "reset":
            cluster.reset(name)
        cluster.mend(name)
        time.sleep(1)
    assert cluster.wait(job).attempt == 1
    assert cluster.output(job) == followed.result(60) == "".join(f"{n}\n" for n in range(300))


@pytest.mark.parametrize("seconds", [45, 180])
@pytest.mark.parametrize("how", ["killed", "frozen"])
@pytest.mark.parametrize("part", ["coordinator", "etcd", "store"])
@simulated
def test_an_outage_restarts_no_job_and_loses_no_result(part, how, seconds):
    cluster, go = Cluster(), Event()
    cluster.add_workers("a", "b", "spare", node="box")
    counter, ending = Counter(cluster), cluster.submit(write_once, go)
    until(lambda: cluster.running(ending))

    cluster.kill(part) if how == "killed" else cluster.freeze(part)
    go.set()
    time.sleep(seconds)
    cluster.start(part) if how == "killed" else cluster.thaw(part)

    assert cluster.wait(ending).state == "COMPLETED"
    assert (cluster.output(ending), cluster.files(ending)) == ("once\n", {"ran": b"once"})
    last = cluster.job(counter.id).checkpoint
    until(lambda: cluster.job(counter.id).checkpoint != last)
    assert counter.finish() == cluster.outcomes(ending) == ["COMPLETED"]


@simulated
def test_a_coordinator_on_an_empty_etcd_ends_no_job():
    cluster = Cluster()
    cluster.add_worker("w")
    counter = Counter(cluster)
    cluster.add_coordinator("stranger", prefix="empty")
    with cluster.detour("w", "stranger:7000"):
        until(lambda: "unknown or revoked" in cluster.log("w"))
        time.sleep(5)
    assert counter.finish() == ["COMPLETED"]


@pytest.mark.parametrize("what", ["submit", "rm", "retry", "token create"])
@simulated
def test_a_change_whose_reply_is_lost_is_made_once_and_reports_no_error(what):
    cluster = Cluster()
    client = cluster.client
    client.cancel(job := client.submit(["true"]).id)
    change, is_made = {
        "submit": (lambda: client.submit(["true"]).id == 2, lambda: len(client.jobs()) > 1),
        "rm": (lambda: client.remove(job), lambda: not client.jobs()),
        "retry": (lambda: client.retry(job), lambda: cluster.job(job).state == "QUEUED"),
        "token create": (
            lambda: cluster.client_for(client.create_token("ann", "user")).cluster(),
            lambda: "ann" in [token.name for token in client.tokens()],
        ),
    }[what]
    assert cluster.with_its_reply_lost(change, is_made)
    assert len(client.jobs()) == {"submit": 2, "rm": 0}.get(what, 1)


@simulated
def test_a_sweep_cut_off_by_a_crash_appears_whole_or_not_at_all():
    def note(event):
        if event.kv.value and event.kv.key.startswith(b"/gpuq/v1/jobs/"):
            stored.append(event.kv.key)
            if len(stored) == 200:
                cluster.kill("coordinator")

    cluster, stored = Cluster(), []
    cluster.etcd.data.observers.append(note)
    sweep = {"params": {"i": "1..1000"}, "request_id": "sweep"}
    impatient = cluster.client_for(cluster.join, patience=0)
    assert cluster.in_background(lambda: impatient.submit_many(["true"], **sweep)).exception(60)
    assert 200 <= len(stored) < 1000
    cluster.start("coordinator")
    assert cluster.client.jobs() == []
    assert len(cluster.client.submit_many(["true"], **sweep)) == 1000
    assert len(cluster.client.jobs(Jobs(all_users=True))) == 1000


@simulated
def test_a_new_leader_knows_the_request_ids_of_the_last():
    def submit_all():
        return [cluster.client.submit(["true"], request_id=f"r{n}").id for n in range(20)]

    cluster = Cluster()
    first = submit_all()
    cluster.restart("coordinator")
    assert submit_all() == first


@simulated
def test_a_result_that_was_not_yet_stored_survives_a_restart_of_the_worker():
    cluster, go = Cluster(), Event()
    cluster.add_worker("a")
    job = cluster.submit(write_once, go)
    cluster.cut("a", "store")
    go.set()
    attempts = cluster.state_dir("a-node") / "workers/a/attempts"
    until(lambda: list(attempts.glob("*/ending")))
    cluster.kill("a")
    cluster.mend("a")
    cluster.start("a")
    assert cluster.wait(job).attempt == 1
    assert (cluster.output(job), cluster.files(job)) == ("once\n", {"ran": b"once"})


@pytest.mark.parametrize("name", ["notes.txt", ".DS_Store", "1.1.bak", "7.1", "lost+found/kept"])
@simulated
def test_a_stray_name_among_its_attempts_stops_no_worker_and_is_left_alone(name):
    cluster = Cluster()
    cluster.add_worker("a")
    stray = cluster.state_dir("a-node") / "workers/a/attempts" / name
    stray.parent.mkdir(exist_ok=True)
    stray.write_text("mine")
    cluster.restart("a")
    assert cluster.wait(cluster.client.submit(["true"]).id).state == "COMPLETED"
    assert stray.read_text() == "mine"


@simulated
def test_a_worker_that_is_told_to_stop_leaves_its_result_on_disk_if_the_store_stays_away():
    cluster, go = Cluster(), Event()
    cluster.add_worker("w")
    cluster.store.trouble = "read-only"
    job = cluster.submit(write_once, go)
    go.set()
    until(lambda: "not being stored" in "".join(cluster.job(job).notes))
    assert cluster.terminate("w") == 0
    assert list(cluster.state_dir("w-node").glob("**/output/ran"))


@simulated
def test_a_log_that_the_store_refuses_shows_in_status():
    cluster = Cluster()
    cluster.add_worker("w")
    cluster.store.trouble = "read-only"
    job = cluster.client.submit(["echo", "0.9"]).id
    until(lambda: "its log is not being stored" in "".join(cluster.job(job).notes))


@simulated
def test_a_job_that_kills_every_keeper_it_gets_ends():
    def kill_keeper(job):
        job.process.parent.signal(signal.SIGKILL)
        job.sleep(600)

    cluster = Cluster()
    cluster.add_worker("a")
    job = cluster.wait(cluster.submit(kill_keeper))
    assert (job.state, job.reason, job.attempt) == ("FAILED", "TOO_MANY_LOSSES", 10)


@pytest.mark.parametrize("fault", ["link cut", "agent frozen"])
@simulated
def test_a_no_overlap_job_is_dead_before_its_next_attempt_starts(fault):
    def run(job):
        job.catch(signal.SIGTERM, lambda: None)
        job.sleep(600 if job.attempt == 1 else 0)
        return len(cluster.running()) - 1

    cluster = Cluster()
    cluster.add_worker("a")
    job = cluster.submit(run, no_overlap=True, lost_after=5)
    cluster.add_worker("b")
    time.sleep(20)
    assert cluster.running(), "it was killed although its beats were acknowledged"
    cluster.cut("a") if fault == "link cut" else cluster.freeze("a")
    attempts = cluster.wait(job).attempts
    assert [(a.worker, a.outcome) for a in attempts] == [("a", "LOST"), ("b", "COMPLETED")]


@simulated
def test_a_no_overlap_attempt_that_was_given_up_before_it_started_does_not_start():
    def run(job):
        started.append(job.attempt)
        job.sleep(30)

    cluster, started = Cluster(), []
    cluster.add_worker("a")
    cluster.freeze("a")
    job = cluster.submit(run, no_overlap=True)
    cluster.add_worker("b")
    until(lambda: started)
    # The assignment has waited in its socket, and the news of the loss is late.
    send = Streams._write

    async def send_late(stream, to_worker):
        await asyncio.sleep(0.5)
        await send(stream, to_worker)

    Streams._write = staticmethod(send_late)
    cluster.thaw("a")
    assert cluster.wait(job).state == "COMPLETED" and started == [2]


@pytest.mark.parametrize("is_alive", [False, True])
@simulated
def test_a_worker_is_taken_for_a_clone_only_while_the_other_goes_on_beating(is_alive):
    cluster = Cluster()
    cluster.add_worker("a")
    cluster.cut("a")
    time.sleep(4)  # A beat is held up, and arrives after the next process's Hello.
    if not is_alive:
        cluster.freeze("a")
    cluster.add_worker("next", node="a-node", wait=False, name="a")
    time.sleep(0.5)
    cluster.mend("a")
    time.sleep(60)
    assert (cluster.processes["next"].status is not None) == is_alive
    assert cluster.worker("a").pid == cluster.processes["a" if is_alive else "next"].pid


@simulated
def test_a_hello_that_arrives_together_with_the_end_of_its_process_is_dropped():
    cluster = Cluster()
    for name in map("w{}".format, range(20)):
        cluster.cut(name)
        cluster.add_worker(name, wait=False)
        time.sleep(1)
        cluster.kill(name)
        cluster.mend(name)
    time.sleep(1)
    assert not cluster.client.workers()
