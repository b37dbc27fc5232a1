"""FleetService."""

import secrets
from collections.abc import Iterable

from gpuq_coordinator.api import operations
from gpuq_coordinator.api.gate import ADMINS, ANYONE, USERS, Call, Routes
from gpuq_coordinator.rules import admin, views
from gpuq_coordinator.rules.state import State
from gpuq_coordinator.term import hash_secret
from gpuq_sdk import features
from gpuq_sdk.contract import version
from gpuq_sdk.errors import StateError
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER, Join

MAX_PAGE = 1000
VERSION = version()


async def get_cluster(call: Call, request: api.GetClusterRequest) -> api.GetClusterResponse:
    def summary(state: State, now: float) -> api.GetClusterResponse:
        response = api.GetClusterResponse(
            cluster_id=state.cluster.id,
            version=VERSION,
            features=sorted(features.ALL),
            caller=call.token,
            worker_ttl_seconds=state.settings.worker_ttl,
        )
        if call.token.role != ROLE_WORKER:
            counts = views.job_counts(state, now)
            response.queued_jobs, response.running_jobs = counts["QUEUED"], counts["RUNNING"]
            response.jobs_in_review = counts["PENDING_REVIEW"]
        return response

    return await call.term.engine.apply(summary)


async def list_workers(call: Call, request: api.ListWorkersRequest) -> api.ListWorkersResponse:
    def page(state: State, now: float) -> api.ListWorkersResponse:
        target = request.target
        found = [w.name for w in admin.known_workers(state, target)] if target else state.workers
        names, token = _page(found, request.page_token, request.page_size)
        workers = [views.describe_worker(state, now, state.workers[name]) for name in names]
        return api.ListWorkersResponse(workers=workers, next_page_token=token)

    return await call.term.engine.apply(page)


async def set_drain(call: Call, request: api.SetDrainRequest) -> api.SetDrainResponse:
    return api.SetDrainResponse(workers=await call.term.engine.apply(admin.set_drain, request))


async def forget_workers(
    call: Call, request: api.ForgetWorkersRequest
) -> api.ForgetWorkersResponse:
    workers = await call.term.engine.apply(admin.forget, request.target)
    return api.ForgetWorkersResponse(workers=workers)


async def edit_class(call: Call, request: api.EditClassRequest) -> api.EditClassResponse:
    return api.EditClassResponse(workers=await call.term.engine.apply(admin.edit_class, request))


async def create_token(call: Call, request: api.CreateTokenRequest) -> api.CreateTokenResponse:
    secret, config = secrets.token_hex(24), call.term.config
    token = await call.term.engine.apply(admin.create_token, request, hash_secret(secret))
    join = Join(
        addresses=config.addresses, ca=config.ca, token=secret, server_name=config.server_name
    )
    return api.CreateTokenResponse(token=token, join=join)


async def list_tokens(call: Call, request: api.ListTokensRequest) -> api.ListTokensResponse:
    def page(state: State, now: float) -> api.ListTokensResponse:
        names, token = _page(state.tokens, request.page_token, request.page_size)
        tokens = [state.tokens[name].token for name in names]
        return api.ListTokensResponse(tokens=tokens, next_page_token=token)

    return await call.term.engine.apply(page)


async def revoke_token(call: Call, request: api.RevokeTokenRequest) -> api.RevokeTokenResponse:
    call.outlive_term()  # Or revoking its own token would end it unanswered.
    await call.term.engine.apply(admin.revoke_token, request)
    return api.RevokeTokenResponse()


async def create_sign_in(call: Call, request: api.CreateSignInRequest) -> api.CreateSignInResponse:
    config = call.term.config
    if config.web is None:
        raise StateError("the coordinator serves no web page; start it without --web-listen off")
    page = config.web.url_beside(request.address or config.addresses[0])
    code = call.term.sign_ins.new_code(call.token.name, call.secret_hash)
    return api.CreateSignInResponse(url=f"{page}/login?code={code}")


def _page(names: Iterable[str], after: str, size: int) -> tuple[list[str], str]:
    rest, size = sorted(name for name in names if name > after), min(size or MAX_PAGE, MAX_PAGE)
    return rest[:size], rest[size - 1] if len(rest) > size else ""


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
    "Diagnose": (USERS, operations.diagnose),
    "Backup": (ADMINS, operations.backup),
    "Restore": (ADMINS, operations.restore),
    "AdoptStore": (ADMINS, operations.adopt_store),
}
