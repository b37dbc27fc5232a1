"""The handlers of FleetService, and the roles that may call each."""

import secrets

from gpuq_coordinator.api import backups, diagnosis, nodes, pools
from gpuq_coordinator.api.gate import ADMINS, ANYONE, USERS, Call, Routes
from gpuq_coordinator.rules.events import admin
from gpuq_coordinator.rules.model.tables.tokens import hash_secret
from gpuq_coordinator.rules.views import cluster, roster
from gpuq_sdk.errors import StateError
from gpuq_sdk.v1 import fleet_service_pb2 as api


async def get_cluster(call: Call, request: api.GetClusterRequest) -> api.GetClusterResponse:
    response = await call.engine.ask(cluster.summary, call.token)
    if installer := call.term.config.installer():
        response.installer.CopyFrom(installer)
    return response


async def list_workers(call: Call, request: api.ListWorkersRequest) -> api.ListWorkersResponse:
    return await call.engine.ask(roster.list_workers, request)


async def set_drain(call: Call, request: api.SetDrainRequest) -> api.SetDrainResponse:
    return api.SetDrainResponse(workers=await call.engine.apply(admin.on_set_drain, request))


async def forget_workers(
    call: Call, request: api.ForgetWorkersRequest
) -> api.ForgetWorkersResponse:
    workers = await call.engine.apply(admin.on_forget, request.target)
    return api.ForgetWorkersResponse(workers=workers)


async def edit_class(call: Call, request: api.EditClassRequest) -> api.EditClassResponse:
    return api.EditClassResponse(workers=await call.engine.apply(admin.on_edit_class, request))


async def create_token(call: Call, request: api.CreateTokenRequest) -> api.CreateTokenResponse:
    secret = secrets.token_hex(24)
    token = await call.engine.apply(admin.on_create_token, request, hash_secret(secret))
    return api.CreateTokenResponse(token=token, join=call.term.config.join(secret))


async def list_tokens(call: Call, request: api.ListTokensRequest) -> api.ListTokensResponse:
    return await call.engine.ask(roster.list_tokens, request)


async def revoke_token(call: Call, request: api.RevokeTokenRequest) -> api.RevokeTokenResponse:
    call.outlive_term()  # Otherwise a caller who revokes their own token would get no answer.
    await call.engine.apply(admin.on_revoke_token, request)
    return api.RevokeTokenResponse()


async def create_sign_in(call: Call, request: api.CreateSignInRequest) -> api.CreateSignInResponse:
    config = call.term.config
    if config.web is None:
        raise StateError("the coordinator serves no web page; start it without --web-listen off")
    page = config.web.url_beside(request.address or config.addresses[0])
    code = call.term.sign_ins.new_code(call.token.name, call.secret_hash)
    return api.CreateSignInResponse(url=f"{page}/login?code={code}")


ROUTES: Routes = {
    "GetCluster": (ANYONE, get_cluster),
    "ListWorkers": (USERS, list_workers),
    "SetDrain": (ADMINS, set_drain),
    "ForgetWorkers": (ADMINS, forget_workers),
    "EditClass": (ADMINS, edit_class),
    "CreateToken": (ADMINS, create_token),
    "ListTokens": (ADMINS, list_tokens),
    "RevokeToken": (ADMINS, revoke_token),
    "CreateSignIn": (USERS, create_sign_in),
    "Diagnose": (USERS, diagnosis.diagnose),
    "Backup": (ADMINS, backups.backup),
    "Restore": (ADMINS, backups.restore),
    "AdoptStore": (ADMINS, backups.adopt_store),
    "UpgradeWorkers": (ADMINS, nodes.upgrade_workers),
    "ListNodes": (USERS, nodes.list_nodes),
    "RemoveNode": (ADMINS, nodes.remove_node),
    "AddPool": (ADMINS, pools.add_pool),
    "ListPools": (USERS, pools.list_pools),
    "ListOffers": (ADMINS, pools.list_offers),
    "ResumePool": (ADMINS, pools.resume_pool),
    "RemovePool": (ADMINS, pools.remove_pool),
    "ReleaseMachines": (ADMINS, pools.release_machines),
}
