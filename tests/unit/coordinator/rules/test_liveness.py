import pytest

from gpuq_coordinator.rules.events import timers, workers
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from tests.unit.coordinator.rules.world import TTL, World


@pytest.fixture
def world():
    world = World()
    world.join("a")
    return world


@pytest.mark.parametrize(
    ("unsaved", "options", "patience"),
    [
        (3, {}, TTL),
        (400, {}, 40),
        (2000, {}, 5 * TTL),
        (3, {"lost_after": 100}, 100),
        (3, {"lost_after": 4}, 4),
    ],
)
def test_a_silent_workers_job_is_requeued_within_two_seconds_of_its_lost_after(
    world, unsaved, options, patience
):
    job = world.submit(**options)
    world.pass_time(unsaved)
    world.silent.add("a")
    world.pass_time(patience - 1)
    assert world.job(job).state == "RUNNING"
    world.pass_time(2)
    assert world.job(job).state == "QUEUED"


def test_a_requeued_job_keeps_its_place(world):
    first, _ = world.submit(), world.submit()
    world.silent.add("a")
    world.pass_time(TTL + 1)
    world.join("b")
    assert world.running() == {first: "b"}


def test_a_closed_stream_alone_requeues_nothing(world):
    job = world.submit()
    world.apply(workers.on_disconnect, "a")
    world.pass_time(TTL - 1)
    assert world.running() == {job: "a"}


def test_after_an_outage_workers_have_two_ttls_to_return(world):
    job = world.submit()
    world.silent.add("a")
    world.now += 1000
    world.apply(timers.on_tick)
    world.pass_time(2 * TTL - 1)
    assert world.job(job).state == "RUNNING"
    world.pass_time(2)
    assert world.job(job).state == "QUEUED"


def test_when_most_nodes_fall_silent_together_the_first_back_takes_nobodys_job(world):
    world.join("b")
    world.join("idle")
    jobs = [world.submit(), world.submit()]
    world.silent |= {"a", "b", "idle"}
    world.pass_time(3 * TTL - 1)
    assert list(world.running()) == jobs
    world.pass_time(100)
    assert not world.running()
    for name in ("idle", "a", "b"):
        world.join(name)
    assert [world.job(job).attempt for job in jobs] == [1, 1]
    assert list(world.running()) == jobs


def test_a_final_state_survives_late_and_repeated_reports(world):
    job = world.submit()
    fence = wire.Fence(job_id=job, generation=1)
    world.cancel(job)
    world.end(job, pb.OUTCOME_CANCELLED)
    ended = world.job(job)
    done = wire.Ending(outcome=pb.OUTCOME_COMPLETED, exit_code=0)
    for sequence, phase in [
        (0, wire.PHASE_RUNNING),
        (90, wire.PHASE_DONE),
        (91, wire.PHASE_RUNNING),
    ]:
        late = wire.Report(
            sequence=sequence, attempts=[{"fence": fence, "phase": phase, "ending": done}]
        )
        world.apply(workers.on_report, "a", "a", late)
        assert world.job(job) == ended
    assert ended.state == "CANCELLED"


def test_each_kind_of_ending_spends_its_own_budget(world):
    job = world.submit(retries=1)
    for outcome in [pb.OUTCOME_INTERRUPTED] * 20 + [pb.OUTCOME_LOST] * 9 + [pb.OUTCOME_FAILED]:
        world.end(job, outcome)
    assert (world.job(job).reason, world.job(job).message) == (
        "BACKOFF",
        "retry 1 of 1 is due in 1s",
    )
    world.pass_time(1)
    world.end(job, pb.OUTCOME_FAILED, exit_code=3)
    assert (world.job(job).state, world.job(job).exit_code) == ("FAILED", 3)


@pytest.mark.parametrize("outcome", [pb.OUTCOME_LOST, pb.OUTCOME_INTERRUPTED])
def test_no_requeue_fails_instead(world, outcome):
    job = world.submit(no_requeue=True)
    world.end(job, outcome, message="a went away")
    assert (world.job(job).state, world.job(job).reason) == ("FAILED", "NOT_REQUEUED")


