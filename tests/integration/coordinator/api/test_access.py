"""Nothing is open, even on loopback."""

import time
from contextlib import nullcontext

import grpc
import pytest
import urllib3
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from pyetcd import etcdrpc

from gpuq_coordinator.server import SERVICES
from gpuq_sdk import Jobs
from gpuq_sdk import join as joins
from gpuq_sdk.errors import AuthenticationError, FencedError, GpuqError, PermissionDeniedError
from gpuq_sdk.transport.connection import channel_arguments
from gpuq_sdk.v1 import snapshot_service_pb2 as snapshots
from gpuq_sdk.v1.worker_service_pb2 import AppendLogRequest
from tests.rig import background, is_alive, until

EVERYONE, PEOPLE = {"admin", "user", "worker"}, {"admin", "user"}
# Reviews and snapshots are narrowed further, by whose job or attempt it is; tests below cover that.
ALLOWED = {
    **dict.fromkeys(
        ["SubmitJob", "RerunJob", "GetJob", "ListJobs", "WatchJob", "ReadLog", "ListWorkers"],
        PEOPLE,
    ),
    **dict.fromkeys(["CancelJob", "CancelJobs", "RetryJobs", "UpdateJobs", "RemoveJobs"], PEOPLE),
    **dict.fromkeys(
        ["SendInput", "ReceiveOutput", "Diagnose", "CreateSignIn", "OpenTunnel"], PEOPLE
    ),
    **dict.fromkeys(["SetSecret", "ListSecrets", "RemoveSecret"], PEOPLE),
    **dict.fromkeys(["AddReceiver", "ListReceivers", "RemoveReceiver", "TestReceivers"], PEOPLE),
    **{name: {"worker"} for name in ["SignSource", "AgreeEnvironment"]},
    **{name: {"admin"} for name in ["SetDrain", "ForgetWorkers", "EditClass"]},
    **{
        name: {"admin"}
        for name in ["CreateToken", "ListTokens", "RevokeToken", "Backup", "Restore", "AdoptStore"]
    },
    **{name: {"admin", "worker"} for name in ["ListReviews", "ReviewJob"]},
    **{
        name: {"worker"}
        for name in ["Connect", "AppendLog", "PutMetrics", "ReadRelease", "AnswerTunnel"]
    },
    **dict.fromkeys(["ListNodes", "ListPools", "GetSeries", "GetUsage"], PEOPLE),
    **{name: {"admin"} for name in ["UpgradeWorkers", "RemoveNode", "ReleaseMachines"]},
    **{name: {"admin"} for name in ["AddPool", "ListOffers", "ResumePool", "RemovePool"]},
    **dict.fromkeys(["BeginUpload", "SignUpload", "CommitUpload", "SignDownload"], EVERYONE),
    **dict.fromkeys(["EndDownload", "SignProbe", "GetCluster"], EVERYONE),
}


def status_of(channel, method, token, request=b""):
    kind = "_".join(
        "stream" if s else "unary" for s in (method.client_streaming, method.server_streaming)
    )
    call = getattr(channel, kind)(f"/{method.containing_service.full_name}/{method.name}")
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        answer = call(
            iter([request]) if method.client_streaming else request, timeout=30, metadata=metadata
        )
        list(answer)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


