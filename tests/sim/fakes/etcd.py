"""An etcd of several members, with the calls that the coordinator makes.

A member serves only while it is among a majority. A request that it has proposed is applied even if
the member dies or its caller gives up. As in etcd, a new leader renews every lease.
"""

import asyncio
from types import SimpleNamespace

from grpc import StatusCode
from pyetcd import etcdrpc
from sortedcontainers import SortedDict

from tests.sim.fakes import network, rpc
from tests.sim.fakes.kernel import Process, dice, loop, serials, world

KeyValue, Event = etcdrpc.kv_pb2.KeyValue, etcdrpc.kv_pb2.Event
MAX_OPERATIONS, MAX_BYTES, MIN_TTL = 128, 1536 * 1024, 2
ELECTION_SECONDS = (1.0, 2.0)
COMMIT_SECONDS = (0.0005, 0.01)
TICK_SECONDS = 0.1


class _Refusal(Exception):
    pass


class Data:
    """The keys with their histories, and the leases."""

    def __init__(self):
        self.revision, self._compacted, self._history = 1, 0, SortedDict()
        self.leases = {}
        self.observers = []
        """Each is called with every event."""
        self._events = []

    def _pairs(self, key, end=b"", revision=0):
        keys = self._history.irange(key, end, (True, False)) if end else [key]
        for each in keys:
            for at, pair in reversed(self._history.get(each, ())):
                if not revision or at <= revision:
                    if pair is not None:
                        yield pair
                    break

    def range(self, request):
        if 0 < request.revision < self._compacted:
            why = "etcdserver: mvcc: required revision has been compacted"
            raise _Refusal(StatusCode.OUT_OF_RANGE, why)
        found = list(self._pairs(request.key, request.range_end, request.revision))
        pairs = [] if request.count_only else found[: request.limit or None]
        response = etcdrpc.RangeResponse(
            kvs=pairs, count=len(found), more=0 < request.limit < len(found)
        )
        for pair in response.kvs if request.keys_only else ():
            pair.value = b""
        response.header.revision = self.revision
        return response

    def transact(self, request):
        self._check(request)
        response = etcdrpc.TxnResponse(succeeded=all(map(self._holds, request.compare)))
        operations = request.success if response.succeeded else request.failure
        if any(op.request_put.lease not in (0, *self.leases) for op in operations):
            raise _Refusal(StatusCode.NOT_FOUND, "etcdserver: requested lease not found")
        for operation in operations:
            answer = response.responses.add()
            if operation.HasField("request_range"):
                answer.response_range.CopyFrom(self.range(operation.request_range))
            elif operation.HasField("request_put"):
                self._put(operation.request_put)
            else:
                doomed = operation.request_delete_range
                self._delete(self._pairs(doomed.key, doomed.range_end))
        self._end_revision()
        response.header.revision = self.revision
        return response

    def compact(self, request):
        self._compacted = request.revision
        for key, versions in list(self._history.items()):
            while len(versions) > 1 and versions[1][0] <= request.revision:
                del versions[0]
            if versions[0][1] is None and len(versions) == 1:
                del self._history[key]
        return etcdrpc.CompactionResponse()

    def grant(self, request):
        ttl, number = max(request.TTL, MIN_TTL), next(serials)
        self.leases[number] = SimpleNamespace(ttl=ttl, ends_at=loop.now + ttl)
        return etcdrpc.LeaseGrantResponse(ID=number, TTL=ttl)

    def renew(self, number):
        if (lease := self.leases.get(number)) is None:
            return 0
        lease.ends_at = loop.now + lease.ttl
        return lease.ttl

    def expire_leases(self):
        for number in [n for n, lease in self.leases.items() if lease.ends_at < loop.now]:
            del self.leases[number]
            self._delete(pair for pair in self._pairs(b"\0", b"\xff") if pair.lease == number)
            self._end_revision()

    def _check(self, request):
        lists = (request.compare, request.success, request.failure)
        written = [op.request_put.key for op in request.success if op.HasField("request_put")]
        for is_wrong, why in (
            (max(map(len, lists)) > MAX_OPERATIONS, "too many operations in txn request"),
            (len(set(written)) < len(written), "duplicate key given in txn request"),
            (request.ByteSize() > MAX_BYTES, "request is too large"),
        ):
            if is_wrong:
                raise _Refusal(StatusCode.INVALID_ARGUMENT, f"etcdserver: {why}")

    def _holds(self, compare):
        pair = next(self._pairs(compare.key), None)
        if compare.target == etcdrpc.Compare.VALUE:
            return pair is not None and pair.value == compare.value
        return (pair.mod_revision if pair else 0) == compare.mod_revision

    def _put(self, request):
        revision = self.revision + 1
        pair = KeyValue(
            key=request.key, value=request.value, lease=request.lease, mod_revision=revision
        )
        self._history.setdefault(pair.key, []).append((revision, pair))
        self._events.append(Event(type=Event.PUT, kv=pair))

    def _delete(self, pairs):
        for pair in list(pairs):
            self._history[pair.key].append((self.revision + 1, None))
            self._events.append(Event(type=Event.DELETE, kv=KeyValue(key=pair.key)))

    def _end_revision(self):
        events, self._events = self._events, []
        self.revision += bool(events)
        for event in events:
            for observer in self.observers:
                observer(event)


