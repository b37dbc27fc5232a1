"""The rules that let two releases work side by side."""

import pytest

from gpuq_coordinator.rules.events import submit, workers
from gpuq_sdk.contract import features
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest
from tests.unit.coordinator.rules.world import ADMIN, World


def test_a_worker_of_an_earlier_release_gets_no_job():
    world = World()
    world.join("old", features=features.OF_WORKERS - {features.KEEP_ALL})
    job = world.submit()
    assert world.job(job).reason == "NEEDS_NEWER_WORKER" and "upgrade" in world.job(job).message
    world.join("new")
    assert world.running() == {job: "new"}


def test_a_field_that_the_coordinator_does_not_know_is_refused():
    later = pb.JobSpec(command=["true"]).SerializeToString() + b"\xf8\x07\x01"
    request = SubmitJobRequest(spec=pb.JobSpec.FromString(later))
    with pytest.raises(InvalidArgumentError, match="upgrade the coordinator"):
        World().apply(submit.on_submit, ADMIN, request, b"entropy")


def test_a_worker_is_admitted_if_the_two_share_a_protocol():
    assert workers.agreed_protocol(wire.Hello(protocol=1)) == 1
    assert workers.agreed_protocol(wire.Hello(protocol=1, newest_protocol=7)) == 1
    with pytest.raises(StateError, match="upgrade the coordinator"):
        workers.agreed_protocol(wire.Hello(protocol=2, newest_protocol=7))


def test_unknown_states_and_outcomes_are_shown_and_a_workers_is_never_passed_on():
    shown = to_json(Job.of(pb.Job(state=40, attempts=[pb.Attempt(outcome=41)])))
    assert (shown["state"], shown["attempts"][0]["outcome"]) == ("40", "41")
    world = World()
    world.join("newer")
    world.end(job := world.submit(), 41)
    assert world.job(job).attempts[0].outcome == "LOST"
