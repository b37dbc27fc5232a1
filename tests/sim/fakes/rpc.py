"""gRPC's channels and server, over the simulated network. Every message is serialized."""

import asyncio
import math
from collections import deque
from functools import partial, partialmethod
from types import SimpleNamespace

import grpc
from grpc import StatusCode

from tests.sim.fakes import network, threads
from tests.sim.fakes.kernel import current, loop, world
from tests.sim.fakes.network import Wire

EXPIRED_CERTIFICATE = "Ssl handshake failed: CERTIFICATE_VERIFY_FAILED"
_END = object()
_open_calls = {}


def reset(name):
    """Breaks every connection of the processes with this name, at both ends."""
    for call in list(_open_calls):
        if name in (call.client.name, call.host.name):
            call.client.soon(call.finish, StatusCode.UNAVAILABLE, "Connection reset by peer")
            call.host.soon(call.served.cancel)


class _Inbox:
    def __init__(self):
        self._items, self._news = deque(), None

    def put(self, item):
        self._items.append(item)
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    async def get(self):
        while not self._items:
            self._news = loop.create_future()
            await self._news
        return _END if self._items[0] is _END else self._items.popleft()


class Server:
    def __init__(self, options=()):
        self.process, self._services, self._address = current(), [], None
        self.is_serving = False

    def add_generic_rpc_handlers(self, services):
        self._services += services

    def add_registered_method_handlers(self, service, handlers):
        """The generated code also adds them as generic handlers."""

    def add_secure_port(self, address, credentials=None):
        self._address = address

    async def start(self):
        network.listeners[self._address], self.is_serving = self, True
        self.process.on_exit.append(self._close)

    async def stop(self, grace):
        self._close()

    def _close(self):
        self.is_serving = False
        for call in list(_open_calls):
            if call.host is self.process:
                call.served.end(StatusCode.UNAVAILABLE, "Socket closed")

    def handler_of(self, method):
        details = SimpleNamespace(method=method)
        return next(filter(None, (service.service(details) for service in self._services)))


class _Aborted(BaseException):
    pass


class _Served:
    """The server's end of a call. It is also the handler's context."""

    def __init__(self, call, metadata):
        self._call, self._metadata = call, metadata or ()
        self._back = Wire(call.host, call.client)
        self.requests, self._task, self._is_over = _Inbox(), None, False

    def begin(self, server, method):
        self._handler = server.handler_of(method)
        if not self._is_over:
            self._task = server.process.start_task(self._serve())

    async def _serve(self):
        handler = self._handler
        kind = "_".join(
            "stream" if each else "unary"
            for each in (handler.request_streaming, handler.response_streaming)
        )
        requests = self._read_all()
        if not handler.request_streaming:
            requests = handler.request_deserializer(await self.requests.get())
        try:
            response = await getattr(handler, kind)(requests, self)
        except _Aborted:
            return
        if not handler.response_streaming and response is not None:
            await self.write(response)
        self.end(StatusCode.OK)

    async def _read_all(self):
        while (data := await self.requests.get()) is not _END:
            yield self._handler.request_deserializer(data)

    def end(self, *status):
        if not self._is_over:
            self._is_over = True
            _open_calls.pop(self._call, None)
            self._back.send(self._call.finish, *status)

    def cancel(self):
        if not self._is_over and self._task is not None:
            self._task.cancel()
        self._is_over = True
        _open_calls.pop(self._call, None)

    def invocation_metadata(self):
        return self._metadata

    async def write(self, response):
        self._back.send(self._call.responses.put, self._handler.response_serializer(response))

    async def send_initial_metadata(self, metadata):
        pass

    async def abort(self, code, details, trailing_metadata=()):
        self.end(code, details, trailing_metadata)
        raise _Aborted

    def done(self):
        return self._is_over

    cancelled = done


