"""The rules that let two releases work side by side."""

import pytest

from gpuq_coordinator.rules.events import workers
from gpuq_sdk.errors import StateError
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1 import job_pb2 as pb
from tests.unit.coordinator.rules.world import World


def test_a_worker_of_another_release_gets_no_job():
    world = World()
    world.join("old", version="other")
    job = world.submit()
    assert world.job(job).reason == "NEEDS_NEWER_WORKER"
    assert "`gpuqctl upgrade old`" in world.job(job).message
    world.join("new")
    assert world.running() == {job: "new"}


def test_it_finishes_its_job_and_takes_the_next_once_it_is_upgraded():
    world = World()
    world.join("w")
    running = world.submit()
    waiting = world.submit()
    world.version = "next"
    world.restart()
    world.join("w")
    world.save(running)
    world.end(running)
    assert world.job(running).state == "COMPLETED"
    assert world.job(waiting).reason == "NEEDS_NEWER_WORKER"
    world.join("w", version="next")
    assert world.running() == {waiting: "w"}


def test_an_upgrade_is_the_remedy_only_if_the_job_could_then_run():
    world = World()
    world.join("old", version="other", network="lab")
    job = world.submit(nodes=2)
    assert world.job(job).reason == "NO_MATCHING_WORKER"
    world.join("new", network="lab")
    assert world.job(job).reason == "NEEDS_NEWER_WORKER"


def test_a_worker_is_admitted_if_the_two_share_a_protocol():
    world = World()
    world.join("w")
    hello = world.hello("w")
    hello.newest_protocol = 7
    world.apply(workers.on_hello, "nodes", hello)
    hello.protocol = 2
    with pytest.raises(StateError, match="upgrade the coordinator"):
        world.apply(workers.on_hello, "nodes", hello)


def test_unknown_states_and_outcomes_are_shown_and_a_workers_is_never_passed_on():
    shown = to_json(Job.of(pb.Job(state=40, attempts=[pb.Attempt(outcome=41)])))
    assert (shown["state"], shown["attempts"][0]["outcome"]) == ("40", "41")
    world = World()
    world.join("newer")
    world.end(job := world.submit(), 41)
    assert world.job(job).attempts[0].outcome == "LOST"
