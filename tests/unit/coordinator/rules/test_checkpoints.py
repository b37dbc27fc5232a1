"""Which checkpoints a job keeps, and what they do for its count of losses."""

import pytest

from gpuq_coordinator.rules.events.data import merges
from gpuq_coordinator.rules.lifecycle.checkpoints import DEFAULT_KEPT, MAX_UNREAD
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.worker_service_pb2 import StartingPoint
from tests.unit.coordinator.rules.world import World


def running(**options):
    world = World()
    world.join("only")
    return world, world.submit(**options)


def numbers(world, job):
    return [each.number for each in world.job(job).checkpoints]


def lose(world, job):
    world.end(job, pb.OUTCOME_LOST)
    while world.job(job).state == "QUEUED":
        world.pass_time(5)


def test_a_checkpoint_that_a_waiting_job_will_resume_from_is_not_pushed_out():
    world, first = running(keep_checkpoints=1)
    world.save(first)
    borrower = world.submit(resume_from=first, resume_checkpoint=1)
    for _ in range(2):
        world.save(first)
    assert numbers(world, first) == [3, 1]
    world.cancel(borrower)
    world.save(first)
    assert numbers(world, first) == [4]


@pytest.mark.parametrize(
    ("verdict", "is_progress", "pushes_out"),
    [
        (api.VERDICT_LOGS, False, False),
        (api.VERDICT_RESULTS, True, False),
        (api.VERDICT_REDONE, False, True),
        (api.VERDICT_SAVED, True, True),
    ],
)
def test_only_progress_resets_the_losses_and_only_a_save_pushes_out_another(
    verdict, is_progress, pushes_out
):
    world, job = running()
    world.save(job)
    for _ in range(15):
        if world.job(job).state == "RUNNING":
            world.save(job, verdict)
            lose(world, job)
    assert world.job(job).state == ("RUNNING" if is_progress else "FAILED")
    assert (1 not in numbers(world, job)) == pushes_out


def test_of_many_ignored_checkpoints_the_first_and_the_longest_are_kept():
    world, job = running()
    world.save(job, run_seconds=5)
    for number in range(1, 40):
        lose(world, job)
        start = StartingPoint(number=number, ignored=True)
        world.save(job, start=start, run_seconds=9000 if number == 6 else 60)
    kept = numbers(world, job)
    assert {1, 7} <= set(kept) and len(kept) <= DEFAULT_KEPT + MAX_UNREAD


@pytest.mark.parametrize(
    ("options", "was_read", "outcomes"),
    [({}, False, 2), ({}, True, 2), ({"no_requeue": True}, False, 1)],
)
def test_a_failure_among_restored_files_gets_one_free_attempt(options, was_read, outcomes):
    world, job = running(**options)
    world.save(job)
    world.end(job, pb.OUTCOME_FAILED, failed_on_restored_files=True, read_checkpoint=was_read)
    if world.job(job).state == "RUNNING":
        world.end(job, pb.OUTCOME_FAILED)
    assert (world.job(job).state, world.job(job).attempt) == ("FAILED", outcomes)
    assert numbers(world, job) == [1]


def test_with_start_over_the_last_checkpoint_of_an_earlier_attempt_is_kept():
    world, job = running(start_over=True)
    world.save(job)
    lose(world, job)
    for _ in range(5):
        world.save(job)
    assert numbers(world, job) == [6, 5, 4, 1]


def test_a_checkpoint_is_left_as_it_is_while_the_job_may_still_ignore_it():
    world, job = running()
    world.save(job)
    lose(world, job)
    for _ in range(3):
        world.save(job, api.VERDICT_LOGS, start=StartingPoint(number=1))
    assert [(each.number, each.attempt) for each in world.job(job).checkpoints] == [(2, 2), (1, 1)]


def test_a_lone_members_checkpoint_needs_no_merge_and_leaves_nothing_to_collect():
    world = World()
    world.join("w")
    job = world.submit()
    collected = set()
    world.committed = lambda changes: collected.update(changes.jobs_to_collect)
    world.save(job)
    assert world.job(job).checkpoint.number == 1
    assert not merges.is_due(world.state, job)
    world.end(job)
    assert not collected
