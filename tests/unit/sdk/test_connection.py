"""The SDK's retries and stream resumption, against a scripted server."""

import grpc
import grpc_testing
import pytest

from gpuq_sdk import Client
from gpuq_sdk import join as joins
from gpuq_sdk.errors import StateError
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import Join
from tests.rig import background, until

SERVICE = api.DESCRIPTOR.services_by_name["JobService"]
METHODS = SERVICE.methods_by_name
JOB = pb.Job(id=7, state=pb.JOB_STATE_RUNNING)
OK, UNAVAILABLE = grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE


@pytest.fixture
def servers():
    return {
        name: grpc_testing.channel([SERVICE], grpc_testing.strict_real_time())
        for name in ("a:1", "b:1")
    }


@pytest.fixture
def client(servers):
    join = Join(addresses=["a:1"], ca=b"ca", token="secret")
    client = Client(joins.encode(join))
    client._connection = Connection(join, dial=servers.get)
    return client


def test_a_submit_is_retried_at_the_leader_with_the_same_request_id(client, servers):
    with background() as pool:
        submitted = pool.submit(client.submit, ["true"])
        metadata, first, call = servers["a:1"].take_unary_unary(METHODS["SubmitJob"])
        call.terminate(None, [("gpuq-leader", "b:1")], UNAVAILABLE, "standing by")
        _, second, call = servers["b:1"].take_unary_unary(METHODS["SubmitJob"])
        call.terminate(api.SubmitJobResponse(jobs=[JOB]), (), OK, "")
        assert submitted.result(30).id == 7
    assert first.request_id and first == second
    assert ("authorization", "Bearer secret") in metadata


def test_a_refusal_is_not_retried(client, servers):
    with background() as pool:
        removed = pool.submit(client.remove, 7)
        _, _, call = servers["a:1"].take_unary_unary(METHODS["RemoveJobs"])
        call.terminate(None, (), grpc.StatusCode.FAILED_PRECONDITION, "it runs")
        with pytest.raises(StateError, match="it runs"):
            removed.result(30)


def test_a_broken_log_stream_goes_on_where_it_was(client, servers):
    began = api.ReadLogResponse(attempt=2, began=pb.Attempt(number=2))
    with background() as pool:
        parts = []
        done = pool.submit(lambda: parts.extend(client.logs(7, follow=True, tail=5)))
        _, _, call = servers["a:1"].take_unary_unary(METHODS["GetJob"])
        call.terminate(api.GetJobResponse(job=JOB), (), OK, "")
        for offset, data, code in [(903, b"one", UNAVAILABLE), (906, b"two", OK)]:
            _, request, call = servers["a:1"].take_unary_stream(METHODS["ReadLog"])
            place = (request.attempt, request.offset, request.HasField("tail_lines"))
            assert place == ((0, 0, True) if data == b"one" else (2, 903, False))
            call.send_response(began)
            call.send_response(api.ReadLogResponse(attempt=2, next_offset=offset, data=data))
            until(lambda data=data: parts and parts[-1].data == data)
            call.terminate((), code, "")
        done.result(30)
        assert [part.data or "began" for part in parts] == ["began", b"one", b"two"]
