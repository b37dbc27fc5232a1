"""One worker: it holds the attempts that the coordinator says it should, and reports them."""

import asyncio
import hashlib
import json
import logging
import os
import secrets
import signal
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from io import BufferedIOBase
from pathlib import Path

from gpuq_host.program import DISMISSED, REFUSED, complain
from gpuq_sdk.contract.limits import WORKER_PROTOCOLS
from gpuq_sdk.contract.machines.images import full_name
from gpuq_sdk.errors import GpuqError, StateError
from gpuq_sdk.files import remove_tree, write_private
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.transport.connection import Connection, Route
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Readings
from gpuq_sdk.v1.handover_pb2 import ContainerEngine, Handover
from gpuq_worker import handover
from gpuq_worker.agent.settings import Settings
from gpuq_worker.agent.stream import Stream
from gpuq_worker.agent.upgrade import Upgrader
from gpuq_worker.attempt import journal
from gpuq_worker.attempt.driver import Attempt
from gpuq_worker.attempt.warming import Warmer
from gpuq_worker.inside.doors import Doors
from gpuq_worker.inside.kept import KeptFolders
from gpuq_worker.keeper.clock import now
from gpuq_worker.node.cache import SAVED, Cache
from gpuq_worker.node.downloads import Downloads
from gpuq_worker.node.folders import Folders
from gpuq_worker.node.health import Health
from gpuq_worker.node.python.hook_code import HookCode
from gpuq_worker.node.python.interpreter import inherited
from gpuq_worker.node.python.node_python import NodePython
from gpuq_worker.node.save_cache import SaveCache
from gpuq_worker.node.state_folder import Node
from gpuq_worker.prepare.site import key_of
from gpuq_worker.resources import Resources
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.place import Place
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

CHORE_SECONDS = 1.0
CLEAN_UP_SECONDS = 10
MAX_CACHED = 64
STORE_WAIT_TTLS = 4


