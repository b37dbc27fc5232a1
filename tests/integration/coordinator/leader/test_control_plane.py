"""Several coordinators on three etcd members; etcd's quota; backups."""

import os
import shutil
import stat
from contextlib import ExitStack, closing, suppress

import grpc
import pytest
from pyetcd import etcdrpc

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import LimitError
from tests.rig import Rig, Servers, background, until


@pytest.fixture
def pair(tmp_path):
    with ExitStack() as stack:
        servers = stack.enter_context(closing(Servers(tmp_path / "servers", etcd=False)))
        servers.members = servers.start_members(3)
        etcd = {"GPUQ_ETCD": ",".join(f"127.0.0.1:{port}" for port in servers.members.values())}
        rig = stack.enter_context(
            closing(Rig(tmp_path, servers, {"one": etcd, "two": etcd}, worker_ttl=6))
        )
        rig.ready().add_workers("a", "spare")
        yield rig


def etcd_call(servers, stub, method, request, port=None):
    with servers.etcd_channel(port) as channel:
        return getattr(stub(channel), method)(request, timeout=30)


def test_a_standby_takes_over_from_a_frozen_leader_and_everyone_finds_it(pair):
    job = pair.sh(f"echo before; {pair.gate()}; echo after", worker="a")
    old, log = pair.leader(), pair.client.logs(job, follow=True)
    assert next(part.data for part in log if part.data) == b"before\n"
    with background() as pool:
        waited, rest = pool.submit(pair.client.wait, job), pool.submit(list, log)
        pair.freeze(old)
        assert pair.wait(pair.sh("true")).state == "COMPLETED"
        assert pair.leader() != old
        pair.flag("go").touch()
        assert [attempt.outcome for attempt in waited.result(60).attempts] == ["COMPLETED"]
        assert b"".join(part.data for part in rest.result(60)) == b"after\n"


@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
def test_the_loss_of_any_one_etcd_member_fails_no_call(pair, how):
    job, servers = pair.sh(pair.gate(), worker="a"), pair.servers
    no_retries = pair.client_for(pair.env["GPUQ_JOIN"], patience=0)
    no_retries._connection.route.address = f"127.0.0.1:{pair.ports[pair.leader()]}"
    for name, port in servers.members.items():
        servers.kill(name) if how == "killed" else servers.freeze(name)
        for _ in range(3):
            quick = no_retries.submit(["true"], worker="spare").id
            assert no_retries.wait(quick).state == no_retries.get(quick).state == "COMPLETED"
            assert len(no_retries.jobs()) == quick
        # A worker whose beats went unanswered during the election may be redialling just now.
        faulty = {f.subject for f in no_retries.diagnose() if f.remedy} - {"a", "spare"}
        assert faulty == {f"etcd at 127.0.0.1:{port}"}
        servers.start(name) if how == "killed" else servers.thaw(name)

        def caught_up(port=port):
            with suppress(grpc.RpcError):
                return etcd_call(
                    servers, etcdrpc.KVStub, "Range", etcdrpc.RangeRequest(key=b"/"), port
                )

        until(caught_up)
    pair.flag("go").touch()
    pair.wait(job)
    assert pair.outcomes(job) == ["COMPLETED"]


def test_submits_stop_before_etcd_is_full_and_go_on_after_rm(make_rig):
    quota = {"coordinator": {"GPUQ_ETCD_QUOTA": "8M"}}
    rig = make_rig(
        own_servers=True, etcd_flags=[f"--quota-backend-bytes={8 * MIB}"], coordinators=quota
    )
    rig.add_worker("w")
    job = rig.sh(rig.gate())
    with pytest.raises(LimitError, match="gpuqctl rm"):
        for _ in range(200):
            rig.sh("true", env={"BALLAST": "x" * 100_000}, classes=["absent"])
    rig.flag("go").touch()
    assert rig.wait(job).state == "COMPLETED"
    rig.client.remove([each.id for each in rig.client.cancel(rig.unfinished)])

    def accepted():
        with suppress(LimitError):
            return rig.sh("true")

    assert rig.wait(until(accepted)).state == "COMPLETED"


def test_a_coordinator_finds_the_way_back_from_a_full_etcd(make_rig):
    rig = make_rig(own_servers=True, etcd_flags=[f"--quota-backend-bytes={4 * MIB}"])
    rig.kill("coordinator")
    with pytest.raises(grpc.RpcError, match="space exceeded"):
        for _ in range(500):
            etcd_call(
                rig.servers,
                etcdrpc.KVStub,
                "Put",
                etcdrpc.PutRequest(key=b"k", value=os.urandom(100_000)),
            )
    rig.start("coordinator")
    assert rig.sh("true") == 1


def test_a_later_format_in_etcd_is_refused(rig):
    rig.kill("coordinator")
    request = etcdrpc.PutRequest(key=f"/{rig.config.prefix}/format".encode(), value=b"99")
    etcd_call(rig.servers, etcdrpc.KVStub, "Put", request)
    rig.start("coordinator")
    assert rig.exit_code("coordinator") == 1
    assert "format 99" in rig.log("coordinator")


def test_a_backup_restored_onto_an_empty_etcd_has_the_same_jobs_and_outputs(make_rig):
    rig = make_rig(own_servers=True)
    rig.add_worker("w")
    (rig.folder / "data").write_text("input")
    done = rig.wait(rig.sh("echo log; cp -L input/dataset output/", dataset=rig.folder / "data")).id
    running = rig.sh(f"echo $GPUQ_ATTEMPT; {rig.gate()}")
    rig.client.submit_many(["true"], params={"i": "1..300"}, classes=["absent"])
    rig.client.cancel("100-200")
    before, cluster_id = rig.client.jobs(f"{done} 3-302"), rig.client.cluster().id
    rig.ctl("backup", "queue.backup")
    file = rig.folder / "queue.backup"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "--force" in rig.ctl("backup", file, expect=1).stderr
    assert "empty etcd" in rig.ctl("restore", file, expect=1).stderr

    rig.kill("coordinator")
    rig.servers.kill("etcd")
    shutil.rmtree(rig.servers.folder / "etcd")
    rig.servers.start("etcd")
    rig.start("coordinator")
    until(lambda: "unknown or revoked" in rig.log("w"))
    (rig.folder / "cut").write_bytes(file.read_bytes()[:-20])
    assert "not a whole file" in rig.ctl("restore", "cut", expect=2).stderr
    assert "302 jobs" in rig.ctl("restore", file).stdout

    assert rig.client.jobs(f"{done} 3-302") == before and rig.client.cluster().id != cluster_id
    assert ((rig.fetch(done) / "dataset").read_text(), rig.output(done)) == ("input", "log\n")
    until(lambda: rig.job(running).attempt == 2)
    rig.flag("go").touch()
    rig.wait(running)
    assert (rig.outcomes(running), rig.sh("true")) == (["LOST", "COMPLETED"], 303)
