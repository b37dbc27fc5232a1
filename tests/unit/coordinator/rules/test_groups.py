"""Where a job on several nodes is placed, and how its attempts end."""

import pytest

from gpuq_coordinator.rules.events import admin, reviews, workers
from gpuq_coordinator.rules.lifecycle import parts
from gpuq_coordinator.rules.model.records import Caller
from gpuq_coordinator.rules.scheduler import assign
from gpuq_sdk.errors import GpuqError, PermissionDeniedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_service_pb2 import SetDrainRequest
from gpuq_sdk.v1.records_pb2 import JobRecord, PartRecord
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_SAVED
from tests.unit.coordinator.rules.test_pools import Renting
from tests.unit.coordinator.rules.world import TTL, World, info


def lab(*names, **offer):
    world = World()
    for name in names:
        world.join(name, network="lab", **offer)
    return world


def ranks(world, job):
    return [member.worker for member in world.job(job).attempts[-1].members]


def end_all(world, job, outcome=pb.OUTCOME_COMPLETED):
    for member in world.state.runs[job].unfinished:
        world.end(job, outcome, member.rank)


def test_it_takes_nodes_of_one_network_or_none_and_says_what_is_missing():
    world = World()
    world.join("alone")
    job = world.submit(nodes=2, gpus=2)
    assert "--network NAME" in world.job(job).message
    world.node("a", 2, network="lab")
    world.node("x", 2, network="cloud")
    world.node("small", 1, network="lab")
    world.join("old", network="lab", version="other")
    assert world.job(job).message == "needs 2 nodes of one network; the most that fit in any is 1"
    assert not world.running()
    world.node("y", 2, network="cloud")
    members = world.job(job).attempts[0].members
    assert [(m.worker, m.partners) for m in members] == [
        ("x-gpu0", ["x-gpu1"]),
        ("y-gpu0", ["y-gpu1"]),
    ]


@pytest.mark.parametrize("options", [{"nodes": 33}, {"nodes": 0}, {"nodes": 2, "worker": "a"}])
def test_too_many_nodes_or_a_pin_are_refused(options):
    with pytest.raises(GpuqError, match=r"from 1 to 32|choose its nodes with --class"):
        lab("a").submit(**options)


def test_small_jobs_cannot_starve_it_and_still_get_the_gpus_that_it_does_not_need():
    world = lab("a", "b", "c")
    early = world.submit(params={"i": "1..3"})
    group, late = world.submit("ann", nodes=3), world.submit(params={"i": "1..9"})
    world.end(early)
    world.end(early + 1)
    assert list(world.running()) == [early + 2]
    assert f"lab has 2 free, the rest held by job {early + 2}" in world.job(group).message
    assert f"kept for job {group}" in world.job(late).message
    world.join("a2", node="a", network="lab")
    assert list(world.running()) == [early + 2, late]
    world.end(early + 2)
    assert group in world.running()


def test_two_groups_that_want_the_same_nodes_take_turns():
    world = lab("a", "b", "c")
    small = world.submit(params={"i": "1..3"})
    first, second = world.submit("ann", nodes=2), world.submit("bob", nodes=3, priority=1)
    for job in range(small, small + 3):
        world.end(job)
    assert list(world.running()) == [second]
    end_all(world, second)
    assert list(world.running()) == [first]


def test_it_preempts_as_a_whole_and_is_preempted_as_a_whole():
    world = lab("a", "b", "c")
    low = world.submit(nodes=2, preemptible=True)
    fixed = world.submit()
    too_large = world.submit(nodes=3, priority=2)
    assert not world.state.jobs[low].stop
    world.cancel(too_large)
    high = world.submit(nodes=2, priority=1)
    end_all(world, low, pb.OUTCOME_INTERRUPTED)
    assert list(world.running()) == [fixed, high] and world.job(low).state == "QUEUED"


def test_it_starts_once_every_nodes_owner_has_approved_it():
    world = lab("open")
    for name in ("ann", "bob"):
        world._infos[name] = info(name, network="lab", approval_timeout_seconds=60)
        world.apply(workers.on_hello, name, world.hello(name))
    job = world.submit(nodes=3)
    with pytest.raises(PermissionDeniedError):
        world.apply(reviews.on_review, Caller("eve"), job, True)
    for _ in range(2):
        world.apply(reviews.on_review, Caller("ann"), job, True, 1)
    world.restart()
    assert "the owner of bob" in world.job(job).message
    world.apply(reviews.on_review, Caller("bob"), job, True)
    assert world.job(job).state == "RUNNING"


def test_a_failure_stops_the_rest_and_names_the_rank_that_went_first():
    world = lab("a", "b")
    job = world.submit(nodes=2)
    world.end(job, pb.OUTCOME_FAILED, rank=1, exit_code=3)
    assert world.state.jobs[job].stop == wire.STOP_PEER_FAILED
    world.now += 1
    world.restart()
    world.join("a")
    world.end(job, pb.OUTCOME_FAILED, rank=0)
    assert world.job(job).message == "rank 1, on b, went first: exited with code 3"


def test_a_failure_that_a_dead_peer_has_caused_spends_no_retry_and_survivors_keep_their_ranks():
    world = lab("a", "b", "c", "d")
    job = world.submit(nodes=3)
    world.silent.add("a")
    world.end(job, pb.OUTCOME_FAILED, rank=1)
    world.end(job, pb.OUTCOME_INTERRUPTED, rank=2)
    world.pass_time(2 * TTL + 2)
    first = world.job(job).attempts[0]
    assert (first.outcome, first.first_rank) == ("LOST", 0) and "a was silent" in first.message
    assert ranks(world, job) == ["d", "b", "c"]


