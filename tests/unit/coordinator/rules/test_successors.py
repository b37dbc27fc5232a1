"""Who prepares a job that is about to lose its node, and where a job goes whose bytes are cached."""

import pytest

from gpuq_coordinator.rules.events import admin
from gpuq_coordinator.rules.events.data import downloads, uploads
from gpuq_coordinator.rules.model.records import Caller
from gpuq_coordinator.rules.views import dispatch, roster
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.errors import FencedError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import Readings
from gpuq_sdk.v1.fleet_service_pb2 import SetDrainRequest
from tests.unit.coordinator.rules.world import TTL, World

NODES = Caller("nodes")
LATE = TTL / 5 + 2


def save(world, job, size=GIB, uploaded=None):
    """Commits a checkpoint of the job's open attempt, and returns it."""
    record = world.state.jobs[job]
    scope = api.Scope(fence={"job_id": job, "generation": len(record.attempts)})
    name = f"{job:08x}{record.last_checkpoint:08x}"
    world.apply(uploads.on_begin_upload, NODES, api.BeginUploadRequest(scope=scope), name * 3)
    snapshot = pb.Snapshot(id=name, manifest_hash=bytes(32), digest=name.encode() * 2, bytes=size)
    snapshot.uploaded_bytes = size if uploaded is None else uploaded
    request = api.CommitUploadRequest(
        scope=scope, upload_id=name, snapshot=snapshot, checkpoint=True, verdict=api.VERDICT_SAVED
    )
    world.apply(uploads.on_commit_upload, NODES, request)
    return snapshot


def training(*idle, offer=None, **options):
    """A job with a checkpoint on `old`, and some idle workers."""
    world = World()
    world.join("old")
    job = world.submit(**options)
    checkpoint = save(world, job)
    for name in idle:
        world.join(name, **(offer or {}))
    return world, job, checkpoint


def next_jobs(world):
    return {name: w.next_job for name, w in world.state.workers.items() if w.next_job}


def sent_to(world, name):
    return dispatch.assignments(world.state, world.now, world.state.workers[name], ())


def fall_silent(world, *names):
    world.silent.update(names)
    world.pass_time(LATE)


def drain(world, target, now=False):
    world.apply(admin.on_set_drain, SetDrainRequest(target=target, drained=True, now=now))
    world.pass_time(1)


def sign(world, job, snapshot, caller=NODES):
    scope = api.Scope(fence={"job_id": job})
    return world.apply(downloads.on_sign_download, caller, scope, snapshot.id, "download")


def test_one_idle_worker_prepares_a_silent_workers_job_and_then_gets_it():
    world, job, checkpoint = training("a", "b")
    world.pass_time(2 * TTL)
    assert not next_jobs(world)
    with pytest.raises(FencedError):
        sign(world, job, checkpoint)

    fall_silent(world, "old")
    assert next_jobs(world) == {"a": job} and len(world.job(job).attempts) == 1
    message = sent_to(world, "a")
    assert not message.assignments and message.next.launch.checkpoints[0].id == checkpoint.id
    assert sign(world, job, checkpoint)
    with pytest.raises(FencedError):
        sign(world, job, checkpoint, Caller("strangers"))

    world.pass_time(TTL)
    assert world.running() == {job: "a"} and not next_jobs(world)


def test_the_successor_loses_its_access_when_the_old_worker_returns():
    world, job, checkpoint = training("a")
    fall_silent(world, "old")
    world.silent.clear()
    world.pass_time(1)
    assert not next_jobs(world) and world.running() == {job: "old"}
    with pytest.raises(FencedError):
        sign(world, job, checkpoint)


def test_other_jobs_take_the_successor_last_and_do_not_wait_for_it():
    world, job, _ = training("a", "b")
    fall_silent(world, "old")
    first = world.submit()
    assert world.running()[first] == "b" and next_jobs(world) == {"a": job}
    second = world.submit()
    assert world.running()[second] == "a" and not next_jobs(world)
    world.end(first)
    world.pass_time(1.5)
    assert next_jobs(world) == {"b": job}


def test_jobs_that_lose_their_nodes_together_get_a_successor_each():
    world, job, _ = training()
    world.join("older")
    save(world, other := world.submit())
    for name in "abc":
        world.join(name)
    fall_silent(world, "old", "older")
    assert next_jobs(world) == {"a": job, "b": other}


