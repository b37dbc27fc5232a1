"""Calls to a cluster: it finds the leader, and retries what is safe to retry."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import grpc

from gpuq_sdk.contract.limits import LEADER_METADATA
from gpuq_sdk.errors import (
    CertificateError,
    GpuqError,
    LimitError,
    StateError,
    UnavailableError,
    WaitTimeoutError,
    error_for,
)
from gpuq_sdk.join import ca_pem
from gpuq_sdk.transport import proxies, retry
from gpuq_sdk.transport.retry import Backoff
from gpuq_sdk.v1.fleet_pb2 import Join

if TYPE_CHECKING:
    from gpuq_sdk.v1.fleet_service_pb2_grpc import FleetServiceStub
    from gpuq_sdk.v1.job_service_pb2_grpc import JobServiceStub
    from gpuq_sdk.v1.snapshot_service_pb2_grpc import SnapshotServiceStub
    from gpuq_sdk.v1.worker_service_pb2_grpc import WorkerServiceStub

Request = TypeVar("Request")
Response = TypeVar("Response")

PATIENCE = 20.0
DEADLINE = 120.0
# Only an error that a coordinator has sent carries this.
_STATUS_METADATA = "grpc-status-details-bin"
_RETRIED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


def channel_arguments(
    join: Join, ping_seconds: float, proxy: str = ""
) -> tuple[grpc.ChannelCredentials, list[Any]]:
    """A frozen coordinator is noticed after twice `ping_seconds`."""
    ping = int(ping_seconds * 1000)
    options: list[tuple[str, Any]] = [
        ("grpc.max_receive_message_length", -1),
        # Each channel gets its own TCP connection, so a log's bytes never delay a heartbeat.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
        ("grpc.min_reconnect_backoff_ms", ping),  # This is the time-out for connecting.
        ("grpc.keepalive_time_ms", ping),
        ("grpc.keepalive_timeout_ms", ping),
        ("grpc.http2.ping_timeout_ms", ping),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if join.server_name:
        options.append(("grpc.ssl_target_name_override", join.server_name))
    return grpc.ssl_channel_credentials(ca_pem(join).encode()), options


def authorization(join: Join) -> tuple[tuple[str, str]]:
    return (("authorization", f"Bearer {join.token}"),)


class Way(NamedTuple):
    """How one try reaches a coordinator."""

    address: str
    proxy: str


class Route:
    """Remembers which coordinator to try next."""

    def __init__(self, addresses: list[str], follow_leader: bool = True) -> None:
        self._addresses, self._follow_leader = addresses, follow_leader
        self._turn = 0
        self.address = addresses[0]

    @property
    def way(self) -> Way:
        address = self.address
        return Way(address, proxies.for_address(address))

    def failed(self, way: Way, error: Any = None) -> None:
        address = way.address
        metadata = dict(error.trailing_metadata() or ()) if error is not None else {}
        if _STATUS_METADATA not in metadata:
            proxies.note_failure(*way)
        if address != self.address:
            return
        if self._follow_leader and (leader := metadata.get(LEADER_METADATA, address)) != address:
            self.address = leader
            if leader not in self._addresses:
                self._addresses.append(leader)
        else:
            self._turn = (self._turn + 1) % len(self._addresses)
            if self._addresses[self._turn] == address:
                self._turn = (self._turn + 1) % len(self._addresses)
            self.address = self._addresses[self._turn]


def translate(error: Any, way: Way) -> GpuqError:
    """The error of ours that a failed call stands for."""
    code, details, address = error.code(), error.details() or "", way.address
    if "CERTIFICATE_VERIFY_FAILED" in details or "ostname verification" in details.lower():
        if way.proxy:  # The direct way may still work.
            return UnavailableError(
                f"through HTTPS_PROXY, the certificate of {address} is not this cluster's; the "
                "proxy must pass TLS on unchanged"
            )
        return CertificateError(
            f"the certificate of {address} is not this cluster's, or has expired; check the "
            "address and this machine's clock, or get a new join string"
        )
    if "larger than max" in details:
        return LimitError("the request is over 8 MiB; send large files with --workdir or --input")
    if code not in _RETRIED:
        return error_for(code.name, details)
    if any(key == _STATUS_METADATA for key, _ in error.trailing_metadata() or ()):
        return UnavailableError(details)
    cause = "connection refused" if "refused" in details else "no answer"
    cause = "unknown host" if "resolv" in details.lower() or "DNS" in details else cause
    return UnavailableError(
        f"cannot reach the coordinator at {address} ({cause}); check that it runs (`gpuqctl up`) "
        "and that its port is open"
    )


class Stubs:
    """Each service's code is imported on first use, to keep short commands quick."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel

    @cached_property
    def jobs(self) -> "JobServiceStub":
        from gpuq_sdk.v1.job_service_pb2_grpc import JobServiceStub

        return JobServiceStub(self.channel)

    @cached_property
    def fleet(self) -> "FleetServiceStub":
        from gpuq_sdk.v1.fleet_service_pb2_grpc import FleetServiceStub

        return FleetServiceStub(self.channel)

    @cached_property
    def snapshots(self) -> "SnapshotServiceStub":
        from gpuq_sdk.v1.snapshot_service_pb2_grpc import SnapshotServiceStub

        return SnapshotServiceStub(self.channel)

    @cached_property
    def workers(self) -> "WorkerServiceStub":
        from gpuq_sdk.v1.worker_service_pb2_grpc import WorkerServiceStub

        return WorkerServiceStub(self.channel)