def test_every_rpc_admits_exactly_its_roles(rig):
    methods = [method for service, _ in SERVICES for method in service.methods]
    assert {method.name for method in methods} == ALLOWED.keys()
    tokens = {
        role: joins.decode(rig.client.create_token(f"a-{role}", role)).token for role in EVERYONE
    }
    with grpc.secure_channel(rig.join.addresses[0], *channel_arguments(rig.join, 10)) as channel:
        for method in methods:
            for token in ("", "guess"):
                assert status_of(channel, method, token)[0] == "UNAUTHENTICATED", method.name
            for role, token in tokens.items():
                code, details = status_of(channel, method, token)
                assert code not in ("UNAUTHENTICATED", "INTERNAL", "UNKNOWN"), method.name
                refused = code == "PERMISSION_DENIED" and "has the role" in details
                assert refused == (role not in ALLOWED[method.name]), (method.name, role)

        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()
    credentials, options = channel_arguments(rig.join, 10)
    with_token = grpc.composite_channel_credentials(
        credentials, grpc.access_token_call_credentials(tokens["user"])
    )
    with grpc.secure_channel(rig.join.addresses[0], with_token, options) as channel:
        assert "gpuq.v1.JobService" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_an_unknown_field_is_refused_in_every_request_but_a_workers(rig):
    field_127 = b"\xf8\x07\x01"
    tokens = {"admin": rig.join.token, "worker": joins.decode(rig.worker_join).token}
    with grpc.secure_channel(rig.join.addresses[0], *channel_arguments(rig.join, 10)) as channel:
        for method in (method for service, _ in SERVICES for method in service.methods):
            for role in ALLOWED[method.name] & tokens.keys():
                _, details = status_of(channel, method, tokens[role], field_127)
                assert ("upgrade the coordinator" in details) == (role == "admin"), method.name


def test_a_worker_gets_no_url_for_a_job_it_does_not_hold(rig):
    rig.add_worker("theirs")
    other = rig.client.create_token("other", "worker")
    rig.add_worker("ours", join=other)
    script = "echo x > output/x; sleep 600"
    theirs, ours = (
        rig.sh(script, worker=name, checkpoint_every=0.2) for name in ("theirs", "ours")
    )
    until(lambda: rig.job(theirs).checkpoint and rig.job(ours).checkpoint)
    snapshot = rig.client._get(theirs).checkpoints[0].id
    call = rig.client_for(other)._connection.call

    def download(**scope):
        request = snapshots.SignDownloadRequest(
            scope=scope, snapshot_id=snapshot, keys=[f"{snapshot}/manifest"]
        )
        return call(lambda to: to.snapshots.SignDownload, request)

    their_fence, our_fence = ({"job_id": job, "generation": 1} for job in (theirs, ours))
    with pytest.raises(FencedError):
        download(fence=their_fence)
    with pytest.raises(PermissionDeniedError):
        download(job_id=theirs)
    with pytest.raises(GpuqError, match="replaced or removed"):
        download(fence=our_fence, job_id=theirs)
    with pytest.raises(FencedError):
        call(
            lambda to: to.snapshots.BeginUpload,
            snapshots.BeginUploadRequest(scope={"fence": their_fence}),
        )
    with pytest.raises(FencedError):
        call(lambda to: to.workers.AppendLog, AppendLogRequest(fence=their_fence, data=b"forged"))
    committed = snapshots.SignUploadRequest(
        scope={"fence": our_fence},
        upload_id=rig.client._get(ours).checkpoints[0].id,
        names=["manifest"],
    )
    with pytest.raises(GpuqError, match="has been committed"):
        call(lambda to: to.snapshots.SignUpload, committed)


def test_users_see_all_jobs_and_change_only_their_own(cluster):
    ann, bob = (
        cluster.client_for(cluster.client.create_token(name, "user")) for name in ("ann", "bob")
    )
    job = ann.submit(["sleep", "600"])
    assert bob.get(job.id).user == "ann"
    with pytest.raises(PermissionDeniedError, match="belongs to ann"):
        bob.cancel(job.id)
    assert ann.cancel(job.id)


