"""The rules that let two releases work side by side."""

import pytest

from gpuq_coordinator.rules.events import submit, uploads, workers
from gpuq_coordinator.rules.model.records import Caller
from gpuq_sdk import features
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.models import Job, to_json
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import snapshot_service_pb2 as snapshots
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest
from tests.unit.coordinator.rules.world import ADMIN, World


def commit_checkpoint(world, job_id, **fields):
    fence = wire.Fence(job_id=job_id, generation=world.job(job_id).attempt)
    scope, nodes = snapshots.Scope(fence=fence), Caller("nodes")
    begin = snapshots.BeginUploadRequest(scope=scope)
    upload = world.apply(uploads.on_begin_upload, nodes, begin, f"{world.revision:016x}" * 3).upload
    snapshot = pb.Snapshot(id=upload.id, manifest_hash=bytes(32), digest=bytes(32), **fields)
    commit = snapshots.CommitUploadRequest(
        scope=scope, upload_id=upload.id, snapshot=snapshot, checkpoint=True
    )
    world.apply(uploads.on_commit_upload, nodes, commit)


@pytest.mark.parametrize(
    "option",
    [
        {"save": "out"},
        {"on_resume": "-r"},
        {"setup": "make"},
        {"stop_signal": "INT"},
        {"silence_limit": 5},
    ],
)
def test_a_job_waits_for_a_worker_that_can_honour_its_options(option):
    world = World()
    world.join("old", features=[])
    job, plain = world.submit(**option), world.submit(keep_checkpoints=5, stop_signal="TERM")
    assert world.running() == {plain: "old"}
    assert world.job(job).reason == "NEEDS_NEWER_WORKER" and "upgrade" in world.job(job).message
    assert "keeps only output/" in world.job(plain).notes[0]
    world.join("new")
    assert world.running()[job] == "new"


def test_among_idle_workers_the_newer_release_is_chosen():
    world = World()
    world.join("old", features=[], vram=8)
    world.join("new", vram=80)
    assert world.running() == {} and world.submit() and world.running() == {1: "new"}


def test_a_checkpoint_with_files_outside_output_is_not_restored_by_an_older_worker():
    world = World()
    world.join("new")
    first = world.submit()
    commit_checkpoint(world, first)
    borrower = world.submit(resume_from=first)
    assert world.state.cluster.features == []
    commit_checkpoint(world, first, outside_output=True)
    assert world.state.cluster.features == [features.SAVED_PATHS]
    world.join("old", features=[])
    world.end(first, pb.OUTCOME_INTERRUPTED)
    assert world.running() == {first: "new"} and world.job(borrower).reason == "WORKERS_BUSY"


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


def test_a_checkpoint_that_a_waiting_job_will_resume_from_is_not_pushed_out():
    world = World()
    world.join("only")
    first = world.submit(keep_checkpoints=1)
    commit_checkpoint(world, first)
    borrower = world.submit(resume_from=first, resume_checkpoint=1)
    for _ in range(2):
        commit_checkpoint(world, first)
    assert [each.number for each in world.job(first).checkpoints] == [3, 1]
    world.cancel(borrower)
    commit_checkpoint(world, first)
    assert [each.number for each in world.job(first).checkpoints] == [4]
