"""Who may write a job's snapshots, and which of them the store must keep."""

import itertools

import pytest

from gpuq_coordinator.rules.events import timers
from gpuq_coordinator.rules.events.data import downloads, uploads
from gpuq_coordinator.rules.lifecycle.endings.budgets import MAX_LOSSES
from gpuq_coordinator.rules.model.records import Caller
from gpuq_coordinator.rules.views import retention
from gpuq_sdk.errors import FencedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.job_service_pb2 import ReceiveOutputRequest
from gpuq_sdk.v1.snapshot_service_pb2 import (
    VERDICT_SAVED,
    BeginUploadRequest,
    CommitUploadRequest,
    Scope,
)
from tests.unit.coordinator.rules.world import ADMIN, World

NODES = Caller("nodes")
upload_ids = (f"{number:016x}" for number in itertools.count(1))


@pytest.fixture
def world():
    world = World()
    world.join("a")
    return world


def scope_of(job, attempt):
    return Scope(fence={"job_id": job, "generation": attempt})


def begin(world, job, attempt=1, parent="", caller=NODES):
    request = BeginUploadRequest(scope=scope_of(job, attempt), parent_id=parent)
    return world.apply(uploads.on_begin_upload, caller, request, next(upload_ids) * 3).upload.id


def save(world, job, attempt=1):
    upload = begin(world, job, attempt)
    snapshot = pb.Snapshot(id=upload, manifest_hash=bytes(32), digest=upload.encode() * 2)
    request = CommitUploadRequest(
        scope=scope_of(job, attempt),
        upload_id=upload,
        snapshot=snapshot,
        checkpoint=True,
        verdict=VERDICT_SAVED,
    )
    world.apply(uploads.on_commit_upload, NODES, request)
    return upload


def kept(world, job):
    return set(world.apply(retention.live_in, job).snapshots)


def test_an_earlier_attempt_cannot_write_even_from_the_worker_that_runs_the_current_one(world):
    job = world.submit()
    world.end(job, pb.OUTCOME_LOST)
    assert world.running() == {job: "a"} and begin(world, job, attempt=2)
    with pytest.raises(FencedError):
        begin(world, job, attempt=1)


def test_the_token_of_another_machine_cannot_write(world):
    with pytest.raises(FencedError):
        begin(world, world.submit(), caller=Caller("other nodes"))


def test_a_job_that_saves_between_its_losses_is_never_given_up(world):
    job = world.submit()
    for attempt in range(1, MAX_LOSSES + 2):
        save(world, job, attempt)
        world.end(job, pb.OUTCOME_LOST)
    assert world.job(job).state == "RUNNING"


def test_an_upload_keeps_its_parent_in_the_store_after_the_job_has_dropped_it(world):
    job = world.submit()
    parent = save(world, job)
    begin(world, job, parent=parent)
    del world.state.jobs[job].checkpoints[:]
    assert kept(world, job) == {parent}


def test_a_replaced_checkpoint_stays_in_the_store_while_it_is_being_read(world):
    job = world.submit(keep_checkpoints=1)
    first, request = save(world, job), ReceiveOutputRequest(job_id=job)
    download, _ = world.apply(downloads.on_receive_output, ADMIN, request, "reader")
    # The reader stalls until its pin has expired, and then goes on.
    world.now = download.expires_at + 60
    world.apply(timers.on_tick)
    assert "reader" not in world.state.downloads
    world.apply(downloads.on_download_progress, "reader", download)
    second = save(world, job)
    assert kept(world, job) == {first, second}
    world.apply(downloads.on_download_end, "reader")
    assert kept(world, job) == {second}
