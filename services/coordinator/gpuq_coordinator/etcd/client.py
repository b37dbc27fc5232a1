"""A small asyncio client of etcd, on the stubs of etcd-sdk-python."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from pyetcd import etcdrpc

from gpuq_coordinator.etcd.renewals import Renewals
from gpuq_sdk.contract.machines import etcd_releases
from gpuq_sdk.errors import UnavailableError

DEADLINE = 2.0
ELECTION_SECONDS = 9.0
PAGE = 2000
_FINAL = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "OUT_OF_RANGE", "NOT_FOUND")
# This metadata makes a member that has lost its quorum fail a stream, not keep it open in silence.
_NEEDS_LEADER = (("hasleader", "true"),)
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # etcd drops a connection that pings more often than every 10 s.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 5_000),
]


class EtcdError(UnavailableError):
    """A call failed. If it was a write, it may have been committed all the same."""

    def __init__(self, details: str) -> None:
        super().__init__(f"the coordinator cannot use etcd ({details}); try again")
        self.details = details


class FullError(EtcdError):
    """etcd has reached its quota, and refuses writes."""


class TooLargeError(EtcdError):
    """etcd will never take this transaction."""


class CompactedError(EtcdError):
    """The revision has been compacted away."""


# etcd gives several errors the same gRPC code, so its own clients tell them by their text too.
_ERRORS_BY_TEXT = {
    "database space exceeded": FullError,
    "request is too large": TooLargeError,
    "too many operations": TooLargeError,
    "revision has been compacted": CompactedError,
}


def _translate(address: str, details: str) -> EtcdError:
    kind = next((kind for text, kind in _ERRORS_BY_TEXT.items() if text in details), EtcdError)
    return kind(f"{address}: {details}")


@dataclass
class _Member:
    """The channel to one member of etcd."""

    address: str
    channel: grpc.aio.Channel
    kv: Any
    lease: Any
    maintenance: Any
    renewals: Renewals | None = None
    release: etcd_releases.Release = ()
    """As of its last status. Until then it counts as the oldest."""

    def stop_renewals(self) -> None:
        if self.renewals is not None:
            self.renewals.close()
            self.renewals = None


def end_of(prefix: bytes) -> bytes:
    """The first key after all those that start with `prefix`."""
    return prefix[:-1] + bytes([prefix[-1] + 1])


class Etcd:
    """Calls one member at a time, and moves to the next on a failure.

    gRPC's own load balancing is not used, because it keeps calling a member that is frozen.
    """

    def __init__(self, addresses: list[str], credentials: grpc.ChannelCredentials | None) -> None:
        self.members: deque[_Member] = deque()
        for address in addresses:
            channel = (
                grpc.aio.secure_channel(address, credentials, _OPTIONS)
                if credentials
                else grpc.aio.insecure_channel(address, _OPTIONS)
            )
            stubs = (etcdrpc.KVStub, etcdrpc.LeaseStub, etcdrpc.MaintenanceStub)
            self.members.append(_Member(address, channel, *(stub(channel) for stub in stubs)))

    async def close(self) -> None:
        for member in self.members:
            member.stop_renewals()
            await member.channel.close()

    async def call(
        self,
        service: str,
        method: str,
        request: Any,
        deadline: float = DEADLINE,
        only: _Member | None = None,
        wait_for_ready: bool = False,
    ) -> Any:
        """Tries the members in turn, for long enough to outlast an election.

        Every request must therefore be safe to apply twice, or late.
        """
        give_up_at = time.monotonic() + ELECTION_SECONDS
        tries = 0
        while True:
            tries += 1
            member = only or self.members[0]
            try:
                rpc = getattr(getattr(member, service), method)
                return await rpc(
                    request, timeout=deadline, metadata=_NEEDS_LEADER, wait_for_ready=wait_for_ready
                )
            except grpc.aio.AioRpcError as error:
                tried_all = tries >= len(self.members) and time.monotonic() > give_up_at
                if only or tried_all or error.code().name in _FINAL:
                    raise _translate(member.address, error.details() or "") from None
            self._pass_over(member)
            has_gone_round = tries % len(self.members) == 0
            await asyncio.sleep(0.05 if has_gone_round else 0)

    async def status(self, only: _Member | None = None, wait_for_ready: bool = False) -> Any:
        request = etcdrpc.StatusRequest()
        status = await self.call("maintenance", "Status", request, DEADLINE, only, wait_for_ready)
        (only or self.members[0]).release = etcd_releases.parse(status.version)
        return status

    @property
    def answers_before_writing(self) -> bool:
        return etcd_releases.answers_before_writing(self.members[0].release)

    async def txn(
        self, compare: list[Any], success: list[Any], failure: list[Any], deadline: float = DEADLINE
    ) -> Any:
        request = etcdrpc.TxnRequest(compare=compare, success=success, failure=failure)
        return await self.call("kv", "Txn", request, deadline)

    async def range(self, key: bytes, range_end: bytes = b"", **options: Any) -> Any:
        request = etcdrpc.RangeRequest(key=key, range_end=range_end, **options)
        deadline = DEADLINE * (5 if range_end else 1)
        return await self.call("kv", "Range", request, deadline)

    async def scan(self, start: bytes, end: bytes, revision: int = 0) -> AsyncIterator[Any]:
        """Every key-value pair in a range, in pages that are all read at one revision."""
        while True:
            page = await self.range(start, end, limit=PAGE, revision=revision)
            revision = revision or page.header.revision
            for pair in page.kvs:
                yield pair
            if not page.more:
                return
            start = page.kvs[-1].key + b"\0"

    async def grant(self, ttl: int) -> int:
        granted = await self.call("lease", "LeaseGrant", etcdrpc.LeaseGrantRequest(TTL=ttl))
        return int(granted.ID)

    async def renew(self, lease: int) -> bool:
        """Renews a lease, and returns False if it has expired. After an error it may still live."""
        for _ in range(len(self.members) + 1):
            member = self.members[0]
            if member.renewals is None:
                keep_alive = partial(member.lease.LeaseKeepAlive, metadata=_NEEDS_LEADER)
                member.renewals = Renewals(keep_alive)
            renewals = member.renewals
            if (ttl := await renewals.renew(lease)) is not None:
                return ttl > 0
            if renewals is member.renewals:
                member.stop_renewals()
                self._pass_over(member)
        raise EtcdError("a lease could not be renewed")

    async def deletions(self, prefix: bytes) -> AsyncIterator[bytes]:
        """The keys under a prefix that are deleted from now on, until the watch breaks."""
        create = etcdrpc.WatchCreateRequest(
            key=prefix, range_end=end_of(prefix), filters=[etcdrpc.WatchCreateRequest.NOPUT]
        )
        stream = etcdrpc.WatchStub(self.members[0].channel).Watch(metadata=_NEEDS_LEADER)
        try:
            await stream.write(etcdrpc.WatchRequest(create_request=create))
            async for response in stream:
                if response.canceled:
                    return
                for event in response.events:
                    yield event.kv.key
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise EtcdError("a watch broke") from error
        finally:
            stream.cancel()

    def _pass_over(self, member: _Member) -> None:
        member.release = ()  # It may come back as another release.
        if self.members[0] is member:
            self.members.rotate(-1)
            if len(self.members) > 1:
                member.stop_renewals()


def put(key: bytes, value: bytes, lease: int = 0) -> Any:
    return etcdrpc.RequestOp(request_put=etcdrpc.PutRequest(key=key, value=value, lease=lease))


def get(key: bytes, range_end: bytes = b"", **options: Any) -> Any:
    request = etcdrpc.RangeRequest(key=key, range_end=range_end, **options)
    return etcdrpc.RequestOp(request_range=request)


def delete(key: bytes, range_end: bytes = b"") -> Any:
    request = etcdrpc.DeleteRangeRequest(key=key, range_end=range_end)
    return etcdrpc.RequestOp(request_delete_range=request)


def has_value(key: bytes, value: bytes) -> Any:
    return etcdrpc.Compare(key=key, target=etcdrpc.Compare.VALUE, value=value)


def has_revision(key: bytes, revision: int) -> Any:
    """Revision 0 means that the key does not exist."""
    return etcdrpc.Compare(key=key, target=etcdrpc.Compare.MOD, mod_revision=revision)


def value_of(response: Any) -> bytes:
    """What a `get` in a transaction found, or nothing."""
    pairs = response.response_range.kvs
    return bytes(pairs[0].value) if pairs else b""
