"""The handlers of WorkerService: a worker's stream, and its additions to logs."""

from collections.abc import AsyncIterator

from gpuq_coordinator.api import nodes, results, tunnels
from gpuq_coordinator.api.gate import WORKERS, Call, Routes
from gpuq_coordinator.leader.streams import Send
from gpuq_coordinator.rules.events import environments, workers
from gpuq_coordinator.store.logs import LogId
from gpuq_sdk.v1 import worker_service_pb2 as wire

# gRPC accepts calls one at a time, and a submit waits behind those that came before it.
LOG_CALLS_A_SECOND = 100


async def connect(call: Call, requests: AsyncIterator[wire.ConnectRequest], send: Send) -> None:
    await call.term.streams.serve(call.token.name, requests, send)


async def append_log(call: Call, request: wire.AppendLogRequest) -> wire.AppendLogResponse:
    term = call.term
    fence = request.fence
    job = await term.engine.apply(workers.on_log, call.token.name, request)
    log_id = LogId.of(job, fence.generation, fence.rank)
    try:
        size = await term.logs.append(log_id, request.offset, request.data, request.store)
    finally:
        term.notify(fence.job_id)
    pause = len(term.engine.state.runs) / LOG_CALLS_A_SECOND
    return wire.AppendLogResponse(next_offset=size, pause_seconds=pause)


async def agree_environment(
    call: Call, request: wire.AgreeEnvironmentRequest
) -> wire.AgreeEnvironmentResponse:
    return await call.engine.apply(environments.on_offer, call.token.name, request)


ROUTES: Routes = {
    "AgreeEnvironment": (WORKERS, agree_environment),
    "Connect": (WORKERS, connect),
    "AppendLog": (WORKERS, append_log),
    "PutMetrics": (WORKERS, results.put_metrics),
    "ReadRelease": (WORKERS, nodes.read_release),
    "AnswerTunnel": (WORKERS, tunnels.answer_tunnel),
}
