"""Answers the tunnels that the coordinator announces.

Each tunnel has its own connection, thread and event loop, so that no copy can delay a heartbeat.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, closing, suppress
from importlib import import_module
from io import BufferedIOBase
from pathlib import Path
from socket import socket

from gpuq_sdk.errors import GpuqError, StateError
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.transport.tunnels import Tunnel
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_worker.attempt import endings
from gpuq_worker.attempt.runner import Task
from gpuq_worker.keeper.clock import now
from gpuq_worker.runtime.place import Place

log = logging.getLogger(__name__)

PING_SECONDS = 15
CONTAINER_SECONDS, CONTAINER_POLL_SECONDS = 15, 0.05
Enter = Callable[[wire.Fence], AbstractAsyncContextManager[Place]]
"""Finds an attempt's place and keeps it open, or raises the reason why it cannot be entered."""
Files = Callable[[wire.Fence], Awaitable[Callable[[BufferedIOBase], None]]]
"""Finds an attempt's files that could not be stored, and returns the function that serves them."""


class Doors:
    """Answers each tunnel once."""

    def __init__(
        self, connection: Connection, enter: Enter, files: Files, spawn: Callable[[Task], object]
    ) -> None:
        self._connection, self._enter, self._spawn = connection, enter, spawn
        self._files = files
        self._announced: set[str] = set()

    def answer(self, tunnels: Iterable[wire.Tunnel]) -> None:
        waiting = {tunnel.id: tunnel for tunnel in tunnels}
        for name in waiting.keys() - self._announced:
            self._spawn(self._answer(waiting[name]))
        self._announced = set(waiting)

    async def _answer(self, tunnel: wire.Tunnel) -> None:
        try:
            if tunnel.files:
                return await self._serve_files(tunnel)
            async with self._enter(tunnel.fence) as place:
                give_up_at = now() + CONTAINER_SECONDS
                while (root := place.runtime.root()) is None:
                    if place.ended.done() or now() > give_up_at:
                        raise StateError("the job's container is not running; see the job's log")
                    await asyncio.sleep(CONTAINER_POLL_SECONDS)
                log.info("job %d is being entered", tunnel.fence.job_id)
                await self._serve_ssh(tunnel.id, place, root)
        except (GpuqError, OSError) as error:
            await asyncio.to_thread(self._refuse, tunnel.id, str(error))
        except Exception:  # Even a bug here must not end the job.
            log.exception("a tunnel failed inside the worker")

    async def _serve_files(self, tunnel: wire.Tunnel) -> None:
        send = await self._files(tunnel.fence)

        def serve(end: socket) -> None:
            try:
                with end.makefile("rwb") as stream:
                    send(stream)
            except (GpuqError, OSError) as error:
                log.warning("the files of job %d were not sent: %s", tunnel.fence.job_id, error)

        await self._serve_in_thread(tunnel.id, serve)

    async def _serve_ssh(self, tunnel_id: str, place: Place, root: str) -> None:
        loop = asyncio.get_running_loop()

        def serve(end: socket) -> None:
            # asyncssh is imported only now, since it takes a third of a second and most jobs are not entered.
            server = import_module("gpuq_worker.inside.server")
            # A confined user's sftp has only the job's own files, which have the same paths on the node.
            host = server.Host(loop, place, "" if place.limits.user else root)
            own = [place.scripts, Path("/dev/ptmx"), Path("/dev/pts")]
            place.limits.call(lambda: asyncio.run(server.serve(end, host)), own)

        await self._serve_in_thread(tunnel_id, serve)

    async def _serve_in_thread(self, tunnel_id: str, serve_on: Callable[[socket], None]) -> None:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def serve() -> None:
            join, route = self._connection.join, self._connection.route
            try:
                with closing(Connection(join, ping_seconds=PING_SECONDS, route=route)) as own:
                    first = wire.AnswerTunnelRequest(id=tunnel_id)
                    tunnel = Tunnel(own, lambda to: to.workers.AnswerTunnel, first)
                    tunnel.start()
                    serve_on(tunnel.socket)
                    tunnel.finish()
            finally:
                loop.call_soon_threadsafe(done.set)

        threading.Thread(target=serve, daemon=True).start()
        await done.wait()

    def _refuse(self, tunnel_id: str, why: str) -> None:
        refusal = wire.AnswerTunnelRequest(id=tunnel_id, refusal=endings.text(why))
        with suppress(GpuqError):
            list(self._connection.once(lambda to: to.workers.AnswerTunnel, iter([refusal])))
