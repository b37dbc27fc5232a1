"""Costs that must not grow faster than the work, and parsers that must survive any bytes."""

import sys
import tempfile
import tracemalloc
from contextlib import suppress

import pytest
import zstandard
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from gpuq_coordinator.rules import jobs, submit, timers, uploads, views
from gpuq_sdk import join as joins
from gpuq_sdk.errors import DamagedError, InvalidArgumentError, StateError
from gpuq_sdk.snapshot import cuts, layout
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.units import MIB
from gpuq_sdk.v1.fleet_pb2 import Join
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.job_service_pb2 import SubmitJobRequest
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_FOLDER, Manifest
from gpuq_sdk.v1.snapshot_service_pb2 import BeginUploadRequest, CommitUploadRequest, Scope
from tests.unit.test_wholeness import as_safetensors, as_zip
from tests.unit.world import ADMIN, World

DAMAGE = st.lists(st.tuples(st.integers(-150, 150), st.binary(min_size=1, max_size=8)), max_size=4)


def damaged(content, damage):
    changed = bytearray(content)
    for at, data in damage:
        at %= len(content)
        changed[at : at + len(data)] = data
    return bytes(changed)


def looks_to_list_pinned_jobs(count, monkeypatch):
    world = World()
    world.join("a")
    world.submit()
    for options in ({"vram": "80G"}, {}):
        for _ in range(count):
            world.submit(worker="a", **options)
    looks, needs_of = [], jobs.needs_of
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "needs_of", lambda *args: looks.append(1) or needs_of(*args))
        views.describe_all(world.state, world.now, world.state.jobs.values())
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
    return lambda: world.apply(timers.tick)


def send_one_more_workdir(count):
    world = World()

    def send(number):
        request = SubmitJobRequest(spec={"command": ["train"], "workdir": True})
        job = world.apply(submit.submit, ADMIN, request, b"entropy").jobs[0]
        scope, upload_id = Scope(job_id=job.id, input="."), f"{number:016x}"
        begin = BeginUploadRequest(scope=scope, hints=[b"the same folder"])
        opened = world.apply(uploads.begin, ADMIN, begin, upload_id * 3)
        assert [each.id for each in opened.upload.parents] == [f"{number - 1:016x}"] * (number > 0)
        snapshot = Snapshot(id=upload_id, manifest_hash=bytes(32), digest=bytes(32))
        commit = CommitUploadRequest(scope=scope, upload_id=upload_id, snapshot=snapshot)
        world.apply(uploads.commit, ADMIN, commit)

    for number in range(count - 1):
        send(number)
    world.restart()
    send(count - 1)
    return lambda: send(count)


@pytest.mark.parametrize(
    "set_up", [place_a_job_among_sweeps, tick_after_workers_have_left, send_one_more_workdir]
)
def test_ten_times_as_much_history_costs_no_more_work(set_up):
    few, many = (lines_run_by(set_up(count)) for count in (30, 300))
    assert many <= 1.1 * few


@given(st.sampled_from([as_zip, as_safetensors]), DAMAGE)
def test_a_damaged_tensor_file_is_cut_into_pieces_that_add_up_in_bounded_memory(kind, damage):
    content = damaged(kind(bytes(MIB + 1)), damage)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        tracemalloc.start()
        try:
            lengths = list(cuts.pieces(file, len(content)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sum(lengths) == len(content) and min(lengths) > 0 and peak < 64 * MIB


@given(DAMAGE)
def test_a_damaged_manifest_is_refused_or_names_only_safe_paths(damage):
    manifest = Manifest(version=manifests.VERSION, chunks=[{"size": 9}], deleted=[b"gone"])
    manifest.entries.add(path=b"out", home=b"out", kind=ENTRY_KIND_FOLDER)
    piece = {"size": 9}
    manifest.entries.add(path=b"out/a", home=b"out/a", kind=ENTRY_KIND_FILE, size=9, pieces=[piece])
    plain = damaged(manifest.SerializeToString(), damage)
    try:
        read = manifests.decode(zstandard.compress(plain), blake3(plain).digest())
        manifests.validate(read)
        paths = [entry.path for entry in layout.in_job_folder(read)] + [*read.deleted]
    except (DamagedError, StateError):
        assert damage
    else:
        assert all(map(manifests.is_safe_path, paths))


@given(DAMAGE)
def test_a_damaged_join_string_is_refused_or_has_all_its_parts(damage):
    text = joins.encode(Join(addresses=["127.0.0.1:7440"], ca=bytes(40), token="secret"))
    with suppress(InvalidArgumentError):
        join = joins.decode(damaged(text.encode(), damage).decode(errors="surrogateescape"))
        assert join.addresses and join.ca and join.token
