"""What every call passes: is this the leader, whose token is it, and may that role make the call.

It is also the one place where errors become gRPC statuses.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf import any_pb2
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.leader.term import Term
from gpuq_coordinator.pools.rules.market import PoolState
from gpuq_coordinator.rules.model.records import Caller
from gpuq_coordinator.rules.model.tables.tokens import hash_secret
from gpuq_coordinator.rules.views import access
from gpuq_host import clock
from gpuq_sdk.contract.limits import CLUSTER_METADATA, LEADER_METADATA
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, PermissionDeniedError, UnavailableError
from gpuq_sdk.v1.fleet_pb2 import ROLE_ADMIN, ROLE_USER, ROLE_WORKER, Role, Token

log = logging.getLogger(__name__)

CANCEL_SECONDS = 30
T = TypeVar("T")
Roles = frozenset[int]
ADMINS: Roles = frozenset({ROLE_ADMIN})
USERS: Roles = frozenset({ROLE_ADMIN, ROLE_USER})
WORKERS: Roles = frozenset({ROLE_WORKER})
REVIEWERS: Roles = frozenset({ROLE_ADMIN, ROLE_WORKER})
ANYONE: Roles = USERS | WORKERS

Handler = Callable[..., Awaitable[Any]]
"""Takes a Call and the request or requests, then a `send` function if it streams its answer."""
Send = Callable[[T], Awaitable[None]]
Routes = dict[str, tuple[Roles, Handler]]
Context = grpc.aio.ServicerContext[Any, Any]
_scope: ContextVar[asyncio.Timeout] = ContextVar("scope")


@dataclass(frozen=True)
class Call:
    """A call that has been admitted, with its token and the term that it runs in."""

    term: Term[PoolState]
    token: Token
    secret_hash: bytes

    @property
    def engine(self) -> Engine[PoolState]:
        return self.term.engine

    @property
    def caller(self) -> Caller:
        return Caller(self.token.name, self.token.role == ROLE_ADMIN)

    def outlive_term(self) -> None:
        """Lets this call be answered even if it ends the term or revokes its own token."""
        self.term.calls.pop(_scope.get(), None)


class Gate:
    """Admits calls while this coordinator leads, and ends them when their token or the term ends."""

    def __init__(self) -> None:
        self.term: Term[PoolState] | None = None
        self.leader = ""
        """The leader's address while another coordinator leads, or else ""."""
        self.stopping = False

    def leading_term(self) -> Term[PoolState]:
        if self.stopping:
            raise UnavailableError("the coordinator is stopping; try again once one runs")
        if self.term is None:
            where = f"the leader is {self.leader}" if self.leader else "none leads yet; try again"
            raise UnavailableError(f"this coordinator is standing by; {where}")
        if self.term.database.leadership.lapsed:
            raise UnavailableError("the coordinator cannot reach etcd; see its log, and try again")
        return self.term

    async def run(
        self,
        secret_hash: bytes,
        roles: Roles,
        work: Callable[[Call], Awaitable[T]],
        cookie: str = "",
    ) -> T:
        """Admits a call and runs it. It ends early if its token, its cookie or the term does."""
        call = self._admit(secret_hash, roles)
        try:
            async with asyncio.timeout(None) as scope:
                call.term.calls[scope] = secret_hash, cookie
                _scope.set(scope)
                try:
                    return await work(call)
                finally:
                    call.term.calls.pop(scope, None)
        except TimeoutError:
            term = self._admit(secret_hash, roles).term
            if cookie:
                term.sign_ins.check(cookie)
            raise UnavailableError("the coordinator has stepped down; try again") from None

    def _admit(self, secret_hash: bytes, roles: Roles) -> Call:
        term = self.leading_term()
        token = access.authenticate(term.engine.state, clock.now(), secret_hash)
        if token.role not in roles:
            has, *needs = (_role_name(role) for role in (token.role, *sorted(roles)))
            least = _role_name(max(roles - WORKERS or roles))
            raise PermissionDeniedError(
                f"the token {token.name} has the role {has}, and this needs "
                f"{' or '.join(needs)}; get one from `gpuqctl token create --role {least}`"
            )
        return Call(term, token, secret_hash)

    def service(self, service: ServiceDescriptor, routes: Routes) -> grpc.GenericRpcHandler:
        handlers = {m.name: self._method(m, *routes[m.name]) for m in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _method(self, method: MethodDescriptor, roles: Roles, handler: Handler) -> Any:
        async def serve(request: Any, context: Context) -> Any:
            metadata = dict(context.invocation_metadata() or ())
            secret_hash = bearer_hash(str(metadata.get("authorization", "")))
            send = [partial(_write, context)] if method.server_streaming else []
            if method.client_streaming and not method.server_streaming:
                request = _whole(request, context)

            async def work(call: Call) -> Any:
                # A worker of a later release must still be able to finish its job.
                if call.token.role == ROLE_WORKER:
                    return await handler(call, request, *send)
                check = _with_known_start if method.client_streaming else _known
                return await handler(call, check(request), *send)

            try:
                return await self.run(secret_hash, roles, work)
            except GpuqError as error:
                await self._abort(context, error)
            except Exception:
                if context.done() or context.cancelled():
                    return None
                log.exception("%s failed", method.name)
                await self._abort(context, GpuqError("the coordinator failed; its log says how"))

        kind = "_".join(
            "stream" if streams else "unary"
            for streams in (method.client_streaming, method.server_streaming)
        )
        return getattr(grpc, f"{kind}_rpc_method_handler")(
            serve,
            request_deserializer=GetMessageClass(method.input_type).FromString,
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )

    async def _abort(self, context: Context, error: GpuqError) -> NoReturn:
        code = grpc.StatusCode[error.code]
        details = any_pb2.Any()
        details.Pack(error_details_pb2.ErrorInfo(domain="gpuq", reason=error.code))
        status = status_pb2.Status(code=code.value[0], message=str(error)[:1500], details=[details])
        metadata = [*rpc_status.to_status(status).trailing_metadata]
        if self.leader:
            metadata.append((LEADER_METADATA, self.leader))
        if self.term is not None:
            # The cluster id lets a worker tell a revoked token from one that an empty cluster never
            # knew.
            metadata.append((CLUSTER_METADATA, self.term.engine.state.cluster.id))
        await context.abort(code, status.message, tuple(metadata))


def _known(request: Message) -> Message:
    """Refuses a request with an unknown field, so a newer client's option is not silently lost."""
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise InvalidArgumentError(
            "the request has an option that this coordinator does not know; upgrade the "
            "coordinator, or leave the option out"
        )
    return request


async def _with_known_start(requests: AsyncIterator[Message]) -> AsyncIterator[Message]:
    """A stream's options are in its first request. The rest bring only bytes."""
    is_first = True
    async for request in requests:
        yield _known(request) if is_first else request
        is_first = False


async def _write(context: Context, response: Any) -> None:
    await _unless_gone(context.write(response))


async def _whole(requests: AsyncIterator[T], context: Context) -> AsyncIterator[T]:
    """Yields a stream's requests, and then checks that the caller is still there.

    gRPC ends the requests of a vanished caller in the same way as a complete stream.
    """
    async for request in requests:
        yield request
    await _unless_gone(context.send_initial_metadata(()))


async def _unless_gone(sending: Awaitable[None]) -> None:
    """Awaits a send. If that fails, waits for gRPC to cancel the call of the vanished caller."""
    try:
        await sending
    except grpc.aio.InternalError:
        await asyncio.sleep(CANCEL_SECONDS)
        raise


def bearer_hash(authorization: str) -> bytes:
    return hash_secret(authorization.partition(" ")[2].strip())


def _role_name(role: int) -> str:
    return Role.Name(Role.ValueType(role)).removeprefix("ROLE_").lower()
