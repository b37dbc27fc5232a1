import pytest

from gpuq_coordinator.rules.events import reviews, workers
from gpuq_coordinator.rules.model.records import Caller
from gpuq_sdk import Jobs
from gpuq_sdk.errors import GpuqError, PermissionDeniedError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from tests.unit.coordinator.rules.world import ADMIN, TTL, World


@pytest.fixture
def world():
    return World()


def order_of_starts(world):
    started = []
    while running := world.running():
        started.append(min(running))
        world.end(started[-1])
    return started


def stopping(world):
    return [job for job in world.running() if world.job(job).reason == "STOPPING"]


def test_the_smallest_gpu_that_fits_is_taken_and_a_cpu_worker_last(world):
    for name, vram in [("cpu", 0), ("h100", 81559 / 1024), ("a10", 24), ("l40", 48)]:
        world.join(name, vram=vram)
    world.submit(vram="80G")
    world.submit(params={"i": "1..3"})
    assert list(world.running().values()) == ["h100", "a10", "l40", "cpu"]


def test_priority_goes_first_then_the_user_with_fewest_gpus_then_submit_order(world):
    world.submit("ann", params={"i": "1..4"})
    world.submit("bob", params={"i": "1..2"})
    world.submit("ann", priority=1)
    for name in "wxyz":
        world.join(name)
    assert world.running() == {7: "w", 5: "x", 1: "y", 6: "z"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vram": "80G"}, "needs 80 GiB of GPU memory; the largest of 2 workers has 24 GiB"),
        ({"ram": "1T"}, "needs 1 TiB of RAM; the largest of 2 workers has 64 GiB"),
        ({"disk": "200G"}, "needs 200 GiB of free disk; the largest of 2 workers has 100 GiB"),
        ({"gpus": 4}, "needs 4 GPUs on one node; the most that fit on any is 2"),
        (
            {"classes": ["a1o"]},
            "needs class a1o, and none of 2 workers is in it (did you mean a10?)",
        ),
        ({"worker": "box-gup1"}, "no worker or node is named box-gup1 (did you mean box-gpu1?)"),
    ],
)
def test_an_unmet_need_is_named_and_blocks_nobody(world, options, message):
    world.node("box", 2, classes=["a10"])
    job = world.submit(priority=5, **options)
    assert message in world.response.warnings[0]
    assert (world.job(job).reason, world.job(job).message) == ("NO_MATCHING_WORKER", message)
    world.submit(params={"i": "1..2"})
    assert list(world.running()) == [2, 3]


def test_a_job_on_several_gpus_says_who_holds_them_and_is_not_starved(world):
    world.node("node3", 4)
    world.submit(params={"i": "1..4"})
    big = world.submit(gpus=4)
    world.submit(params={"i": "1..50"})
    world.end(1)
    world.end(3)
    expected = "needs 4 GPUs on one node; node3 has 2 free, the rest held by jobs 2 and 4"
    assert world.job(big).message == expected
    assert f"kept for job {big}" in world.job(big + 1).message
    world.end(2)
    world.end(4)
    assert list(world.running()) == [big]
    assert len(world.job(big).attempts[0].partners) == 3


def test_losing_any_worker_of_a_team_ends_the_attempt(world):
    world.node("box", 2)
    job = world.submit(gpus=2)
    world.silent.add(world.job(job).attempts[0].partners[0])
    world.pass_time(TTL + 1)
    assert world.job(job).attempts[0].outcome == "LOST"