class Call:
    """The client's end of a call of any kind."""

    def __init__(self, channel, method, serialize, parse, timeout=None, metadata=None, **_):
        self.client, self._channel = current(), channel
        self._serialize, self._parse = serialize, parse
        self.responses, self._status = _Inbox(), None
        detour = network.detours.get(self.client.name)
        server = network.listeners.get(detour or channel.address)
        self.host = server.process if server else world
        self.served, self._wire = _Served(self, metadata), Wire(self.client, self.host)
        self._deadline, self._missed_pings = loop.now + (timeout or math.inf), 0
        self._watch()
        channel.calls[self] = None
        if server is not None and server.is_serving:
            _open_calls[self] = None
            self._wire.send(self.served.begin, server, method)
        else:
            self.served.end(StatusCode.UNAVAILABLE, detour or "Connection refused")

    def _watch(self):
        when = min(self._deadline, loop.now + self._channel.ping_seconds)
        self._timer = loop.call_at(when, self._check, context=self.client.context)

    def _check(self):
        is_silent = not self.host.is_running or network.is_cut(self.client.name, self.host.name)
        self._missed_pings = self._missed_pings + 1 if is_silent else 0
        if loop.now >= self._deadline:
            self.give_up(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        elif self._missed_pings > 1:
            self.give_up(StatusCode.UNAVAILABLE, "keepalive watchdog timeout")
        else:
            self._watch()

    def finish(self, code, details="", trailing_metadata=()):
        if self._status is None:
            self._status = code, (), trailing_metadata, details
            self._timer.cancel()
            del self._channel.calls[self]
            self.responses.put(_END)

    def give_up(self, code=StatusCode.CANCELLED, details="Cancelled"):
        if self._status is None:
            self.finish(code, details)
            self._wire.send(self.served.cancel)

    cancel = give_up

    def send(self, request):
        data = _END if request is _END else self._serialize(request)
        self._wire.send(self.served.requests.put, data)

    async def write(self, request):
        if self._status is not None:
            raise asyncio.InvalidStateError("RPC already finished.")
        self.send(request)

    async def read(self):
        try:
            data = await self.responses.get()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if data is not _END:
            return self._parse(data)
        if self._status[0] is not StatusCode.OK:
            raise grpc.aio.AioRpcError(*self._status)
        return grpc.aio.EOF

    def __await__(self):
        return self.read().__await__()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (response := await self.read()) is grpc.aio.EOF:
            raise StopAsyncIteration
        return response


class _BlockingStream:
    def __init__(self, call):
        self._call, self.cancel = call, call.cancel

    def __iter__(self):
        return self

    def __next__(self):
        if (response := threads.run(self._call.read())) is grpc.aio.EOF:
            raise StopIteration
        return response


class _Channel:
    def __init__(self, address, credentials=None, options=()):
        self.address, self.calls = address, {}
        self.ping_seconds = dict(options).get("grpc.keepalive_time_ms", 15_000) / 1000
        current().on_exit.append(self._drop_calls)

    def _drop_calls(self):
        for call in list(self.calls):
            call.cancel()

    def _method(self, kind, method, request_serializer, response_deserializer, **_):
        make = partial(Call, self, method, request_serializer, response_deserializer)
        return partial(self._call, kind, make)

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_unary = partialmethod(_method, "stream_unary")
    stream_stream = partialmethod(_method, "stream_stream")


class AsyncChannel(_Channel):
    def _call(self, kind, make, request=None, **options):
        async def send_all():
            async for each in request:
                call.send(each)
            call.send(_END)

        call = make(**options)
        if kind.startswith("unary"):
            call.send(request)
        elif request is not None:
            current().start_task(send_all())
        return call

    async def close(self):
        self._drop_calls()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        self._drop_calls()


class BlockingChannel(_Channel):
    def _call(self, kind, make, request, **options):
        def send_all():
            for each in request:
                call.send(each)
            call.send(_END)

        call = make(**options)
        if kind.startswith("unary"):
            call.send(request)
        else:
            threads.start(send_all)
        return _BlockingStream(call) if kind.endswith("stream") else threads.run(call.read())

    def close(self):
        self._drop_calls()