@pytest.mark.parametrize(
    ("offer", "options"),
    [
        ({"approval_timeout_seconds": 60}, {}),
        ({"allowed_users": ["ada"]}, {}),
        ({"vram": 8}, {"vram": "20G"}),
        ({"vram": 24}, {"worker": "old"}),
        ({"vram": 24}, {"no_requeue": True}),
    ],
)
def test_a_worker_that_would_not_get_the_job_unasked_does_not_prepare_it(offer, options):
    world, _, _ = training("a", offer=offer, **options)
    fall_silent(world, "old")
    assert not next_jobs(world)


def test_a_successor_is_told_neither_the_command_nor_a_secret(tmp_path):
    (listing := tmp_path / "requirements.txt").write_text("kit")
    world, _, _ = training(
        "a",
        command=["classified"],
        requirements=listing,
        secrets={"KEY": "classified"},
        setup="classified",
        on_resume="classified",
    )
    fall_silent(world, "old")
    message = sent_to(world, "a")
    assert message.next.launch.spec.requirements.strip() == "kit"
    assert b"classified" not in message.SerializeToString()


def test_a_drained_job_is_warmed_once_and_again_with_its_newest_checkpoint_when_it_must_go():
    world, job, first = training("a")
    drain(world, "old")
    successor = world.state.workers["a"]
    assert roster.describe_worker(world.state, 0, successor).message.startswith("is fetching")
    world.tell("a", cached=[first.digest])
    assert roster.describe_worker(world.state, 0, successor).message.startswith("has the files")

    world.end(world.submit())
    newest = save(world, job)
    world.pass_time(TTL)
    assert not next_jobs(world)
    drain(world, "old", now=True)
    assert sent_to(world, "a").next.launch.checkpoints[0].id == newest.id


def test_a_job_that_finishes_on_its_drained_node_is_prepared_no_longer():
    world, job, _ = training("a")
    drain(world, "old")
    world.end(job)
    assert not next_jobs(world) and not world.state.workers.sent_ahead


def test_a_job_goes_to_the_node_that_holds_the_most_of_its_bytes():
    world, job, older = training("empty", "older", "newest")
    newest = save(world, job, uploaded=GIB // 10)
    world.tell("older", cached=[older.digest])
    world.tell("newest", cached=[newest.digest])
    for expected in ("newest", "older", "empty"):
        world.apply(admin.on_set_drain, SetDrainRequest(target=world.running()[job], drained=True))
        world.end(job, pb.OUTCOME_INTERRUPTED)
        assert world.running() == {job: expected}


def test_a_node_whose_other_worker_has_just_fallen_silent_is_the_last_resort():
    world = World()
    world.node("box", 2)
    checkpoint = save(world, job := world.submit())
    world.tell("box-gpu1", cached=[checkpoint.digest])
    world.join("far")
    fall_silent(world, "box-gpu0")
    assert next_jobs(world) == {"far": job}
    world.pass_time(TTL)
    assert world.running() == {job: "far"}
    other = world.submit()
    assert world.running()[other] == "box-gpu1"


def test_a_worker_whose_own_heartbeat_is_late_gets_no_job_until_it_is_heard():
    world = World()
    world.join("w")
    fall_silent(world, "w")
    job = world.submit()
    assert world.job(job).reason == "WORKERS_UNAVAILABLE"
    world.silent.clear()
    world.pass_time(0.5)
    assert world.running() == {job: "w"}


def test_a_job_with_several_gpus_prefers_a_node_without_review_to_one_with_its_bytes():
    world = World()
    world.node("old", 2)
    checkpoint = save(world, job := world.submit(gpus=2))
    world.node("careful", 2, approval_timeout_seconds=60)
    world.node("open", 2)
    world.tell("careful-gpu0", cached=[checkpoint.digest])
    drain(world, "old")
    assert next_jobs(world) == {"open-gpu0": job}
    world.end(job, pb.OUTCOME_INTERRUPTED)
    assert world.running() == {job: "open-gpu0"}


def test_cached_saves_count_as_free_disk():
    world = World()
    world.join("w")
    job = world.submit(disk="150G")
    readings = Readings(disk_free_bytes=100 * GIB, disk_reclaimable_bytes=60 * GIB)
    world.apply(lambda state, now: state.workers.set_readings(state.workers["w"], readings))
    assert world.running() == {job: "w"}
