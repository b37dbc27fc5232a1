"""What each release stored opens whole. The folders in tests/fixtures never change."""

import gzip
import io
import json
import struct
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from pyetcd import etcdrpc

from gpuq_cli.local.cluster import Cluster
from gpuq_coordinator.etcd.migrate import FORMAT
from gpuq_sdk import join as joins
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.v1.fleet_service_pb2 import BackupPart
from gpuq_sdk.v1.job_pb2 import Snapshot
from tests.fixtures.stored import PREFIX, outline
from tests.rig import Rig, Servers, until
from tests.rig.providers import Vast
from tests.rig.releases import LAST, build, why_first_cannot_run
from tests.rig.rig import is_listening
from tests.unit.sdk.snapshot.snapshots import Bucket, restore

RELEASES = sorted(
    each.parent for each in Path(__file__).parents[3].glob("fixtures/*/expected.json")
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def fill_etcd(servers, backup):
    """As that release left it, without this one's help."""
    stream = io.BytesIO(gzip.decompress(backup.read_bytes()))
    with servers.etcd_channel() as channel:

        def put(key, value):
            request = etcdrpc.PutRequest(key=f"/{PREFIX}/{key}".encode(), value=value)
            etcdrpc.KVStub(channel).Put(request, timeout=60, wait_for_ready=True)

        while length := stream.read(4):
            part = BackupPart.FromString(stream.read(*struct.unpack(">I", length)))
            put("format", b"%d" % part.format)
            for key, value in part.records.items():
                put(f"v1/{key}", value)


def assert_within(old, new, where=""):
    """Later releases may add fields and word things otherwise. A new leader measures the store anew."""
    if isinstance(old, dict):
        for name in old.keys() - {"message", "resumes", "stored_bytes"}:
            assert_within(old[name], new[name], f"{where}/{name}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_within(*pair, f"{where}/{index}")
    else:
        assert old == new, where


def check_data_and_pool(rig, expected):
    (pool,) = rig.client.pools()
    assert (pool.name, pool.provider, pool.max_nodes, pool.budget) == ("spot", "vast", 1, 25)
    assert pool.spent >= expected["pool"]["spent"] > 0
    known = {each.node for each in pool.machines}
    known |= {each.name for each in rig.client.nodes(departed=True)}
    assert expected["pool"]["machines"][0]["node"] in known
    assert_within(expected["receivers"], to_json(rig.client.receivers()))
    assert "AWS_ACCESS_KEY_ID" in str(rig.client.secrets())
    assert rig.files(10) == {"dataset": "rows\n"} and rig.output(10).endswith("logged\n" * 9999)


@pytest.mark.parametrize("source", ["etcd", "backup"])
def test_a_stored_cluster_shows_its_jobs_and_goes_on(release, expected, tmp_path, source):
    with (
        closing(Servers(tmp_path / "servers")) as servers,
        closing(Vast(tmp_path / "vast")) as cloud,
    ):
        variables = dict(cloud.variables)
        if (key := release / "key").exists():
            variables["GPUQ_SECRET_KEY_FILE"] = str(key)
        if source == "etcd":
            until(lambda: is_listening(servers.config.etcd_port))
            fill_etcd(servers, release / "backup")
        with closing(Rig(tmp_path, servers, {"coordinator": variables}, prefix=PREFIX)) as rig:
            rig.ready()
            for key, data in members(release / "store.zip").items():
                servers.minio.put_object("gpuq", key, io.BytesIO(data), len(data))
            if source == "backup":
                rig.client.restore(release / "backup")
            join = joins.decode(expected["join"])
            join.addresses[:], join.ca = rig.join.addresses, rig.join.ca
            assert len(rig.client_for(joins.encode(join)).jobs()) == len(expected["jobs"])
            assert_within(expected["jobs"], to_json(rig.client.jobs()))
            assert (rig.output(1), rig.output(2)) == ("result\n", "broken\n")
            assert (rig.fetch(1) / "result").read_text() == "result\n"
            assert {"lab", "old"} <= {*rig.worker("old").classes}
            assert rig.sh("echo result | tee output/result", name="done", request_id="first") == 1
            if "series" in expected:
                assert_within(expected["series"], to_json(rig.client.metrics(7)))
                assert_within(expected["usage"], to_json(rig.client.usage("7-8", by="node")))
                assert rig.client.files(7) == {"ckpt/0": 6, "ckpt/1": 6}
                assert "left-node" in [node.name for node in rig.client.nodes(departed=True)]

            if "pool" in expected:
                check_data_and_pool(rig, expected)

            rig.add_worker("new", join=rig.client.create_token("new", "worker"))
            assert rig.wait(6).state == "COMPLETED"
            assert rig.output(5, attempt=2) == "saved\ndata\nresult\n7\n"


def test_a_backup_of_a_later_format_is_refused(rig):
    rig.client.backup(rig.folder / "backup")
    stream = gzip.decompress((rig.folder / "backup").read_bytes())
    part = BackupPart.FromString(stream[4:])
    assert part.format == FORMAT
    part.format += 1
    (rig.folder / "later").write_bytes(gzip.compress(stream[:4] + part.SerializeToString()))
    assert f"format {part.format}" in rig.ctl("restore", "later", expect=None).stderr


def test_a_group_on_the_last_releases_workers_goes_on_saving_and_completes(make_rig, tmp_path):
    if why := why_first_cannot_run():
        pytest.skip(why)
    last = build(tmp_path / "release", "0.1.125", commit=LAST)
    rig = make_rig(coordinators={"coordinator": last})
    for name in "ab":
        rig.add_worker(name, "--network=lab", "--peer-address=127.0.0.1", env=last)
    save = "echo {0} > output/rank$GPUQ_NODE_RANK.pt; echo loss {0}"
    steps = [save.format(1), rig.gate("again"), save.format(2), rig.gate(), save.format(3)]
    job = rig.sh("; ".join(steps), nodes=2, checkpoint_every=0.4, metrics={"loss": r"loss (\d)"})
    until(lambda: (saved := rig.job(job).checkpoint) and saved.files == 2)

    earlier = rig.parts["coordinator"]
    rig.kill("coordinator")
    rig.start(replace(earlier, env=earlier.env | {"PYTHONPATH": ""}))
    rig.await_workers("a", "b")
    before = rig.job(job).checkpoint.number
    rig.flag("again").touch()
    until(lambda: rig.job(job).checkpoint.number > before)
    rig.flag("go").touch()
    assert rig.wait(job).metrics == {"loss": 3}
    assert rig.outcomes(job) == ["COMPLETED"]
    assert rig.files(job) == {"rank0.pt": "3\n", "rank1.pt": "3\n"}
    assert rig.job(rig.sh("true")).reason == "NEEDS_NEWER_WORKER"


def test_a_stored_snapshot_restores_whole(release, expected, tmp_path):
    bucket = Bucket()
    bucket.objects = members(release / "snapshot.zip")
    restore(Reader(Snapshot.FromString(bucket.objects["pointer"]), bucket), tmp_path)
    assert outline(tmp_path) == expected["snapshot"]


def test_the_embedded_clusters_settings_load(release):
    config = Cluster(release).load()
    assert (config.advertise, config.workers, config.keep) == ("gpuq.example.org", 3, 86400)
