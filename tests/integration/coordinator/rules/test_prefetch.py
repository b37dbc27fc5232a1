import os
from contextlib import ExitStack

import pytest

from gpuq_sdk import join as joins
from gpuq_sdk.errors import FencedError
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1.snapshot_service_pb2 import Scope, SignDownloadRequest
from gpuq_sdk.v1.worker_service_pb2 import Fence
from gpuq_worker.node.cache import Cache
from gpuq_worker.node.state_folder import Node
from tests.rig import until


def cached(rig, node):
    seals = rig.state_dir(node).glob("cache/input-*/seal")
    return sorted(file.name for seal in seals for file in seal.with_name("data").iterdir())


def with_data(rig, name, **options):
    (file := rig.folder / name).write_bytes(os.urandom(100_000))
    return rig.sh(f"cmp input/{name} {file}", inputs={name: file}, **options)


def sign(rig, join, job):
    record = rig.submission(job)
    (snapshot,) = record.inputs.values()
    scope = Scope(fence=Fence(job_id=job))
    request = SignDownloadRequest(
        scope=scope, snapshot_id=snapshot.id, keys=[f"{snapshot.id}/manifest"]
    )
    connection = Connection(joins.decode(join))
    try:
        return connection.call(lambda to: to.snapshots.SignDownload, request).urls
    finally:
        connection.close()


def test_a_busy_worker_fetches_the_inputs_of_its_next_job_and_can_reach_no_others(rig):
    rig.add_worker("w")
    rig.sh(rig.gate())
    first, second = with_data(rig, "first"), with_data(rig, "second")
    assert until(lambda: cached(rig, "w-node")) == ["first"]
    assert rig.job(first).state == "QUEUED"
    assert sign(rig, rig.worker_join, first)
    for join, job in ((rig.worker_join, second), (rig.client.create_token("b", "worker"), first)):
        with pytest.raises(FencedError):
            sign(rig, join, job)

    rig.client.update(first, worker="elsewhere")
    with pytest.raises(FencedError):
        sign(rig, rig.worker_join, first)
    until(lambda: cached(rig, "w-node") == ["first", "second"])
    rig.servers.minio.remove_object("gpuq", next(iter(manifests_of(rig, second))))
    rig.flag("go").touch()
    assert rig.wait(second).state == "COMPLETED"


def manifests_of(rig, job):
    (snapshot,) = rig.submission(job).inputs.values()
    return [key for key in rig.objects() if key.endswith(f"{snapshot.id}/manifest")]


def test_nothing_is_sent_ahead_to_a_worker_that_reviews_jobs_or_does_not_fit(rig):
    rig.add_worker("careful", "--require-approval")
    rig.add_worker("picky", "--allow-user", "ada")
    ada = rig.client_for(rig.client.create_token("ada", "user"))
    rig.client.approve(rig.sh(rig.gate(), worker="careful"))
    ada.submit(["bash", "-c", rig.gate()], worker="picky")
    unwelcome = with_data(rig, "unwelcome")
    (file := rig.folder / "welcome").write_text("data")
    ada.submit(["true"], inputs={"welcome": file}, priority=-1)
    assert until(lambda: cached(rig, "picky-node")) == ["welcome"]
    with pytest.raises(FencedError):
        sign(rig, rig.worker_join, unwelcome)
    assert not cached(rig, "careful-node")


def test_a_download_that_was_called_off_is_resumed_although_its_caller_lingers(tmp_path):
    cache, found = Cache(Node(tmp_path), 0), []

    def break_off(folder, alive):
        (folder / "half").touch()
        raise StoppedError

    with ExitStack() as first, ExitStack() as second:
        with pytest.raises(StoppedError):
            cache.get("input-ab", 1, break_off, lambda: None, first)
        cache.get(
            "input-ab", 1, lambda folder, _: found.extend(os.listdir(folder)), lambda: None, second
        )
    assert found == ["half"]


def test_workers_with_nothing_to_fetch_do_not_keep_others_from_it(rig):
    rig.add_simulated(40)
    rig.client.submit_many(["train"], params={"i": "1..100"}, gpus=1)
    until(lambda: rig.client.cluster().running_jobs == 40)
    rig.add_worker("w", "--class", "small")
    rig.sh(rig.gate(), classes=["small"])
    with_data(rig, "data", classes=["small"])
    assert until(lambda: cached(rig, "w-node")) == ["data"]