class Connection:
    """Makes calls to a cluster's leader, with retries. It is safe to share between threads."""

    def __init__(
        self,
        join: Join,
        patience: float = PATIENCE,
        ping_seconds: float = 2,
        route: Route | None = None,
        dial: Callable[[str], grpc.Channel] | None = None,
    ) -> None:
        self.join, self.patience = join, patience
        self.route = route or Route(list(join.addresses))
        self._dial, self._ping_seconds = dial, ping_seconds
        self._metadata = authorization(join)
        self._stubs: dict[Way, Stubs] = {}
        self._lock, self._closed = threading.Lock(), False

    def close(self) -> None:
        """Closes the channels. Calls that other threads have under way then fail."""
        with self._lock:
            self._closed = True
            while self._stubs:
                self._stubs.popitem()[1].channel.close()

    def call(
        self,
        method: "Callable[[Stubs], grpc.UnaryUnaryMultiCallable[Request, Response]]",
        request: Request,
        backoff: Backoff | None = None,
        on_repeat: Callable[[], None] = lambda: None,
    ) -> Response:
        backoff = backoff or Backoff(self.patience)
        while True:
            way = self.route.way
            try:
                answer = method(self._at(way))(request, timeout=DEADLINE, metadata=self._metadata)
                proxies.note_success(*way)
                return answer
            except grpc.RpcError as error:
                self._recover(error, way, backoff)
                on_repeat()

    def once(self, method: Callable[[Stubs], Any], request: Any) -> Iterator[Any]:
        """A streaming call that cannot be resumed or repeated. It yields the response or responses."""
        way = self.route.way
        try:
            answer = method(self._at(way))(request, metadata=self._metadata)
            yield from answer if isinstance(answer, Iterator) else [answer]
        except grpc.RpcError as error:
            if isinstance(translated := translate(error, way), UnavailableError):
                self.route.failed(way, error)
            raise translated from None

    def stream(
        self,
        method: "Callable[[Stubs], grpc.UnaryStreamMultiCallable[Request, Response]]",
        request: Callable[[], Request],
        until: float = math.inf,
        persist: bool = False,
    ) -> Iterator[Response]:
        """Yields a stream's responses. After a break, `request` must return where to resume.

        With `persist`, it waits for the cluster for as long as the cluster is away. `until` is a
        deadline on the monotonic clock.
        """
        seconds = math.inf if persist else self.patience
        backoff = Backoff(seconds)
        while (left := until - time.monotonic()) > 0:
            way = self.route.way
            timeout = left if left < math.inf else None
            responses = method(self._at(way))(request(), timeout=timeout, metadata=self._metadata)
            try:
                for response in responses:
                    backoff = Backoff(seconds)
                    proxies.note_success(*way)
                    yield response
                return
            except grpc.RpcError as error:
                if time.monotonic() < until:
                    self._recover(error, way, backoff)
            finally:
                responses.cancel()
        raise WaitTimeoutError("the time for waiting ran out")

    def _recover(self, error: grpc.RpcError, way: Way, backoff: Backoff) -> None:
        translated = translate(error, way)
        if isinstance(translated, UnavailableError | CertificateError):
            self.route.failed(way, error)
        if not retry.in_client(translated):
            raise translated from None
        backoff.wait(translated)

    def _at(self, way: Way) -> Stubs:
        with self._lock:
            if self._closed:
                raise StateError("this client has been closed; make a new one")
            if way not in self._stubs:
                self._stubs[way] = Stubs(self._open_channel(way))
            return self._stubs[way]

    def _open_channel(self, way: Way) -> grpc.Channel:
        if self._dial is not None:
            return self._dial(way.address)
        arguments = channel_arguments(self.join, self._ping_seconds, way.proxy)
        return grpc.secure_channel(way.address, *arguments)