def test_a_drain_moves_the_whole_group_even_if_some_ranks_fail_on_the_way_out():
    world = lab("a", "b", "c")
    job = world.submit(nodes=2)
    world.apply(admin.on_set_drain, SetDrainRequest(target="b", drained=True, now=True))
    world.end(job, pb.OUTCOME_FAILED, rank=0)
    world.end(job, pb.OUTCOME_INTERRUPTED, rank=1)
    first = world.job(job).attempts[0]
    assert (first.outcome, first.first_rank, ranks(world, job)) == ("INTERRUPTED", 1, ["a", "c"])


def test_a_node_whose_rank_has_completed_is_free_and_may_vanish():
    world = lab("a", "b")
    job = world.submit(nodes=2)
    world.end(job, rank=1)
    other = world.submit()
    world.end(other)
    world.silent.add("b")
    world.pass_time(6 * TTL)
    world.end(job, rank=0)
    assert [attempt.outcome for attempt in world.job(job).attempts] == ["COMPLETED"]


def test_a_group_that_was_cut_off_as_a_whole_keeps_its_attempt():
    world = lab("a", "b")
    job = world.submit(nodes=2)
    world.silent = {"a", "b"}
    world.pass_time(8 * TTL)
    assert world.job(job).state == "QUEUED"
    world.join("b")
    world.join("a")
    assert [attempt.outcome for attempt in world.job(job).attempts] == [None]


@pytest.mark.parametrize(
    ("pool", "rented"),
    [
        ({"shared_network": True}, 3),
        ({}, 0),
        ({"shared_network": True, "max_nodes": 2}, 0),
        ({"shared_network": True, "budget": 0.11}, 0),
    ],
)
def test_a_pool_rents_all_of_a_groups_machines_or_none(pool, rented):
    world = Renting(**pool)
    job = world.submit(nodes=3)
    world.step()
    assert len(world.rented) == rented and (job in world.running()) == bool(rented)


def test_workers_that_are_discarding_do_not_make_the_scheduler_choose_for_ever(monkeypatch):
    world = World()
    for node in "abc":
        world.node(node, 2, network="lab")
    world.join("z")
    world.submit(worker="z", preemptible=True)
    for name in ("a-gpu0", "b-gpu0"):
        report = world.report(name)
        report.attempts.add(fence=wire.Fence(job_id=99, generation=1), phase=wire.PHASE_DISCARDING)
        world.apply(workers.on_report, name, name, report)
    serve, turns = assign._serve, iter(range(100))
    monkeypatch.setattr(assign, "_serve", lambda *given: (next(turns), serve(*given))[1])
    assert world.job(world.submit(nodes=2, gpus=2, priority=5)).state == "QUEUED"


def test_a_restarted_worker_that_has_forgotten_its_rank_loses_the_attempt():
    world = lab("a", "b")
    job = world.submit(nodes=2)
    world.apply(workers.on_disconnect, "b")
    hello = world.hello("b")
    hello.process_id, hello.report.attempts[0].fence.rank = "new", 0
    world.apply(workers.on_hello, "nodes", hello)
    assert world.job(job).attempts[0].outcome == "LOST"


def test_no_overlap_waits_for_a_silent_member_when_another_reports_a_loss():
    world = lab("a", "b", "c")
    job = world.submit(nodes=2, no_overlap=True, lost_after="60s")
    world.apply(workers.on_disconnect, "b")
    world.end(job, pb.OUTCOME_LOST, 0)
    assert world.job(job).state == "QUEUED"


def test_a_crash_that_is_reported_before_the_shutdown_that_caused_it_spends_no_retry():
    world = lab("a", "b")
    job = world.submit(nodes=2)
    world.restart()
    for name, outcome, age in (("a", pb.OUTCOME_FAILED, 5), ("b", pb.OUTCOME_INTERRUPTED, 8)):
        hello = world.hello(name)
        held = hello.report.attempts[0]
        held.phase, held.member.exit_age_seconds = wire.PHASE_DONE, age
        held.ending.CopyFrom(wire.Ending(outcome=outcome, started=True, exit_code=1))
        world.apply(workers.on_hello, "nodes", hello)
    assert world.job(job).attempts[0].outcome == "INTERRUPTED"


def test_the_last_rank_keeps_its_attempt_if_it_returns_after_the_others_have_completed():
    world = lab("a", "b")
    job = world.submit(nodes=2)
    world.end(job, rank=0)
    world.silent = {"b"}
    world.pass_time(8 * TTL)
    world.join("b")
    world.end(job, rank=1)
    assert [attempt.outcome for attempt in world.job(job).attempts] == ["COMPLETED"]


@pytest.mark.parametrize(("signal", "is_resumable"), [(15, False), (0, True)])
def test_a_first_save_on_a_stop_is_no_checkpoint_if_the_signal_killed_a_rank(signal, is_resumable):
    job = JobRecord(stop=wire.STOP_INTERRUPT)
    saved = PartRecord(
        snapshot=pb.Snapshot(id="a", files=1), is_resumable=True, verdict=VERDICT_SAVED
    )
    job.members.add(result=saved, ending=wire.Ending(outcome=pb.OUTCOME_INTERRUPTED))
    job.members.add(ending=wire.Ending(outcome=pb.OUTCOME_INTERRUPTED, signal=signal))
    assert parts.is_result_resumable(job) == is_resumable
