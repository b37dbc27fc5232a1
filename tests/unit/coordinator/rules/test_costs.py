"""Costs that must not grow with the queue or with the cluster's history."""

import sys

import pytest

from gpuq_coordinator.rules.events import submit, timers
from gpuq_coordinator.rules.events.data import uploads
from gpuq_coordinator.rules.model import requirements
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest
from gpuq_sdk.v1.snapshot_service_pb2 import BeginUploadRequest, CommitUploadRequest, Scope
from tests.unit.coordinator.rules.world import ADMIN, World


def looks_to_list_pinned_jobs(count, monkeypatch):
    world = World()
    world.join("a")
    world.submit()
    for options in ({"vram": "80G"}, {}):
        for _ in range(count):
            world.submit(worker="a", **options)
    looks, needs_of = [], requirements.needs_of
    with monkeypatch.context() as patch:
        patch.setattr(requirements, "needs_of", lambda *args: looks.append(1) or needs_of(*args))
        describe.with_reasons(world.state, world.now, world.state.jobs.values())
    return len(looks)


def test_listing_pinned_jobs_behind_some_that_do_not_fit_costs_in_proportion(monkeypatch):
    few, many = (looks_to_list_pinned_jobs(count, monkeypatch) for count in (5, 50))
    assert 0 < many <= 10 * few


def lines_run_by(work):
    """Counts the lines of Python that are run, which is work that no clock disturbs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


def place_a_job_among_sweeps(count):
    world = World()
    world.join("a")
    for _ in range(count):
        world.submit(params={"seed": "1..3"}, max_parallel=1)
    return lambda: world.end(1)


def tick_after_workers_have_left(count):
    world = World()
    for name in map("gone{}".format, range(count)):
        world.join(name)
        world.tell(name, leaving=True)
    world.pass_time(1)
    return lambda: world.apply(timers.on_tick)


def send_one_more_workdir(count):
    world = World()

    def send(number):
        request = SubmitJobRequest(spec={"command": ["train"], "workdir": True})
        job = world.apply(submit.on_submit, ADMIN, request, b"entropy").jobs[0]
        scope, upload_id = Scope(job_id=job.id, input="."), f"{number:016x}"
        begin = BeginUploadRequest(scope=scope, hints=[b"the same folder"])
        opened = world.apply(uploads.on_begin_upload, ADMIN, begin, upload_id * 3)
        assert [each.id for each in opened.upload.parents] == [f"{number - 1:016x}"] * (number > 0)
        snapshot = Snapshot(id=upload_id, manifest_hash=bytes(32), digest=bytes(32))
        commit = CommitUploadRequest(scope=scope, upload_id=upload_id, snapshot=snapshot)
        world.apply(uploads.on_commit_upload, ADMIN, commit)

    for number in range(count - 1):
        send(number)
    world.restart()
    send(count - 1)
    return lambda: send(count)


@pytest.mark.parametrize(
    "set_up", [place_a_job_among_sweeps, tick_after_workers_have_left, send_one_more_workdir]
)
def test_ten_times_as_much_history_costs_no_more_work(set_up, monkeypatch):
    monkeypatch.setattr(World, "is_checked", False)
    few, many = (lines_run_by(set_up(count)) for count in (30, 300))
    assert many <= 1.1 * few