def test_a_jobs_files_log_command_and_variables_are_its_users_until_it_is_shared(rig):
    rig.add_worker("w")
    joins_of = {name: rig.client.create_token(name, "user") for name in ("ann", "bob")}
    ann, bob = map(rig.client_for, joins_of.values())
    command, token = ["sh", "-c", "echo hidden | tee m.json"], joins.decode(joins_of["bob"]).token
    job = ann.wait(ann.submit(command, env={"A": "hidden"}, name="named", setup=": hidden")).id
    paths = [f"/jobs/{job}/logs", f"/jobs/{job}/artifact"]
    reads = [
        lambda: list(bob.logs(job)),
        lambda: bob.fetch(job, rig.folder / "bobs"),
        lambda: bob.submit(["true"], inputs={"x": f"job:{job}"}),
        lambda: bob.submit_many(["true"], each=job),
        lambda: bob.submit(["true"], resume_from=job),
    ]

    def check(is_shared):
        for read in reads:
            with nullcontext() if is_shared else pytest.raises(PermissionDeniedError, match="ann"):
                read()
        assert {rig.curl(p, token=token).status for p in paths} == {200 if is_shared else 403}
        views = [bob.get(job), bob.jobs(Jobs(all_users=True)), list(bob.watch(job))]
        views += [rig.curl(path, token=token).body for path in ("/jobs", f"/jobs/{job}")]
        assert all("named" in str(view) and "hidden" not in str(view) for view in views)

    check(is_shared=False)
    assert "hidden" in str(ann.get(job)) and rig.files(job) == {"m.json": "hidden\n"}
    assert (
        "belongs to ann"
        in rig.ctl("update", job, "--share", env={"GPUQ_JOIN": joins_of["bob"]}, expect=1).stderr
    )
    for flag in ("--share", "--no-share"):
        rig.ctl("update", job, flag, env={"GPUQ_JOIN": joins_of["ann"]})
        check(is_shared=flag == "--share")


def test_revoking_a_token_closes_its_streams_and_with_force_requeues_its_jobs(rig):
    rig.add_worker("w")
    job = rig.sh(f"echo $$ > {rig.flag('pid')}; sleep 600")
    pid = int(rig.read_flag("pid"))
    states = rig.client_for(rig.client.create_token("ann", "user")).watch(job)
    next(states)
    rig.ctl("token", "revoke", "ann")
    with pytest.raises(AuthenticationError):
        list(states)
    assert "--force" in rig.ctl("token", "revoke", "nodes", expect=1).stderr
    rig.ctl("token", "revoke", "nodes", "--force")
    assert rig.job(job).state == "QUEUED"
    assert rig.exit_code("w") == 1
    until(lambda: not is_alive(pid))
    assert [token["name"] for token in rig.json("token", "list")] == ["admin", "local"]


def test_a_token_that_expires_ends_its_streams(rig):
    job = rig.sh("true")
    began, brief = time.time(), rig.client_for(rig.client.create_token("brief", "user", expires=3))
    with background() as pool, pytest.raises(AuthenticationError, match="has expired"):
        pool.submit(brief.wait, job).result(30)
    assert time.time() - began >= 2.9


def test_the_embedded_etcd_and_minio_refuse_strangers(cluster):
    servers = cluster.servers
    address, trusting = (
        f"127.0.0.1:{servers.config.etcd_port}",
        grpc.ssl_channel_credentials(servers.cluster.ca.read_bytes()),
    )
    for channel in (grpc.insecure_channel(address), grpc.secure_channel(address, trusting)):
        with channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            etcdrpc.KVStub(channel).Range(etcdrpc.RangeRequest(key=b"/"), timeout=10)
    with urllib3.PoolManager(ca_certs=str(servers.cluster.ca), retries=False) as http:
        for port, path in [
            (servers.config.etcd_port, "v3/kv/range"),
            (servers.config.etcd_peer_port, "members"),
        ]:
            with pytest.raises(urllib3.exceptions.HTTPError):
                http.request("GET", f"https://127.0.0.1:{port}/{path}")
        for method, path in [
            ("GET", ""),
            ("GET", f"gpuq/{cluster.config.prefix}/v1/probe"),
            ("PUT", "gpuq/x"),
        ]:
            http.clear()  # After a refusal MinIO may hang up, and does not say so.
            assert (
                http.request(method, f"https://127.0.0.1:{servers.config.minio_port}/{path}").status
                == 403
            )
