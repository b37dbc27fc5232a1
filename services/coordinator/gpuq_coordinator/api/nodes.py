"""The handlers for whole nodes: their list, their removal, and the release that they upgrade to."""

from gpuq_coordinator.api.gate import Call, Send
from gpuq_coordinator.pools.rules import events, views
from gpuq_coordinator.rules.events import admin
from gpuq_coordinator.rules.views import roster
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.worker_service_pb2 import ReadReleaseRequest, ReadReleaseResponse


async def list_nodes(call: Call, request: api.ListNodesRequest) -> api.ListNodesResponse:
    if not request.departed:
        return await call.engine.ask(views.list_nodes, request.page_token)
    found = await call.term.database.departed_nodes(request.page_token[:256], roster.MAX_PAGE)
    token = max(found) if len(found) == roster.MAX_PAGE else ""
    for node in () if call.caller.admin else found.values():
        node.last_lines = ""
    return api.ListNodesResponse(nodes=found.values(), next_page_token=token)


async def remove_node(call: Call, request: api.RemoveNodeRequest) -> api.RemoveNodeResponse:
    return api.RemoveNodeResponse(workers=await call.engine.apply(events.on_remove_node, request))


async def upgrade_workers(
    call: Call, request: api.UpgradeWorkersRequest
) -> api.UpgradeWorkersResponse:
    await call.engine.apply(admin.on_upgrade, request)
    return api.UpgradeWorkersResponse()


async def read_release(
    call: Call, request: ReadReleaseRequest, send: Send[ReadReleaseResponse]
) -> None:
    archives = call.term.archives
    names = archives.names(request.machine)
    async for data in archives.read(request.machine, request.base):
        await send(ReadReleaseResponse(data=data, base=names.base, code=names.code))