class Etcd:
    def __init__(self, names, version="3.5.21"):
        self.data, self.version = Data(), version
        self.addresses = [f"{name}:2379" for name in names]
        self.members = dict.fromkeys(names)
        self._leader, self._elected_at, self._proposed = names[0], 0.0, []
        world.soon(self._tick)

    def start(self, name):
        async def serve():
            server, member = rpc.Server(), _Member(self, name)
            for service in ("KV", "Lease", "Maintenance", "Watch"):
                getattr(etcdrpc, f"add_{service}Servicer_to_server")(member, server)
            server.add_secure_port(f"{name}:2379")
            await server.start()

        self.members[name] = process = Process(name)
        process.start_task(serve())
        return process

    def is_serving(self, name):
        majority = self._majority()
        return name in majority and self._leader in majority and loop.now >= self._elected_at

    def propose(self, work, request):
        answer = loop.create_future()
        self._proposed.append((answer, work, request))
        world.later(dice.uniform(*COMMIT_SECONDS), self._apply)
        return answer

    def _apply(self):
        while self._proposed and self.is_serving(self._leader):
            answer, work, request = self._proposed.pop(0)
            try:
                response = work(request)
            except _Refusal as refusal:
                response = refusal
            if not answer.done():
                answer.set_result(response)

    def _majority(self):
        names = [
            name
            for name, process in self.members.items()
            if process.is_running and not network.is_cut(name, "the other members")
        ]
        return names if 2 * len(names) > len(self.members) else []

    def _tick(self):
        majority = self._majority()
        if self._leader not in majority:
            self._leader = dice.choice(majority) if majority else None
            self._elected_at = loop.now + dice.uniform(*ELECTION_SECONDS)
        if self.is_serving(self._leader):
            self._apply()
            self.data.expire_leases()
        else:
            for lease in self.data.leases.values():
                lease.ends_at = loop.now + lease.ttl + 1
        world.later(TICK_SECONDS, self._tick)


class _Member:
    def __init__(self, etcd, name):
        self._etcd, self._data, self._name = etcd, etcd.data, name

    def __getattr__(self, method):
        """Stands for the calls that the coordinator does not make."""

    async def _await_leader(self, context):
        give_up_at = loop.now + ELECTION_SECONDS[0]
        while not self._etcd.is_serving(self._name):
            if loop.now > give_up_at:
                await context.abort(StatusCode.UNAVAILABLE, "etcdserver: no leader")
            await asyncio.sleep(TICK_SECONDS)

    async def _agree_on(self, work, request, context):
        await self._await_leader(context)
        if isinstance(response := await self._etcd.propose(work, request), _Refusal):
            await context.abort(*response.args)
        return response

    def Range(self, request, context):
        return self._agree_on(self._data.range, request, context)

    def Txn(self, request, context):
        return self._agree_on(self._data.transact, request, context)

    def Compact(self, request, context):
        return self._agree_on(self._data.compact, request, context)

    def LeaseGrant(self, request, context):
        return self._agree_on(self._data.grant, request, context)

    async def LeaseKeepAlive(self, requests, context):
        async for request in requests:
            await self._await_leader(context)
            ttl = self._data.renew(request.ID)
            await context.write(etcdrpc.LeaseKeepAliveResponse(ID=request.ID, TTL=ttl))

    async def Status(self, request, context):
        header = etcdrpc.ResponseHeader(revision=self._data.revision)
        return etcdrpc.StatusResponse(header=header, version=self._etcd.version, dbSize=1 << 20)

    async def Alarm(self, request, context):
        return etcdrpc.AlarmResponse()

    async def Defragment(self, request, context):
        return etcdrpc.DefragmentResponse()

    async def Watch(self, requests, context):
        def observe(event):
            is_wanted = event.type == Event.DELETE or not watch.filters
            if is_wanted and watch.key <= event.kv.key < watch.range_end:
                events.put_nowait(event)

        events, watch = asyncio.Queue(), (await anext(requests)).create_request
        self._data.observers.append(observe)
        try:
            await context.write(etcdrpc.WatchResponse(created=True))
            while True:
                event = await events.get()
                await self._await_leader(context)
                await context.write(etcdrpc.WatchResponse(events=[event]))
        finally:
            self._data.observers.remove(observe)