def test_a_fault_of_the_node_moves_the_job_and_marks_the_worker(world):
    job = world.submit()
    world.join("b")
    world.end(job, pb.OUTCOME_LOST, node_fault=True, message="the disk is full")
    assert not world.state.workers["a"].usable
    assert "the disk is full" in world.job(job).message
    world.pass_time(5)
    assert world.running() == {job: "b"}


def test_a_worker_that_fails_everything_is_set_aside_early(world):
    world.join("bad")
    world.submit(params={"seed": "1..20"})
    while failing := [job for job, name in world.running().items() if name == "bad"]:
        world.end(failing[0], pb.OUTCOME_FAILED)
    assert len(world.state.jobs.unfinished) == 19
    world.pass_time(31)
    assert "bad" in world.running().values()


def test_a_broken_sweep_benches_nobody(world):
    world.join("b")
    world.submit(params={"seed": "1..20"})
    while running := world.running():
        world.end(max(running), pb.OUTCOME_FAILED)
    assert not world.state.jobs.unfinished
    assert all(worker.usable for worker in world.state.workers.values())


def test_a_short_lost_after_is_not_taken_for_a_blackout_of_nodes_between_beats(world):
    job = world.submit(lost_after=3)
    for name in "bcd":
        world.join(name)
    world.pass_time(4)
    world.silent.add("a")
    world.pass_time(1)
    world.silent |= set("bcd")
    world.pass_time(2.5)
    assert world.job(job).attempts[0].outcome == "LOST"


def test_cancel_does_not_wait_for_a_lost_worker(world):
    job = world.submit(lost_after="1d")
    world.silent.add("a")
    world.pass_time(TTL + 1)
    assert (world.job(job).state, world.job(job).reason) == ("RUNNING", "WORKER_LOST")
    assert world.cancel(job)[0].state == pb.JOB_STATE_CANCELLED


def test_a_worker_whose_lease_is_alive_is_not_lost_whatever_the_leaders_clock_says(world):
    job = world.submit()
    for _ in range(4 * TTL):
        world.now += 0.5
        world.apply(timers.on_tick)
    assert world.running() == {job: "a"}


def test_a_no_overlap_job_that_is_lost_early_waits_until_its_old_copy_must_be_dead(world):
    job = world.submit(no_overlap=True, lost_after=60)
    hello = world.hello("a")
    hello.process_id = "restarted"
    del hello.report.attempts[:]
    world.apply(workers.on_disconnect, "a")
    world.apply(workers.on_hello, "nodes", hello)
    world.pass_time(55)
    assert world.job(job).state == "QUEUED"
    world.pass_time(10)
    assert world.job(job).state == "RUNNING"


def test_a_returning_worker_does_not_get_its_job_back_beyond_max_parallel(world):
    first = world.submit(command=("train", "{i}"), params={"i": [1, 2]}, max_parallel=1)
    world.silent.add("a")
    world.pass_time(TTL + 1)
    world.update(first + 1, priority=5)
    world.join("b")
    world.join("a")
    assert world.running() == {first + 1: "b"}


def test_a_report_that_arrives_after_a_later_one_is_ignored(world):
    late = world.report("a", unhealthy="its GPU is gone")
    world.tell("a")
    world.apply(workers.on_report, "a", "a", late)
    job = world.submit()
    assert world.running() == {job: "a"}


def test_a_worker_gets_no_job_while_a_fenced_off_copy_still_runs_there(world):
    report = world.report("a")
    report.attempts.add(fence={"job_id": 99, "generation": 1}, phase=wire.PHASE_RUNNING)
    world.apply(workers.on_report, "a", "a", report)
    job = world.submit()
    assert not world.running()
    world.tell("a")
    assert world.running() == {job: "a"}


def test_a_job_whose_checkpoints_cannot_be_restored_is_not_retried(world):
    job = world.submit(retries=3)
    world.end(job, pb.OUTCOME_FAILED, reason=pb.REASON_RESTORE_FAILED)
    assert world.job(job).state == "FAILED"