@pytest.mark.parametrize("options", [{}, {"max_parallel": 1}])
def test_a_sweep_that_stops_its_worst_samples_its_grid_and_keeps_its_place(world, options):
    world.submit(params={"n": "1..9"}, stop_worst="loss", **options)
    later = world.submit()
    world.join("w")
    started = []
    while running := [*world.running()]:
        started += running
        world.end(*running)
    assert {(job - 1) // 3 for job in started[:4]} == {0, 1, 2} and started[9:] == [later]


def test_jobs_pinned_to_a_worker_keep_submit_order_whatever_else_differs(world):
    world.join("other")
    gate = world.submit(worker="other")
    world.submit("ann", worker="w", after=gate)
    world.submit("bob", worker="w", priority=9)
    hopeless = world.submit("ann", worker="w", vram="999G")
    world.submit("ann", worker="w", gpus=1)
    world.join("w")
    assert (world.job(3).reason, list(world.running())) == ("IN_LINE", [gate])
    world.end(gate)
    world.end(2, pb.OUTCOME_FAILED)
    assert order_of_starts(world) == [3, 5]
    assert world.job(hopeless).state == "QUEUED"


def test_update_rescues_a_dead_nodes_queue_in_order(world):
    world.node("node2", 1)
    world.submit(worker="node2-gpu0", params={"i": "1..3"})
    world.silent.add("node2-gpu0")
    world.pass_time(TTL + 1)
    assert world.job(2).reason == "WORKER_LOST"
    assert "gpuqctl update --on node2-gpu0 --worker" in world.job(2).message
    world.node("node3", 2, classes=["any"])
    assert (
        "side by side" in world.update(Jobs(on="node2"), classes=["any"], dry_run=True).warnings[0]
    )
    world.update(Jobs(on="node2"), target="node3-gpu0")
    assert order_of_starts(world) == [1, 2, 3]


def test_max_parallel_holds_back_only_its_own_sweep(world):
    world.node("box", 4)
    world.submit(params={"i": "1..5"}, max_parallel=2)
    other = world.submit()
    assert (list(world.running()), world.job(3).reason) == ([1, 2, other], "MAX_PARALLEL")
    world.end(1)
    assert list(world.running()) == [2, 3, other]


def test_a_failure_fails_its_dependants_and_retry_brings_them_back(world):
    world.join("w")
    first = world.submit(scripts=["1.sh", "2.sh", "3.sh"], chain=True)
    anyhow, after = world.submit(after_any=first), world.submit(after=3)
    world.end(first, pb.OUTCOME_FAILED)
    assert [world.job(i).reason for i in (2, 3, after)] == ["DEPENDENCY_FAILED"] * 3
    assert world.job(2).message.startswith("depends on job 1, which failed")
    assert order_of_starts(world) == [anyhow]
    world.restart()
    world.join("w")
    with pytest.raises(StateError, match="gpuqctl retry 1 2"):
        world.retry(2)
    assert world.retry(first) == [1, 2, 3, after]
    assert order_of_starts(world) == [1, 2, 3, after]


def test_a_long_chain_fails_without_recursion(world):
    world.submit(scripts=[f"{i}.sh" for i in range(3000)], chain=True)
    world.cancel(1)
    assert not world.state.jobs.unfinished


def test_each_inherits_parameters_and_follows_its_own_job(world):
    world.node("box", 2)
    world.submit(params={"seed": "0..1"})
    world.submit(each="1-2", name="eval-{seed}-{other}")
    world.end(2)
    assert list(world.running()) == [1, 4]
    assert (world.job(4).name, world.job(4).params) == ("eval-1-{other}", {"seed": "1"})


def test_only_as_many_are_preempted_as_the_waiting_jobs_need(world):
    world.node("box", 4)
    world.submit()
    world.submit(preemptible=True, priority=1)
    world.submit(preemptible=True, params={"i": "1..2"})
    world.submit()
    assert not stopping(world)
    urgent = world.submit(priority=5)
    world.pass_time(5)
    assert stopping(world) == [4]
    world.restart()
    world.node("box", 4)
    assert stopping(world) == [4]
    world.end(4, pb.OUTCOME_INTERRUPTED)
    assert (list(world.running()), world.job(4).state) == ([1, 2, 3, urgent], "QUEUED")
    world.submit(priority=5, params={"i": "1..9"})
    assert stopping(world) == [2, 3]


def test_preemption_for_several_gpus_takes_the_cheapest_node_or_none(world):
    world.node("a", 3)
    world.node("b", 3)
    world.submit(worker="a", preemptible=True, params={"i": "1..3"})
    world.submit(worker="b")
    world.submit(worker="b", preemptible=True)
    world.submit(gpus=3, priority=1, worker="b")
    assert not stopping(world)
    world.cancel(6)
    pair = world.submit(gpus=2, priority=1)
    assert stopping(world) == [5]
    world.end(5, pb.OUTCOME_INTERRUPTED)
    assert world.running()[pair].startswith("b-")


def test_no_job_is_preempted_for_one_behind_it_in_a_workers_line(world):
    world.join("w")
    world.submit(worker="w", preemptible=True)
    world.submit(worker="w", priority=1)
    assert not stopping(world)


def test_a_worker_runs_only_the_users_it_allows(world):
    world.join("w", allowed_users=["ann"])
    refused, allowed = world.submit("bob"), world.submit("ann")
    assert list(world.running()) == [allowed]
    assert world.job(refused).message == "user bob is allowed on none of 1 worker"


@pytest.mark.parametrize("ending", ["rejected", "timed out", "worker died"])
def test_a_review_that_ends_without_approval_requeues_the_job_at_no_cost(world, ending):
    world.join("owned", approval_timeout_seconds=60)
    job = world.submit(no_requeue=True)
    assert world.job(job).state == "PENDING_REVIEW"
    if ending == "rejected":
        world.apply(reviews.on_review, Caller("nodes"), job, False)
    world.silent |= {"owned"} if ending == "worker died" else set()
    world.pass_time(61)
    assert world.job(job).state == "QUEUED"
    assert world.job(job).attempts[0].outcome == ("LOST" if world.silent else "REJECTED")
    assert world.silent or world.job(job).reason == "REJECTED"
    world.join("other")
    assert world.running() == {job: "other"}


def test_cancel_ends_a_review_at_once_and_a_strangers_token_decides_nothing(world):
    world.join("owned", approval_timeout_seconds=60)
    job = world.submit("ann")
    with pytest.raises(PermissionDeniedError):
        world.apply(reviews.on_review, Caller("other-node"), job, True)
    world.cancel(job)
    assert world.job(job).state == "CANCELLED"
    with pytest.raises(StateError, match="CANCELLED, not PENDING_REVIEW"):
        world.apply(reviews.on_review, ADMIN, job, True)


def test_filters_change_only_the_callers_jobs_and_others_ids_are_refused(world):
    ann, bob = world.submit("ann", name="x1"), world.submit("bob", name="x2")
    with pytest.raises(PermissionDeniedError, match="belongs to bob"):
        world.cancel("1-2", Caller("ann"))
    assert world.cancel(Jobs(name="x*")) == []
    assert [job.id for job in world.cancel(Jobs(name="x*"), Caller("ann"))] == [ann]
    assert [job.id for job in world.cancel(Jobs(name="x*", all_users=True))] == [bob]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"after": 7}, "there is no job 7"),
        ({"each": "1-3"}, "there is no job 2"),
        ({"inputs": {"x": "job:9"}}, "there is no job 9"),
        ({"resume_from": 1}, "no good checkpoint"),
        ({"params": {"a": "1..1000", "b": "1..1000"}}, "1,000,000 jobs, and the limit is 100,000"),
        ({"params": {"a": "5..1"}}, "malformed"),
        ({"params": {"a": "0.1..0.5"}}, "malformed"),
        ({"params": {"a": "1,,2"}}, "malformed"),
        ({"params": {"a b": "1"}}, "needs a name"),
        ({"params": {"a": "1", "A": "2"}}, "given twice"),
        ({"params": {"a": ["x", "y" * 200]}, "name": "{a}"}, "the limit is 128"),
        ({"classes": ["x"], "worker": "w"}, "leave one out"),
        ({"no_requeue": True, "retries": 2}, "contradicts --retries"),
        ({"no_requeue": True, "preemptible": True}, "contradicts --preemptible"),
        ({"after": 1, "after_any": 1}, "keep one"),
        ({"chain": True}, "two or more scripts"),
        ({"each": 1, "inputs": {"previous": 1}}, "two inputs are named previous"),
        ({"inputs": {"../x": 1}}, "not a valid input name"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "choose GPUs with --gpus"),
        ({"env": {"BIG": "x" * 300_000}}, "the limit is 256 KiB"),
        ({"classes": [f"c{i}" for i in range(17)]}, "at most 16 classes"),
        ({"vram": "24"}, "like 24G"),
        ({"scripts": ["../up.sh"]}, "cannot be named"),
        ({"time_limit": float("nan")}, "between 0 and ten years"),
        ({"request_id": "first", "name": "other"}, "different spec"),
    ],
)
def test_a_bad_submit_is_refused_with_the_cause_and_makes_no_job(world, options, cause):
    world.submit(request_id="first")
    before = dict(world.stored)
    with pytest.raises(GpuqError, match=cause):
        world.submit(**options)
    assert world.stored == before


def test_a_line_that_is_moved_before_its_running_job_is_given_up_stays_in_order(world):
    world.join("dead")
    world.submit(worker="dead", params={"i": "1..2"})
    world.join("new")
    world.silent.add("dead")
    world.apply(workers.on_disconnect, "dead")
    world.update(Jobs(on="dead"), target="new")
    assert world.job(2).reason == "IN_LINE"
    world.pass_time(TTL + 1)
    assert order_of_starts(world) == [1, 2]


def test_a_worker_that_needs_no_approval_is_preferred(world):
    world.join("owned", approval_timeout_seconds=60)
    world.join("free", vram=80)
    assert world.job(world.submit()).worker == "free"


def test_a_preemptible_job_does_not_give_way_to_one_of_its_own_priority():
    world = World()
    world.join("small", vram=8)
    world.submit(preemptible=True)  # It would give way, but its GPU is of no use.
    world.join("large")
    running = world.submit(preemptible=True, priority=3)
    world.submit(priority=3, vram="20G")
    assert world.running()[running] == "large" and not world.state.jobs[running].stop