class Agent:
    """Makes the attempts that it holds match the coordinator's last assignments, and reports every change."""

    def __init__(self, settings: Settings, node: Node, earlier: Handover) -> None:
        """`earlier` is what the release before this one has handed over. Usually it is empty."""
        self._settings = settings
        self._folder = node.worker_dir(settings.name)
        if not earlier.HasField("attempt"):  # A job that runs on has its layer there.
            remove_tree(self._folder / "python")
        join = settings.join
        route = Route(list(join.addresses), follow_leader=not settings.through_tunnel)
        connection = Connection(join, ping_seconds=15, route=route)
        self._cluster_file = self._folder / "cluster"
        self._joined_file = self._folder / "joined"
        self._cluster_id = _read_if_present(self._cluster_file)
        self._join_digest = hashlib.sha256(join.ca + join.token.encode()).hexdigest()
        has_joined = _read_if_present(self._joined_file) == self._join_digest
        self._stream = Stream(join, route, self, self._cluster_id if has_joined else "")
        folders = Folders(node)
        cache = Cache(node, settings.cache_size)
        self._resources = Resources(
            name=settings.name,
            node=node,
            attempts=self._folder / "attempts",
            ahead=self._folder / "ahead",
            folders=folders,
            cache=cache,
            saves=SaveCache(node, cache),
            downloads=Downloads(node),
            keeper=KeeperClient(node.root, node.run_dir),
            health=Health(
                node,
                settings.gpu,
                connection,
                lambda: self._stream.report(urgent=True),
                settings.ignore_occupied,
            ),
            connection=connection,
            http=Http(join.store_address),
            python=NodePython(settings.python, self._folder / "python", folders.discard),
            hook_code=HookCode(self._folder / "python"),
            job_env=inherited(),
            guests=settings.guests,
            container_tool=settings.container_tool,
            image=full_name(settings.image),
            has_namespaces=settings.has_namespaces,
            report=self._on_change,
            stop_warming=lambda: self._warmer.stop_installers(),
        )
        settings.guests.give(self._resources.python.places, self._resources.job_env)
        self._resources.attempts.mkdir(exist_ok=True)
        folders.discard(self._resources.ahead)
        self._process_id = earlier.process_id or secrets.token_hex(8)
        self._installed_version = earlier.installed_version or settings.version
        self._attempts: dict[tuple[int, int], Attempt] = {}
        self._reserved = set(earlier.reserved)
        """Jobs that have this GPU without running here: in review, or led by a neighbour."""
        self._revision = earlier.revision
        self._sequence = 0
        self._cache_count = 0
        self._cached: list[bytes] = []
        self._reclaimable = 0
        self._busy_at = earlier.busy_at or now()
        self._paid_until: float | None = None
        self._is_rented = False
        self._leaving = asyncio.Event()
        self._exit_code = 0
        self._group = asyncio.TaskGroup()
        self._warmer: Warmer = Warmer(self._resources, self._group.create_task)
        self._kept = KeptFolders(self._resources, self._group.create_task)
        self._doors = Doors(connection, self._enter, self._files_of, self._group.create_task)
        report = partial(self._stream.report, urgent=False)
        self._upgrader = Upgrader(self, self._folder, connection, settings.variables, report)
        self._inherited = self._take_over(earlier)

    def _take_over(self, earlier: Handover) -> Attempt | None:
        resources, assignment = self._resources, earlier.attempt.assignment
        resources.acknowledged_at = earlier.acknowledged_at
        self._upgrader.resume(earlier.upgrade)
        has_job = earlier.HasField("attempt")
        if earlier.keeper_pid:
            resources.keeper.inherit(earlier.keeper_pid, earlier.keeper_socket, has_job=has_job)
        if not has_job:
            return None
        attempt = Attempt(resources, assignment.fence, assignment.launch)
        attempt.take_over(earlier.attempt)
        return attempt

    def prepare_handover(self, *, with_jobs: bool) -> str:
        """Returns what must happen before handover_state() may be called, or else ""."""
        if self._leaving.is_set():
            raise StateError("the worker is shutting down")
        if not self._stream.connected:
            self.call_off_handover()
            return "the coordinator to answer"
        if self._warmer.is_busy:
            self.call_off_handover()
            return "its next job to be prepared"
        if self._kept.is_open:
            self.call_off_handover()
            return "a user to leave a failed job's folder"
        if self._attempts and not with_jobs:
            return "its job to end, since the new release cannot take that over"
        # The job that runs comes last, and its checkpoints pause only once the others have gone.
        for attempt in self._attempts.values():
            if obstacle := attempt.prepare_handover():
                return obstacle
        return "its keeper" if self._resources.keeper.quiet_socket is None else ""

    def call_off_handover(self) -> None:
        for attempt in self._attempts.values():
            attempt.call_off_handover()

    def handover_state(self) -> Handover:
        resources = self._resources
        state = Handover(
            version=handover.FORMAT,
            process_id=self._process_id,
            revision=self._revision,
            acknowledged_at=resources.acknowledged_at,
            reserved=self._reserved,
            keeper_pid=resources.keeper.pid,
            keeper_socket=resources.keeper.quiet_socket or 0,
            locks=resources.node.locks,
            run_dir=os.fsencode(resources.node.run_dir),
            installed_version=self._installed_version,
            busy_at=self._busy_at,
        )
        tool = resources.container_tool
        state.engine.CopyFrom(ContainerEngine(**asdict(tool) if tool else {}))
        for attempt in self._attempts.values():
            attempt.hand_over(state.attempt)
        return state

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        resources = self._resources
        loop.set_default_executor(ThreadPoolExecutor(32))
        for number in handover.STOP_SIGNALS:
            loop.add_signal_handler(number, self._on_signal, number)
        async with self._group as group:
            if self._inherited is not None:
                self._hold(self._inherited)
            self._note_use()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, handover.STOP_SIGNALS)
            on_disk = set(filter(None, map(key_of, resources.attempts.iterdir())))
            left_behind = [key for key in on_disk - self._attempts.keys() if key not in self._kept]
            group.create_task(resources.keeper.keep_alive())
            await resources.keeper.ready.wait()
            await resources.health.check_node()
            if self._settings.gpu is not None and self._inherited is None:
                await resources.health.prove([self._settings.gpu])
            for job_id, generation in sorted(left_behind):
                rank = journal.rank_in(resources.attempts / f"{job_id}.{generation}")
                fence = wire.Fence(job_id=job_id, generation=generation, rank=rank)
                self._hold(Attempt(resources, fence, None))
            chores = (
                resources.health.watch_node,
                partial(resources.health.watch_store, resources.http),
                resources.folders.run,
            )
            for chore in (*chores, self._watch_cache, self._do_chores, self._upgrader.run):
                group.create_task(chore())
            await self._stay(group.create_task(self._converse()))
            await asyncio.wait(
                [group.create_task(self._await_clean_up())], timeout=CLEAN_UP_SECONDS
            )
            log.info("stopped")
            # Threads may still wait for a store that is away; what they hold is safe on disk.
            os._exit(self._exit_code)

    async def _converse(self) -> None:
        try:
            await self._stream.run()
        except GpuqError as refusal:
            complain(refusal)
            os._exit(REFUSED)  # The keeper kills whatever runs.

    async def _await_clean_up(self) -> None:
        for attempt in [each for each in self._attempts.values() if each.gone]:
            await attempt.removed.wait()
        await asyncio.to_thread(self._resources.node.empty_trash)

    def hello(self) -> wire.Hello:
        return wire.Hello(
            protocol=WORKER_PROTOCOLS[0],
            cluster_id=self._cluster_id,
            process_id=self._process_id,
            node_id=self._resources.node.id,
            info=self._settings.info(self._resources.node.jobs),
            report=self.report(),
            readings=self.readings(),
        )

    def report(self) -> wire.Report:
        self._sequence += 1
        if (count := self._resources.cache.changes) != self._cache_count:
            self._cache_count = count
            self._note_cached(self._resources.cache.digests()[:MAX_CACHED])
        attempts = [attempt.report() for attempt in self._held()]
        return wire.Report(
            sequence=self._sequence,
            attempts=attempts,
            traffic=self._resources.health.traffic() if self._is_rented else None,
            unhealthy=self._resources.health.fault,
            occupied=self._resources.health.occupied,
            leaving=self._leaving.is_set(),
            cached=self._cached,
            upgrade=self._upgrader.progress if self._upgrader.progress.request_id else None,
            kept=[
                *self._kept.fences,
                *(a.fence for a in self._attempts.values() if a.will_be_kept),
            ],
        )

    def readings(self) -> Readings:
        readings = self._resources.health.readings()
        readings.disk_reclaimable_bytes = self._reclaimable + self._kept.size
        return readings

    def on_welcome(self, welcome: wire.Welcome) -> None:
        if _read_if_present(self._joined_file) != self._join_digest:
            # Without this file, a restarted worker only gives up sooner when it is refused.
            with suppress(OSError):
                write_private(self._joined_file, self._join_digest)
        if welcome.cluster_id == self._cluster_id:
            return
        # This is another cluster, or one restored from a backup, where the same ids mean other jobs.
        self._kept.want([])
        for attempt in self._held():
            self._drop(attempt)
        self._cluster_id = welcome.cluster_id
        self._revision = 0
        write_private(self._cluster_file, welcome.cluster_id)

    def on_assignments(self, message: wire.Assignments) -> None:
        if message.revision < self._revision:
            return
        self._revision = message.revision
        self._is_rented = message.is_rented
        wanted = {(a.fence.job_id, a.fence.generation): a for a in message.assignments}
        self._kept.want(message.kept)
        for key, attempt in self._attempts.items():
            if key not in wanted:
                self._drop(attempt)
        reserved = set()
        for key, assignment in wanted.items():
            older = self._attempts.get(key)
            if assignment.HasField("launch") and (older is None or older.gone):
                attempt = Attempt(
                    self._resources, assignment.fence, assignment.launch, message.revision
                )
                self._hold(attempt, after=older)
                if self._leaving.is_set():
                    attempt.give_notice()
            elif assignment.stores_again and (older.gone if older else key in self._kept):
                record = older.context.record if older else self._kept.record_of(key)
                self._hold(Attempt(self._resources, assignment.fence, None, record=record), older)
            if key in self._attempts:
                self._attempts[key].update(assignment)
            else:
                reserved.add(key[0])
                if assignment.in_review and key[0] not in self._reserved:
                    log.warning(
                        "job %d awaits your review; see `gpuqctl reviews`",
                        key[0],
                        extra={"job": key[0], "attempt": key[1]},
                    )
        self._reserved = reserved
        self._warmer.want(message.next, {job_id for job_id, _ in wanted})
        self._note_use()
        self._follow_orders(message)
        self._doors.answer(message.tunnels)

    def _drop(self, attempt: Attempt) -> None:
        is_wanted = self._kept.is_wanted((attempt.fence.job_id, attempt.fence.generation))
        attempt.drop(self._kept.keep if is_wanted or attempt.context.has_unstored_files else None)

    async def _files_of(self, fence: wire.Fence) -> Callable[[BufferedIOBase], None]:
        key = fence.job_id, fence.generation
        if (attempt := self._attempts.get(key)) is not None and attempt.will_be_kept:
            await attempt.removed.wait()
        return self._kept.files_of(key)

    @asynccontextmanager
    async def _enter(self, fence: wire.Fence) -> AsyncIterator[Place]:
        key = fence.job_id, fence.generation
        if self._settings.refuses_exec:
            raise StateError(f"the owner of {self._settings.node_name} lets nobody inside its jobs")
        attempt = self._attempts.get(key)
        if attempt is not None and not attempt.will_be_kept and key not in self._kept:
            place = attempt.place()
            attempt.context.visitors += 1
            try:
                yield place
            finally:
                attempt.context.visitors -= 1
            return
        if attempt is not None:
            await attempt.removed.wait()
        async with self._kept.enter(key) as place:
            yield place

    def _follow_orders(self, message: wire.Assignments) -> None:
        self._paid_until = (
            now() + message.paid_seconds if message.HasField("paid_seconds") else None
        )
        if not self._settings.is_restricted:
            self._upgrader.request(message.upgrade_request_id, command=[])
        if message.dismissed:
            self._exit_code = DISMISSED
            with suppress(OSError):
                self._resources.node.dismissal.touch()
            self._leave("an admin has removed this node")

    def on_acknowledged(self, sent_at: float) -> None:
        for attempt in self._held():
            attempt.context.runner.note_acknowledgement()
        self._resources.acknowledged_at = max(self._resources.acknowledged_at, sent_at)

    def _note_cached(self, digests: list[bytes]) -> None:
        self._cached = digests
        self._reclaimable = self._resources.cache.size_of(f"{SAVED}*")

    def _held(self) -> list[Attempt]:
        return [attempt for attempt in self._attempts.values() if not attempt.gone]

    def _hold(self, attempt: Attempt, after: Attempt | None = None) -> None:
        key = attempt.fence.job_id, attempt.fence.generation

        earlier = [a for k, a in self._attempts.items() if k[0] == key[0] and a.is_dropped]

        async def live() -> None:
            # The earlier attempt has the same folder, which must be gone first.
            if after is not None:
                await after.removed.wait()
            await self._kept.give_back(key)
            for each in earlier:
                await each.context.files_cached.wait()
            await attempt.live()
            if self._attempts[key] is attempt:
                del self._attempts[key]

        self._attempts[key] = attempt
        self._group.create_task(live())
        self._on_change(urgent=False)

    def _on_change(self, *, urgent: bool) -> None:
        self._busy_at = now()
        self._note_use()
        self._stream.report(urgent=urgent)

    def _note_use(self) -> None:
        self._resources.health.set_in_use(
            bool(self._reserved) or any(a.uses_gpu for a in self._held())
        )

    def _on_signal(self, number: int) -> None:
        if self._leaving.is_set() and number == signal.SIGINT:
            log.warning("exiting at once; the keeper kills what still runs")
            os._exit(128 + number)
        self._leave("asked to stop")

    def _leave(self, why: str) -> None:
        if not self._leaving.is_set():
            log.info("%s; handing back what runs here", why)
            self._leaving.set()
            for attempt in self._held():
                attempt.give_notice()
            self._stream.report(urgent=True)

    async def _stay(self, stream: asyncio.Task[None]) -> None:
        """Waits until the worker is asked to leave and has handed back its jobs.

        If the coordinator or the store stays away, it gives up, and leaves results on disk for the
        next start.
        """
        await self._leaving.wait()
        heard_at = now()
        while not stream.done():
            held = self._held()
            stuck = [
                a
                for a in held
                if a.context.store_trouble.seconds > STORE_WAIT_TTLS * self._stream.ttl
            ]
            if stuck and not any(attempt.uses_gpu for attempt in held):
                log.warning(
                    "leaving %s on disk for the next start, since the store is away", stuck[0]
                )
                return
            if self._stream.connected or any(attempt.uses_gpu for attempt in held):
                heard_at = now()
            elif not held or now() - heard_at > 2 * self._stream.ttl:
                return
            await asyncio.wait([stream], timeout=0.1)

    async def _watch_cache(self) -> None:
        """Frees disk space for the running job, and reports what the node's cache holds."""
        cache, node = self._resources.cache, self._resources.node
        while True:
            with suppress(OSError):
                if node.disk_free() < cache.margin:
                    await blocking(cache.give_way, cache.margin)
                    if any(attempt.uses_gpu for attempt in self._held()):
                        await blocking(cache.give_way, cache.margin // 4, "*")
                if (cached := cache.digests()[:MAX_CACHED]) != self._cached:
                    self._note_cached(cached)
                    self._stream.report(urgent=False)
            await asyncio.sleep(CHORE_SECONDS)

    async def _do_chores(self) -> None:
        published = None
        while True:
            self._upgrader.look_for_owners_request()
            self._kept.tidy()
            idle = not (self._held() or self._reserved or self._kept.keeps_node)
            if not idle:
                self._busy_at = now()
            elif 0 < self._settings.exit_when_idle <= now() - self._busy_at:
                self._leave("idle for long enough")
            status = {
                "pid": os.getpid(),
                "connected": self._stream.connected,
                "complaint": self._stream.complaint,
                "idle_since": self._busy_at if idle else None,
                "paid_until": self._paid_until,
                "version": self._settings.version,
                "installed_version": self._installed_version,
                "upgrade": {f.name: value for f, value in self._upgrader.progress.ListFields()},
            }
            if status != published:
                with suppress(OSError):  # On a full disk, the supervisor reads the previous status.
                    (self._folder / "status.new").write_text(json.dumps(status))
                    (self._folder / "status.new").rename(self._folder / "status")
                    published = status
            await asyncio.sleep(CHORE_SECONDS if self._stream.connected else CHORE_SECONDS / 10)


def _read_if_present(file: Path) -> str:
    return file.read_text() if file.exists() else ""
