"""A job or a pool that an earlier release has stored goes on as one of today's."""

import pytest

from gpuq_coordinator.etcd import migrate
from gpuq_coordinator.rules.events.data import uploads
from gpuq_coordinator.rules.model.records import Caller, Table
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.records_pb2 import JobRecord, PoolRecord
from tests.unit.coordinator.rules.world import World, copy

UPLOAD = "0123456789abcdef"


def upgraded_during_an_upload():
    world = World()
    world.join("w")
    job = world.submit()
    record = world.stored[Table.JOBS, job]
    del record.members[:]
    record.upload.id = UPLOAD
    migrate.job(record, {})
    world.version = "next"
    world.restart()
    world.join("w")
    return world, job


@pytest.mark.parametrize(("no_progress", "losses"), [(False, 0), (True, 3)])
def test_an_upload_that_began_before_the_upgrade_is_committed_after_it(no_progress, losses):
    world, job = upgraded_during_an_upload()
    world.state.jobs[job].losses = 3
    request = api.CommitUploadRequest(
        scope={"fence": {"job_id": job, "generation": 1}},
        upload_id=UPLOAD,
        snapshot=pb.Snapshot(id=UPLOAD, manifest_hash=bytes(32), digest=bytes(32)),
        checkpoint=True,
        result=True,
        no_progress=no_progress,
    )
    migrate.commit(request)
    world.apply(uploads.on_commit_upload, Caller("nodes"), request)
    world.end(job)
    record = world.stored[Table.JOBS, job]
    assert record.state == pb.JOB_STATE_COMPLETED
    assert record.checkpoints[0].id == record.result.id == UPLOAD
    assert record.losses == losses


def test_a_record_of_todays_stays_as_it_is():
    world = World()
    for name in "abc":
        world.join(name, network="lab")
    world.submit(nodes=2)
    lone = world.submit()
    for step in (world.save, world.end):
        step(lone)
        for job in (1, lone):
            record = world.stored[Table.JOBS, job]
            assert migrate.job(copy(record), {}) == record


def test_the_first_releases_job_gets_numbers_a_size_and_its_node():
    attempt = {"worker": "w", "started_at": {"seconds": 5}, "finished_at": {"seconds": 65}}
    old = JobRecord(attempts=[attempt], checkpoints=[{"bytes": 9}, {"bytes": 7}])
    job = migrate.job(old, {"w": "box"})
    assert [each.number for each in job.checkpoints] == [2, 1]
    assert job.stored_bytes == 9
    assert list(job.attempts[0].shares) == [pb.Share(node="box", gpus=1, seconds=60)]


def test_the_flags_of_a_groups_parts_become_verdicts():
    members = [
        {"checkpoint": {"snapshot": {"id": "a"}, "logs_only": flag}} for flag in (True, False)
    ]
    job = migrate.job(JobRecord(attempts=[{}], members=members), {})
    assert [each.checkpoint.verdict for each in job.members] == [
        api.VERDICT_LOGS,
        api.VERDICT_SAVED,
    ]


@pytest.mark.parametrize(
    ("stored", "is_trusted", "image"),
    [
        ({"provider": "ec2", "image": "ami-1"}, True, ""),
        ({"provider": "ec2", "trusted": False}, False, ""),
        ({"provider": "vast", "image": "python:3.12"}, False, "python:3.12"),
        ({"provider": "vast"}, False, "nvidia/cuda:12.8.1-base-ubuntu24.04"),
    ],
)
def test_a_pool_keeps_its_providers_trust_and_image(stored, is_trusted, image):
    spec = migrate.pool(PoolRecord(spec=stored)).spec
    assert (spec.trusted, spec.container_image) == (is_trusted, image)
